"""Spares moonlet's own processes a third of the time that importing torch takes.

On import, torch registers Python functions that give the shapes of results to its compiler. moonlet compiles nothing
with torch, so it puts an empty module in their place. A program that imports moonlet keeps the whole of torch.
"""

import sys
from importlib.metadata import version
from types import ModuleType

_META_KERNELS = "torch._meta_registrations"
# The module is private, so it is left out only of releases that the tests have run without it.
_TESTED_RELEASES = ("2.13.", "2.14.")


def skip_meta_kernels() -> None:
    """Call this before anything imports torch."""
    if version("torch").startswith(_TESTED_RELEASES):
        sys.modules.setdefault(_META_KERNELS, ModuleType(_META_KERNELS))
