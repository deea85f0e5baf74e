from itertools import pairwise

import pytest
import torch

from moonlet.kernels.recurrent import DeltaInputs
from tests.kernels.test_recurrent import (
    SHAPES,
    check_causal_conv,
    check_delta_rule,
    check_gate,
    delta_case,
    state_batch,
)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_delta_rule(native, shape):
    check_delta_rule(native(), shape)


@pytest.mark.parametrize(("channels", "taps"), [(37, 2), (1030, 4)])
def test_the_convolution(native, channels, taps):
    check_causal_conv(native(), channels, taps)


def test_the_gate(native):
    check_gate(native())


@pytest.mark.parametrize("shape", SHAPES)
def test_no_cut_between_steps_and_no_number_of_threads_changes_a_bit(native, shape):
    inputs, decay, start = delta_case(shape, 80, 2)
    weight = torch.randn(4, inputs.v[0].numel())

    def in_steps(threads, cuts, drafts):
        ops = native(threads=threads)
        states = start.clone()
        history = torch.zeros(2, 3, weight.shape[1])
        outputs = []
        for first, stop in pairwise(cuts):
            rows = DeltaInputs(*(x[first : stop + drafts] for x in inputs))
            batch = state_batch([(len(rows.v), stop - first)])
            values = ops.causal_conv(rows.v.flatten(1), weight, history, batch).view(rows.v.shape)
            outputs.append(ops.delta_rule(rows._replace(v=values), decay, states, batch)[: stop - first])
        return torch.cat(outputs), states, history

    whole = in_steps(1, [0, 80], drafts=0)
    assert all(map(torch.equal, whole, in_steps(8, [0, 1, 2, 37, 79, 80], drafts=3)))
