import pytest

from fixtures.copies import FORMATS
from moonlet.kernels.interface import CPU
from moonlet.weights.quantization.methods import scheme_of
from moonlet.weights.sources.dummy import Dummy

EXPERT, ATTENTION = "model.layers.1.mlp.experts.0.up_proj", "model.layers.1.self_attn.q_proj"


@pytest.mark.parametrize("name", FORMATS)
def test_made_up_weights_are_of_a_usual_size(name):
    stored = Dummy(scheme_of(FORMATS[name].config), 0, CPU).matrix(EXPERT, (64, 256))
    matrix = stored.read(slice(0, 64))
    assert matrix.format == stored.format and matrix.format.quantized
    assert 0.005 < matrix.float().std() < 0.08


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("pack int4", {"ignore": ["re:.*self_attn"]}),
        ("pack int4", {"ignore": [ATTENTION]}),
        ("fp4 modelopt", {"ignore": ["model.layers.1.self_attn*"]}),
        ("fp4 quark", {"exclude": ["*self_attn*"]}),
        ("gptq", {"dynamic": {"-:.*self_attn": {}}}),
        ("awq", {"modules_to_not_convert": ["self_attn"]}),
        ("auto_gptq", {"block_name_to_quantize": "model.layers.1.mlp"}),
    ],
)
def test_each_tools_list_of_what_it_left_alone(name, keys):
    source = Dummy(scheme_of(FORMATS[name].config | keys), 0)
    assert [source.matrix(module, (64, 64)).format.quantized for module in (EXPERT, ATTENTION, "lm_head")] == [1, 0, 0]
