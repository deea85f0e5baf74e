import functools
import importlib.util

import numpy as np
import pytest
import torch

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["*.py"]  # it has no build for macOS


@pytest.fixture(scope="package", autouse=True)
def mended_interpreter():
    """Two faults of Triton 3.7's interpreter, neither of which touches compiled code."""
    import triton.language as tl
    from triton.runtime import interpreter

    def convert(values, source, target, rounding):
        """It drops the carry when it rounds to fp8, so that 1.97 becomes 1."""
        if (source, target) != (tl.float32, tl.float8e4nv):
            return original(values, source, target, rounding)
        return torch.tensor(np.array(values)).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    def call(function, *args, **kwargs):
        """It patches the whole language again at every inner call, which takes most of its time."""
        patch_once(function.fn)
        return function.rewrite()(*args, **kwargs)

    patch_once = functools.cache(interpreter._patch_lang)
    original = interpreter._convert_float
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "_convert_float", convert)
        patch.setattr(interpreter.InterpretedFunction, "__call__", call)
        yield


@pytest.fixture
def gpu():
    """In the shape that the tests of the CPU kernels take."""
    from tests.kernels.gpu.common import backend

    return lambda exact=True: backend()
