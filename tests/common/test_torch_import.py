import subprocess
import sys

import pytest

SCRIPT = """
import sys
from moonlet.common import torch_import
torch_import.version = lambda name: sys.argv[1]
torch_import.skip_meta_kernels()
import torch
print("torch._refs" in sys.modules, *torch.empty(2, 6, device="meta").view(2, 3, 2).mT.flatten(1)[:, :4].shape)
"""


@pytest.mark.parametrize(("release", "imports_all"), [("2.13.0+cpu", False), ("2.130.0", True)])
def test_only_a_tested_torch_goes_without_meta_kernels_and_it_still_finds_the_shapes_of_views(release, imports_all):
    done = subprocess.run([sys.executable, "-c", SCRIPT, release], capture_output=True, text=True)
    assert done.stdout.split() == [str(imports_all), "2", "4"], done.stderr
