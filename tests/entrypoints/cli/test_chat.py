import io
import sys
import threading
import wave

import pytest
from PIL import Image

from fixtures import qwen
from fixtures.samples import encoded, picture, sound_file, tone, video_file
from moonlet.engine.engine import Engine
from moonlet.entrypoints.cli.main import main


@pytest.fixture
def chat(monkeypatch, capsys):
    """Runs the command. `typed` lines make it a terminal. Returns the status, both outputs and the conversations."""
    seen, request = [], Engine.request
    own_thread = threading.current_thread()

    def noted(engine, asked, *rest, **options):
        if threading.current_thread() is own_thread:  # a server of an earlier test may still be at work
            seen.append(asked)
        return request(engine, asked, *rest, **options)

    monkeypatch.setattr(Engine, "request", noted)

    def run(model, *arguments, piped=b"", typed=None):
        stdin = io.TextIOWrapper(io.BytesIO(piped if typed is None else "".join(f"{x}\n" for x in typed).encode()))
        monkeypatch.setattr(stdin, "isatty", lambda: typed is not None, raising=False)
        monkeypatch.setattr(sys, "stdin", stdin)
        status = main(["chat", str(model), "--max-tokens", "30", "--temperature", "0", *map(str, arguments)])
        return status, *capsys.readouterr(), seen

    return run


@pytest.fixture
def says(script, monkeypatch):
    def write(text):
        start = Engine.__init__
        monkeypatch.setattr(Engine, "__init__", lambda e, *a, **k: start(e, *a, **k) or script(e, text))

    return write


def test_in_a_pipe_only_the_answer_is_on_standard_output(chat, omni, says):
    says("<think>Hm.</think>Yes.<|im_end|>")
    status, out, err, [asked] = chat(omni, "Is it so?", piped=b"Some facts.\n")
    assert (status, out, err.strip()) == (0, "Yes.\n", "Hm.")
    assert asked.messages[0].content == "Some facts.\n\nIs it so?"


def test_a_terminal_gets_reasoning_dimmed_and_no_control_codes(chat, omni, says, monkeypatch):
    says("<think>Hm</think>a\x1b[2Jb<|im_end|>")
    for file in sys.stdout, sys.stderr:
        monkeypatch.setattr(file, "isatty", lambda: True)
    _, out, err, _ = chat(omni, "Hi")
    assert out == "a[2Jb\n" and "\033[2mH" in err


def test_files_are_told_by_their_content(chat, omni, tmp_path):
    files = [
        encoded(picture(64, 64)),
        video_file([picture(64, 64)] * 4, 2),
        sound_file(tone(0.3)),
        encoded(Image.new("RGB", (9, 9)), "PDF"),
    ]
    for n, data in enumerate(files):
        (tmp_path / f"{n}.bin").write_bytes(data)
    status, _, _, [asked] = chat(omni, "What?", *sorted(tmp_path.iterdir()), piped=files[0])
    assert status == 0 and [media.kind for media in asked.media] == ["image", "video", "audio", "file", "image"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_text_file_as_editors_save_it(chat, llama, tmp_path, encoding, ending):
    (tmp_path / "notes").write_bytes(f"café{ending}€5{ending}".encode(encoding))
    assert chat(llama, "Sum up.", tmp_path / "notes")[3][0].messages[0].content == "café\n€5\n\nSum up."


def test_a_conversation_remembers_attaches_and_survives_mistakes(chat, smolvlm, says, tmp_path):
    says("Fine.<|end|>")
    picture(32, 32).save(path := tmp_path / "my photo.png")
    status, out, err, seen = chat(
        smolvlm, "--system", "Be kind.", typed=["One", "/file nowhere", f"/file '{path}'", "Two", "/clear", "Three"]
    )
    assert status == 0 and out.count("Fine.") == 3 and "Cannot read nowhere" in err
    assert [len(asked.messages) for asked in seen] == [2, 4, 2] and [len([*asked.media]) for asked in seen] == [0, 1, 0]
    assert seen[1].messages[2].content == "Fine."


def test_speech_is_saved(chat, omni, tmp_path):
    assert chat(omni, "Hi", "--speak", tmp_path / "hi.wav", "--voice", "chelsie")[0] == 0
    with wave.open(str(tmp_path / "hi.wav")) as sound:
        assert sound.getframerate() == 24000 and 0 <= qwen.FRAMES * 240 - sound.getnframes() < 240


def test_speech_replaces_no_file_unasked(chat, omni, tmp_path):
    named, numbered = tmp_path / "hi.wav", tmp_path / "hi-2.wav"
    named.write_text("a song")
    numbered.write_text("a song")
    assert chat(omni, "Hi", "--speak", named)[0] == 1
    assert chat("/no/such/model", "Hi", "--speak", named, "--overwrite")[0] == 1
    assert named.read_text() == "a song"
    assert chat(omni, "--speak", named, "--overwrite", typed=["One", "Two"])[0] == 0
    assert named.read_bytes()[:4] == (tmp_path / "hi-3.wav").read_bytes()[:4] == b"RIFF"
    assert numbered.read_text() == "a song"


@pytest.mark.parametrize(
    ("arguments", "piped", "message"),
    [
        (["What", "is", "this"], b"", "needs quotes"),
        ([], b"", "nothing to answer"),
        (["Hi"], b"\0\1\2\3" * 99, "standard input: this is not text"),
        (["Hi", "--speak", "out.txt"], b"", "--speak"),
    ],
)
def test_a_wrong_line_is_refused_before_the_model_is_looked_for(chat, arguments, piped, message):
    status, _, err, _ = chat("/no/such/model", *arguments, piped=piped)
    assert status == 1 and message in err
