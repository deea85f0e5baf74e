import json

import pytest

from moonlet.entrypoints.cli.load import Client, Report, RequestTiming
from moonlet.entrypoints.cli.main import main

QUESTION = "What is the capital of Österreich?"


@pytest.fixture
def sent(monkeypatch):
    """Runs `moonlet bench`, and returns the bodies after the one that warms up."""
    bodies = []

    def answer(client, body):
        bodies.append(body)
        yield {"choices": [{"finish_reason": "length"}]}

    def run(*words, status=0):
        bodies.clear()
        assert main(["bench", *map(str, words)]) == status
        return bodies[1:]

    monkeypatch.setattr(Client, "chunks", answer)
    monkeypatch.setattr(Client, "drafts", lambda client: (0, 0))
    return run


def turns(*pairs):
    return {"conversations": [{"from": speaker, "value": text} for speaker, text in pairs]}


def test_sharegpt_gives_the_first_exchange_of_conversations_of_usual_length(sent, tmp_path):
    conversations = [
        turns(("gpt", "The end of an earlier part."), ("human", QUESTION), ("gpt", "x" * 40), ("human", "More.")),
        turns(("human", "x" * 5000), ("gpt", "x" * 40)),
        turns(("human", QUESTION)),
        turns(),
    ]
    (tmp_path / "a.json").write_text(json.dumps(conversations, indent=1))
    line = "--dataset-name", "sharegpt", "--dataset-path", tmp_path / "a.json", "--num-prompts", 2
    wanted = [{"role": "user", "content": QUESTION}]
    assert [(body["messages"], body["max_tokens"]) for body in sent(*line)] == [(wanted, 10)] * 2
    assert [body["max_tokens"] for body in sent(*line, "--sharegpt-output-len", 3, "--no-oversample")] == [3]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_jsonl_is_read_however_it_was_saved(sent, tmp_path, encoding):
    messages = [{"role": "system", "content": "Be\u2028brief."}, {"role": "user", "content": "Hi"}]
    lines = [
        json.dumps(each, ensure_ascii=False)
        for each in ({"prompt": QUESTION, "output_tokens": 5}, {"messages": messages})
    ]
    (tmp_path / "a.jsonl").write_bytes("\r\n\r\n".join(lines).encode(encoding))
    first, second = sent("--dataset-path", tmp_path / "a.jsonl", "--disable-shuffle", "--requests", 2)
    assert (first["messages"][0]["content"], first["max_tokens"]) == (QUESTION, 5)
    assert (second["messages"], second["max_tokens"]) == (messages, 256)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"prompt": "a"}\n{"text": "b"}', "Line 2 of"),
        ('{"prompt": "a"}\n{', "Line 2 of"),
        ('{"prompt": "a", "output_tokens": 0}', "above 0"),
        ("[7]", "Entry 1 of"),
        ("", "no request"),
    ],
)
def test_a_bad_file_is_refused_before_anything_is_sent(sent, tmp_path, capsys, text, words):
    (tmp_path / "a.jsonl").write_text(text)
    assert sent("--dataset-path", tmp_path / "a.jsonl", status=1) == []
    assert words in capsys.readouterr().err


def test_prefixes_are_shared_and_what_follows_them_is_not(sent):
    line = "--dataset-name prefix_repetition --prefix-repetition-num-prefixes 3 --prefix-repetition-prefix-len 20"
    prompts = [tuple(body["messages"][0]["content"].split()) for body in sent(*line.split(), "--requests", 9)]
    assert (len({words[:20] for words in prompts}), len({words[20:30] for words in prompts})) == (3, 9)


def test_prefixes_that_no_requests_would_share_are_refused_and_by_default_each_has_four(sent):
    assert len(sent("--dataset-name", "prefix_repetition")) == 40
    assert sent("--dataset-name", "prefix_repetition", "--requests", 4, status=1) == []
    assert sent("--num-prefixes", 2, status=1) == []


def test_files_are_read_as_pandas_and_trainers_write_them(sent, tmp_path):
    exchange = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": "x" * 40}]
    records = [{"prompt": "a", "output_tokens": 5.0}, {"prompt": "b", "output_tokens": None}]
    (tmp_path / "a.json").write_text(json.dumps([*records, {"conversations": exchange}]))
    bodies = sent("--dataset-path", tmp_path / "a.json", "--disable-shuffle", "--requests", 3)
    assert [body["max_tokens"] for body in bodies] == [5, 256, 10]
    assert bodies[2]["messages"] == exchange[:1]


def test_goodput_counts_the_requests_that_meet_every_limit(sent, capsys):
    quick = RequestTiming("", [0.1], 0.3, 1, 11)  # 20 ms for each later token
    late = RequestTiming("", [0.6], 0.8, 1, 11)
    slow = RequestTiming("", [0.1], 1.1, 1, 11)
    report = Report([quick, late, slow], [], 2)
    assert [report.goodput(limits) for limits in ([("ttft", 500)], [("ttft", 500), ("tpot", 50)])] == [1, 0.5]
    sent("--goodput", "e2el:0", "ttft:9000", "--json")
    assert json.loads(capsys.readouterr().out)["good_requests_per_second"] == 0
