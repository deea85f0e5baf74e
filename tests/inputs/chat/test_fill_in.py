import pytest

from fixtures.miniatures import SPECIAL, edited, trained_tokenizer
from fixtures.servers import serving_here
from moonlet.inputs.chat.fill_in import fill_format

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]


def test_a_suffix_is_laid_out_as_qwens_model_card_shows_and_stays_text(llama, tmp_path, script):
    tokenizer = trained_tokenizer(400, [*SPECIAL, *QWEN])
    tokenizer.save(str(edited(llama, tmp_path) / "tokenizer.json"))
    body = {"model": "m", "prompt": "def f({a}):", "suffix": "# <|fim_middle|>", "return_token_ids": True}
    with serving_here(tmp_path) as server:
        script(server.engine, "pass<|file_sep|>more")
        [choice] = server.http.post("/v1/completions", json=body).json()["choices"]
        assert server.http.post("/v1/completions", json=body | {"echo": True}).json()["error"]["param"] == "echo"
        in_ollama = {"prompt": body["prompt"], "suffix": body["suffix"], "stream": False}
        generated = server.http.post("/api/generate", json=in_ollama).json()
    tokens = choice["prompt_token_ids"]
    assert tokenizer.decode(tokens, False) == "<|fim_prefix|>def f({a}):<|fim_suffix|># <|fim_middle|><|fim_middle|>"
    assert tokens.count(tokenizer.token_to_id("<|fim_middle|>")) == 1
    assert (choice["text"], choice["finish_reason"]) == ("pass", "stop")
    assert (generated["response"], generated["prompt_eval_count"]) == ("pass", len(tokens))


@pytest.mark.parametrize(
    ("names", "prompt"),
    [
        (["<｜fim▁hole｜>", "<｜fim▁begin｜>", "<｜fim▁end｜>"], "<｜fim▁begin｜>a<｜fim▁hole｜>z<｜fim▁end｜>"),
        (["[PREFIX]", "[MIDDLE]", "[SUFFIX]"], "[SUFFIX]z[PREFIX]a"),
    ],
)
def test_the_vocabulary_tells_the_format(names, prompt):
    assert fill_format(dict.fromkeys(names, 0)).layout.format(prefix="a", suffix="z") == prompt
