import pytest
import torch

from moonlet.kernels.cpu.backend import Native
from moonlet.kernels.cpu.library import CpuTuning, Library, usable_instruction_sets
from moonlet.kernels.interface import CPU_DEFAULT, EXACT


def backends(library):
    def make(exact=True, threads=3, cache=CPU_DEFAULT.cache):
        return Native(library, EXACT if exact else CPU_DEFAULT._replace(cache=cache), threads)

    return make


@pytest.fixture(params=usable_instruction_sets())
def native(request):
    """Makes a backend for each instruction set that this processor has. Three threads share work unevenly."""
    torch.manual_seed(0)
    yield backends(library := Library(request.param))
    Native(library, EXACT, 1).tune(CpuTuning())
