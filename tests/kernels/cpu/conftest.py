import pytest
import torch

from moonlet.kernels.cpu.backend import Native
from moonlet.kernels.cpu.library import Library, usable_instruction_sets
from moonlet.kernels.interface import CPU_DEFAULT, EXACT


@pytest.fixture(params=usable_instruction_sets())
def native(request):
    """Makes a backend for each instruction set that this processor has. Three threads share work unevenly."""
    torch.manual_seed(0)
    return lambda exact=True, threads=3: Native(Library(request.param), EXACT if exact else CPU_DEFAULT, threads)
