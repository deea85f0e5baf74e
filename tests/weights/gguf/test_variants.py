import pytest

from moonlet import LoadError
from moonlet.weights.gguf.variants import choose_variant, mmprojs, only_gguf, variants

SHARDS = [f"UD-Q2_K_XL/Kimi-K2.5-UD-Q2_K_XL-0000{n}-of-00002.gguf" for n in (1, 2)]
TYPES = ("Q4_K_M", "Q4_K_S", "IQ4_NL", "F16", "BF16", "UD-TQ1_0", "MXFP4_MOE")
NAMES = [
    *(f"Kimi-K2.5-{type}.gguf" for type in TYPES),
    *SHARDS[::-1],
    *("mmproj-F16.gguf", "imatrix_unsloth.gguf", "._Kimi-K2.5-Q8_0.gguf", "README.md", "config.json"),
]


def test_variants_are_named_by_their_types():
    assert variants(NAMES) == {type: [f"Kimi-K2.5-{type}.gguf"] for type in TYPES} | {"UD-Q2_K_XL": SHARDS}


def test_variants_of_one_type_or_of_none_are_named_by_their_files():
    assert list(variants(["a.Q8_0.gguf", "b.Q8_0.gguf", "b.q4_0.gguf", "c.GGUF"])) == ["a.Q8_0", "b.Q8_0", "q4_0", "c"]


@pytest.mark.parametrize(
    ("choice", "file"),
    [
        (None, "Kimi-K2.5-Q4_K_M.gguf"),
        ("q4_k_s", "Kimi-K2.5-Q4_K_S.gguf"),
        ("F16", "Kimi-K2.5-F16.gguf"),
        ("Kimi-K2.5-BF16", "Kimi-K2.5-BF16.gguf"),
        ("UD-Q2_K_XL", SHARDS[0]),
        ("Q2_K_XL", SHARDS[0]),
        (SHARDS[1], SHARDS[1]),
        (SHARDS[0].partition("/")[2], SHARDS[0]),
    ],
)
def test_a_variant_is_chosen_by_any_of_its_names(choice, file):
    assert choose_variant(NAMES, choice, "repo") == file


def test_the_only_variant_needs_no_choice():
    assert choose_variant([*SHARDS, "mmproj-F16.gguf"], None, "repo") == SHARDS[0]


@pytest.mark.parametrize(
    ("names", "choice", "fault"),
    [
        (NAMES, "Q4_K", "no single variant Q4_K; .* Q4_K_M, Q4_K_S"),
        (["a-Q8_0.gguf", "a-Q4_0.gguf"], None, "several variants; .* Q4_0, Q8_0"),
        (["a-Q4_K_M.gguf", "b-Q4_K_M.gguf"], "Q4_K_M", "a-Q4_K_M, b-Q4_K_M"),
        (["mmproj-F16.gguf"], None, "no GGUF file"),
    ],
)
def test_a_choice_that_is_not_clear_lists_the_variants(names, choice, fault):
    with pytest.raises(LoadError, match=fault):
        choose_variant(names, choice, "repo")


def test_the_models_own_and_smallest_mmproj_comes_first():
    sizes = {"mmproj-VL-Instruct-Q8_0.gguf": 1, "mmproj-VL-Thinking-f16.gguf": 3, "VL-Thinking.mmproj-Q8_0.gguf": 2}
    found = mmprojs(sizes | {"other/mmproj-VL-Thinking-Q8_0.gguf": 1}, "Q4_K_M/VL-Thinking-Q4_K_M.gguf")
    assert found == list(sizes)[::-1]


def test_safetensors_come_before_a_gguf_file_beside_them():
    assert only_gguf(NAMES)
    assert not only_gguf([*NAMES, "model.safetensors"])
    assert not only_gguf(["config.json"])
