import pytest
import torch

from moonlet.calibration.hessians import MIN_TOKENS, DenseInputs, RoutedInputs
from moonlet.calibration.rounding import round_with_feedback
from moonlet.kernels.formats import INT4, INT5, for_rounded_activations
from moonlet.kernels.interface import EXACT
from moonlet.kernels.reference import Reference

OPS = Reference(EXACT)
INPUTS = 160
FOUR_BITS = for_rounded_activations(INT4)


def correlated_inputs():
    """Returns a way to draw rows that lie mostly in a few directions, as a model's activations do."""
    mixing = torch.randn(INPUTS, INPUTS) / torch.arange(1, INPUTS + 1)[:, None]
    return lambda count: torch.randn(count, INPUTS) @ mixing


def hessian_of(rows):
    inputs = DenseInputs()
    for step in rows.split(300):
        inputs.add(step)
    return inputs.hessian()


def error_beside_plain(hessian, rows, format=FOUR_BITS):
    weights = torch.randn(50, INPUTS)
    calibrated = round_with_feedback(OPS, weights, hessian, format)
    assert calibrated.format == format
    errors = [
        (rows @ (each.float() - weights).T).square().sum() for each in (calibrated, OPS.quantize(weights, format))
    ]
    return errors[0] / errors[1]


@pytest.mark.parametrize("format", [FOUR_BITS, for_rounded_activations(INT5)])
def test_feedback_beats_plain_rounding_on_inputs_that_it_has_not_seen(format):
    draw = correlated_inputs()
    assert error_beside_plain(hessian_of(draw(1000)), draw(500), format) < 0.25


def test_few_tokens_do_little_harm_where_there_is_nothing_to_learn():
    assert error_beside_plain(hessian_of(torch.randn(MIN_TOKENS, INPUTS)), torch.randn(500, INPUTS)) < 1.15


def test_a_huge_input_of_one_token_is_spared_and_does_not_drown_the_others():
    draw = correlated_inputs()
    rows = draw(1000)
    rows[0, 7] = 1e5
    hessian = hessian_of(rows)
    assert error_beside_plain(hessian, rows[:1]) < 0.05
    assert error_beside_plain(hessian, draw(500)) < 0.5


def test_a_hessian_that_float32_cannot_factor_is_damped():
    direction = torch.randn(1, INPUTS)
    assert error_beside_plain(direction.T @ direction, direction) < 0.05


def test_inputs_that_were_always_zero_keep_their_weights_near():
    assert error_beside_plain(hessian_of(torch.zeros(100, INPUTS)), torch.randn(500, INPUTS)) < 1.15


def test_an_expert_is_rounded_for_the_tokens_that_weigh_most_in_it():
    light, heavy = correlated_inputs(), correlated_inputs()
    inputs = RoutedInputs()
    chosen = torch.zeros((500, 1), dtype=torch.int32)
    inputs.add(light(500)[:, None], chosen, torch.full((500, 1), 0.01))
    inputs.add(heavy(500)[:, None], chosen, torch.ones((500, 1)))
    assert error_beside_plain(inputs.hessian(0), heavy(500)) < 0.3
    assert error_beside_plain(inputs.hessian(0), light(500)) > 0.7


def test_an_expert_learns_from_its_layer_but_a_rare_one_has_no_hessian():
    own, others = correlated_inputs(), correlated_inputs()
    inputs = RoutedInputs()
    for expert, rows in enumerate([own(MIN_TOKENS), others(1000), own(MIN_TOKENS - 1)]):
        inputs.add(rows, torch.full((len(rows), 1), expert), torch.ones((len(rows), 1)))
    assert error_beside_plain(inputs.hessian(0), others(500)) < 0.5
    assert inputs.hessian(2) is None and inputs.hessian(3) is None
