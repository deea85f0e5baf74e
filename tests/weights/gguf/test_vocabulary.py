import json

import pytest
import tokenizers
import transformers
from tokenizers import pre_tokenizers as steps

from fixtures import gguf_files, kimi, qwen
from fixtures.miniatures import VOCABULARY
from moonlet import LoadError
from moonlet.inputs.chat.tokenizer import JsonTokenizer
from moonlet.weights.gguf.header import Header
from moonlet.weights.gguf.vocabulary import GgufVocabulary

TEXTS = [
    "The target's list, it'S said,\r\n\r\n  isn't   12345 items:\tx[0]=y  7\n ",
    "cafe\u0301 月亮とほし🌙 $name += .5;\u00a0\u00a0end  ",
]


def files(folder, size=VOCABULARY, **keys):
    changed = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    changed["general.architecture"] = "deepseek2"
    return GgufVocabulary(Header(gguf_files.vocabulary(folder, size) | changed, {}), "file.gguf").files


def pieces(tokenizer):
    return [[piece for piece, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text)] for text in TEXTS]


@pytest.mark.parametrize(("pre", "first"), [("gpt-2", []), ("refact", []), ("smollm", [steps.Digits(True)])])
def test_text_is_split_and_encoded_as_by_the_makers(pre, first, llama):
    ours = tokenizers.Tokenizer.from_str(files(llama, pre=pre)["tokenizer.json"]())
    makers = tokenizers.Tokenizer.from_file(str(llama / "tokenizer.json"))
    makers.pre_tokenizer = steps.Sequence([*first, steps.ByteLevel(add_prefix_space=False)])
    assert pieces(ours) == pieces(makers)
    assert ours.get_vocab() == makers.get_vocab()
    assert ours.encode("<|turn|>".join(TEXTS)).ids == makers.encode("<|turn|>".join(TEXTS)).ids


def test_qwens_text_is_also_normalized(omni):
    ours = tokenizers.Tokenizer.from_str(files(omni, qwen.ORDINARY + 32)["tokenizer.json"]())
    makers = transformers.AutoTokenizer.from_pretrained(omni)
    assert pieces(ours) == pieces(makers.backend_tokenizer)
    assert ours.encode("<think>".join(TEXTS)).ids == makers.encode("<think>".join(TEXTS))


@pytest.mark.parametrize(
    ("keys", "opening"),
    [
        ({}, []),
        ({"add_bos_token": True}, [1]),
        ({"pre": "llama-bpe"}, [1]),
        ({"pre": "llama-bpe", "add_bos_token": False}, []),
        ({"pre": "deepseek-v3", "add_bos_token": True}, [1]),
    ],
)
def test_a_plain_prompt_opens_as_the_file_says(keys, opening, llama):
    assert JsonTokenizer.from_json(files(llama, bos_token_id=1, **keys)["tokenizer.json"]()).opening == opening


def test_kimis_markers_stay_in_replies(kimi_k2):
    added = json.loads(files(kimi_k2, kimi.RANKS + 256)["tokenizer_config.json"]())["added_tokens_decoder"]
    assert {entry["content"] for entry in added.values() if not entry["special"]} == set(kimi.MARKERS)


def test_advice_on_sampling_and_every_end_token_are_passed_on(llama):
    keys = gguf_files.vocabulary(llama, VOCABULARY) | {"tokenizer.ggml.eot_token_id": 2}
    keys |= {"general.sampling.temp": 0.6000000238418579, "general.sampling.top_k": 20}
    advice = json.loads(GgufVocabulary(Header(keys, {}), "file.gguf").files["generation_config.json"]())
    assert advice == {"temperature": 0.6, "top_k": 20, "eos_token_id": [0, 2]}


@pytest.mark.parametrize("keys", [{"model": "rwkv"}, {"pre": "falcon"}, {"pre": None}])
def test_another_tokenizer_is_refused_by_name(keys, llama):
    with pytest.raises(LoadError, match=rf"file\.gguf .* {next(iter(keys.values()))!r}"):
        files(llama, **keys)
