import pytest

from moonlet.weights.sources.shards import shards_among

ONE, TWO, THREE = ([f"model-{n:05}-of-{count:05}.safetensors" for n in range(1, count + 1)] for count in (1, 2, 3))
SINGLE = ["model.safetensors"]


@pytest.mark.parametrize(
    ("present", "indexed", "meant"),
    [
        (TWO, TWO, TWO),
        (SINGLE, TWO, SINGLE),  # merged, and the index left behind
        (ONE, TWO, ONE),
        (THREE, TWO, THREE),
        (["merged.safetensors"], TWO, ["merged.safetensors"]),
        (TWO + SINGLE, TWO, TWO),  # saved again in shards
        (TWO + THREE, THREE, THREE),
        (TWO, [], TWO),
        ([*SINGLE, "adapter_model.safetensors", "._model.safetensors"], [], SINGLE),
        (["w.safetensors", "adapter_model.safetensors", "._w.safetensors", "old/w.safetensors"], [], ["w.safetensors"]),
        # What is missing must be named, and nothing else served in its place.
        ([TWO[0], "value_head.safetensors"], TWO, TWO),
        (THREE[:2], [], THREE),
        (SINGLE, [*SINGLE, "talker.safetensors"], [*SINGLE, "talker.safetensors"]),
        ([], TWO, TWO),
        ([], [], SINGLE),
    ],
)
def test_the_files_that_hold_the_model(present, indexed, meant):
    assert shards_among(present, indexed) == meant
