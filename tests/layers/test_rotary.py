import pytest

from moonlet.layers.rotary import RopeConfig, Rotary


@pytest.mark.parametrize("scaling", [{}, {"rope_type": "yarn", "factor": 3, "original_max_position_embeddings": 256}])
def test_pairs_take_the_three_axes_in_turn_however_positions_are_scaled(scaling):
    rotary = Rotary.from_config(RopeConfig(**scaling, mrope_section=[4, 2, 2]), 16)
    assert rotary.axes == (0, 1, 2, 0, 1, 2, 0, 0) and (rotary.amplitude > 1) == bool(scaling)
