"""The reference's recurrent ops against `transformers`, and the checks that every fast backend passes."""

from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F
from transformers.models.kimi_linear import modeling_kimi_linear
from transformers.models.qwen3_5 import modeling_qwen3_5

from moonlet.kernels.interface import EXACT
from moonlet.kernels.recurrent import Decay, DeltaInputs
from moonlet.kernels.reference import Reference
from moonlet.kernels.state_batch import StateBatch

REFERENCE = Reference(EXACT)
# Key heads, value heads, key width, value width, decays of a head, and the lower bound of their logarithm.
SHAPES = {"by head": (2, 4, 20, 36, 1, None), "by key": (1, 1, 16, 8, 16, None), "bounded": (1, 2, 24, 32, 24, -5.0)}
# Each is a sequence's rows and how many it keeps: drafts, prompts, the rows that pad a batch, and an empty one.
DECODING = [(1, 1), (3, 1)]
MIXED = [*DECODING, (8, 8), (9, 9), (1, 1), (70, 66), (32, 32), (2, 0), (0, 0)]


def state_batch(sequences, decoding=0):
    """The slots are in reverse, and the last sequence's slot is also the first one's if it has no rows."""
    lengths, kept = zip(*sequences, strict=True)
    slots = [len(sequences) - (n if length else 0) for n, length in enumerate(lengths)]
    tensors = (torch.tensor(values, dtype=torch.int32) for values in ([0, *accumulate(lengths)], slots, kept))
    return StateBatch(*tensors, decoding, max(lengths[:decoding], default=1))


def delta_case(shape, tokens, slots):
    key_heads, heads, key_width, value_width, decays, lower_bound = SHAPES[shape]
    widths = [key_heads * key_width] * 2 + [heads * value_width, heads * decays, heads]
    q, k, v, a, b = (torch.randn(tokens, sum(widths)) * 2).split(widths, 1)
    a[::7] += 300  # These tokens wipe the state, and would overflow a chunk that divides by its decays.
    a[:, ::2] -= 300
    k[20:60] = k[20:21] if tokens > 20 else 0  # Equal keys are the hardest case for a chunk's triangular solve.
    rows = (x.unflatten(1, (count, -1)) for x, count in ((q, key_heads), (k, key_heads), (v, heads), (a, heads)))
    decay = Decay(torch.randn(heads) - 2, torch.randn(heads, decays), lower_bound)
    return DeltaInputs(*rows, b + 1), decay, torch.randn(slots, heads, key_width, value_width)


def check_delta_rule(ops, shape, sequences=MIXED, tolerance=2e-5):
    batch = state_batch(sequences, decoding=2)
    inputs, decay, states = delta_case(shape, int(batch.query_starts[-1]), len(sequences) + 1)
    inputs = DeltaInputs(*(x.to(ops.dtype) for x in inputs))
    wanted_states = states.clone()
    wanted = REFERENCE.delta_rule(DeltaInputs(*(x.float() for x in inputs)), decay, wanted_states, batch)
    got = ops.delta_rule(inputs, decay, states, batch)
    torch.testing.assert_close(got.float(), wanted, rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(states, wanted_states, rtol=tolerance, atol=tolerance)


def check_causal_conv(ops, channels, taps, sequences=MIXED):
    batch = state_batch(sequences, decoding=2)
    x = torch.randn(int(batch.query_starts[-1]), channels + 3)[:, :channels]
    weight = torch.randn(taps, channels)
    history = torch.randn(len(sequences) + 1, taps - 1, channels)
    wanted_history = history.clone()
    wanted = REFERENCE.causal_conv(x, weight, wanted_history, batch)
    torch.testing.assert_close(ops.causal_conv(x, weight, history, batch), wanted, rtol=1e-5, atol=1e-5)
    assert history.equal(wanted_history)


def check_gate(ops):
    x, gates = torch.randn(5, 3, 2 * 37).chunk(2, dim=2)
    gain = torch.randn(37)
    normed = x / (x.square().mean(2, keepdim=True) + 0.1).sqrt() * gain
    torch.testing.assert_close(ops.gate(x, gates, "sigmoid"), x / (1 + (-gates).exp()))
    torch.testing.assert_close(ops.gate(x, gates, "silu", gain, 0.1), normed * gates / (1 + (-gates).exp()))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_delta_rule_is_that_of_transformers_and_keeps_only_the_rows_that_it_is_told_to(shape):
    inputs, decay, states = delta_case(shape, 12, 2)
    q, k, v, a, b = (x[None] for x in inputs)
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    rate = decay.a_log.exp()[:, None]
    g = -5 * (rate * (a + decay.dt_bias)).sigmoid() if shape == "bounded" else -rate * F.softplus(a + decay.dt_bias)

    def oracle(tokens):
        by_head = shape == "by head"
        rule = (
            modeling_qwen3_5.torch_recurrent_gated_delta_rule
            if by_head
            else modeling_kimi_linear.recurrent_kimi_delta_attention
        )
        rows = (x[:, :tokens] for x in (q, k, v, g[..., 0] if by_head else g, b.sigmoid()))
        return rule(*rows, initial_state=states[1:].clone(), output_final_state=True, use_qk_l2norm_in_kernel=True)

    wanted, wanted_state = oracle(12)[0], oracle(9)[1]
    torch.testing.assert_close(REFERENCE.delta_rule(inputs, decay, states, state_batch([(12, 9)])), wanted[0])
    torch.testing.assert_close(states[1:], wanted_state)


def test_the_convolution_goes_on_from_the_rows_that_were_kept():
    x = torch.randn(9, 5)
    weight = torch.randn(4, 5)
    wanted = F.silu(F.conv1d(F.pad(x.T, (3, 0)), weight.T[:, None], groups=5)).T
    history = torch.zeros(2, 3, 5)
    torch.testing.assert_close(REFERENCE.causal_conv(x[:6], weight, history, state_batch([(6, 2)])), wanted[:6])
    torch.testing.assert_close(REFERENCE.causal_conv(x[2:], weight, history, state_batch([(7, 7)])), wanted[2:])


def test_the_gate():
    check_gate(REFERENCE)
