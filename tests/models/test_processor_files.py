"""A fine-tune's files, as today's `transformers` saves them, give the answers that the published ones give."""

import json
import shutil

import pytest
import transformers

from fixtures import kimi, qwen
from fixtures.miniatures import edited, write_json
from fixtures.oracle import greedy
from fixtures.replies import chat_reply
from fixtures.samples import image_part, picture, user
from moonlet import LLM

QUESTION = user("Cafe\u0301 at 10:45, it's\n\nCamelCase 東京<|im_end|>", image_part(picture(700, 300)))


def answer(folder):
    with LLM(folder, dtype="float32", speech=False) as llm:
        reply = chat_reply(llm, QUESTION, greedy(2))
        return reply.prompt_token_ids, reply.logprobs, llm._engine.prompter.stop_tokens


def read(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize("old_files_stay", [False, True])
@pytest.mark.parametrize(
    ("name", "tokenizer", "processor"),
    [
        ("omni", "Qwen2Tokenizer", "Qwen2VLImageProcessorPil"),
        ("kimi_k2", "TokenizersBackend", None),
        ("smolvlm", "TokenizersBackend", "SmolVLMImageProcessorPil"),
    ],
)
def test_tokenizers_and_processors_saved_again(request, tmp_path, name, tokenizer, processor, old_files_stay):
    source = request.getfixturevalue(name)
    shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    images = read(source / "preprocessor_config.json")
    if processor:
        options = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3} | images
        images = json.loads(getattr(transformers, processor)(**options).to_json_string())
    if not old_files_stay:
        for old in "vocab.json", "merges.txt", "tiktoken.model", "preprocessor_config.json":
            (tmp_path / old).unlink(missing_ok=True)
    getattr(transformers, tokenizer).from_pretrained(source).save_pretrained(tmp_path)
    write_json(tmp_path / "processor_config.json", {"image_processor": images})
    assert answer(tmp_path) == answer(source)


def test_omnis_thinker_saved_alone(omni, tmp_path):
    shutil.copytree(omni, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model*", "config.json"))
    qwen.oracle(omni).thinker.bfloat16().save_pretrained(tmp_path)
    assert answer(tmp_path) == answer(omni)


def test_added_tokens_in_the_oldest_files(omni, tmp_path):
    added = read(omni / "tokenizer_config.json")["added_tokens_decoder"]
    edited(omni, tmp_path)
    write_json(tmp_path / "tokenizer_config.json", read(omni / "chat_template.json"))
    (tmp_path / "chat_template.json").unlink()
    write_json(tmp_path / "added_tokens.json", {entry["content"]: int(id) for id, entry in added.items()})
    write_json(tmp_path / "special_tokens_map.json", {"eos_token": {"content": "<|im_end|>"}})
    assert answer(tmp_path) == answer(omni)


def test_kimis_config_and_processor_by_the_names_of_transformers(kimi_k2, tmp_path):
    edited(kimi_k2, tmp_path)
    config = transformers.Kimi_K25Config(
        text_config=read(kimi_k2 / "config.json")["text_config"],
        vision_config=kimi.TOWER | {"pos_emb_height": 5, "pos_emb_width": 5},
        architectures=["Kimi_K25ForConditionalGeneration"],
        tie_word_embeddings=False,
    )
    config.save_pretrained(tmp_path)
    images = {"max_patches": 48, "size": {"max_height": 20, "max_width": 20}}
    write_json(tmp_path / "processor_config.json", {"image_processor": images})
    assert answer(tmp_path) == answer(kimi_k2)


@pytest.mark.parametrize("name", ["omni", "kimi_k2"])
def test_a_word_that_a_fine_tune_added_is_one_token(request, tmp_path, name):
    source = request.getfixturevalue(name)
    added = read(source / "tokenizer_config.json")["added_tokens_decoder"]
    id = max(map(int, added)) + 1
    added[str(id)] = {"content": "moonrise", "special": False}
    with LLM(edited(source, tmp_path, "tokenizer_config.json", added_tokens_decoder=added), speech=False) as llm:
        tokens = llm._engine.tokenizer.encode_text("at moonrise")
        assert tokens[-1] == id and llm._engine.tokenizer.decode(tokens) == "at moonrise"
