import pytest

from fixtures.miniatures import SPECIAL
from moonlet.calibration.prompts import OPENINGS, REQUESTS
from moonlet.calibration.text import read_text, self_written, sequences_of
from moonlet.common.errors import LoadError
from moonlet.config.engine import EngineConfig
from moonlet.inputs.chat.tokenizer import JsonTokenizer

TEXT = "Ein Bär aß Käse.\nThen it slept, for a “long” time.\n"


@pytest.fixture(scope="module")
def tokenizer(llama):
    return JsonTokenizer.from_json((llama / "tokenizer.json").read_text())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "a.txt").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_text([tmp_path / "a.txt"] * 2) == f"{TEXT}\n\n{TEXT}"


@pytest.mark.parametrize(
    ("contents", "message"),
    [(None, "Cannot read .*a.txt"), (b" \n", "holds no text"), (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not a text file")],
)
def test_a_bad_file_is_named(tmp_path, contents, message):
    if contents:
        (tmp_path / "a.txt").write_bytes(contents)
    with pytest.raises(LoadError, match=message):
        read_text([tmp_path / "a.txt"])


def test_a_folder_and_too_much_text_are_refused(tmp_path, monkeypatch):
    with pytest.raises(LoadError, match="Is a directory"):
        read_text([tmp_path])
    monkeypatch.setattr("moonlet.calibration.text._MAX_TEXT_BYTES", 2 * len(TEXT.encode()))
    (tmp_path / "a.txt").write_text(TEXT)
    read_text([tmp_path / "a.txt"] * 2)
    with pytest.raises(LoadError, match="Give a sample"):
        read_text([tmp_path / "a.txt"] * 3)


@pytest.mark.parametrize("repeats", [1000, 40_000])
def test_a_long_text_is_sampled_from_start_to_end(tokenizer, repeats):
    sequences = sequences_of("".join(digit * repeats for digit in "1234"), tokenizer, 256, 64)
    assert sequences == [tokenizer.encode_text(digit * 64) for digit in "1234"]


def test_a_short_text_is_used_whole_and_stays_text(tokenizer):
    text = TEXT * 5 + "<|end|>"
    tokens = [token for sequence in sequences_of(text, tokenizer, 4096, 64) for token in sequence]
    assert tokens == tokenizer.encode_text(text)
    assert SPECIAL.index("<|end|>") not in tokens


def test_a_model_continues_openings_and_answers_requests(llama, tokenizer):
    settings = EngineConfig.from_flags(model=str(llama), threads=1)
    opened, asked = self_written(settings, 200, 100, lambda done, total: None)
    assert len(opened) == len(asked) == 100
    for sequence, start in (opened, OPENINGS[0]), (asked, f"<|turn|>user\n{REQUESTS[0]}<|end|>"):
        tokens = tokenizer.encode(start)
        assert sequence[: len(tokens)] == tokens
