"""Runs the examples of the README and the docs, because a program that follows them must keep working.

Miniatures stand in for the models that the examples name, and one server stands in for port 8000. Their answers are
noise, so an example passes if nothing in it fails. A block that cannot run here has this line above it, and is skipped:

    <!-- Not run by the tests: the reason. -->
"""

import io
import os
import re
import shlex
import subprocess
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import pytest

from fixtures.miniatures import edited
from fixtures.samples import picture, sound_file, tone, video_file
from fixtures.servers import MOONLET, serving
from moonlet.entrypoints.cli.commands import COMMANDS
from moonlet.entrypoints.cli.launch import parse
from moonlet.entrypoints.cli.main import main

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(?:<!-- Not run by the tests: ([^>]*?)\.? -->\s*)?^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)

ADDRESS = re.compile(r"(?:127\.0\.0\.1|localhost):8000")
HUB_NAME = re.compile(r"\b(?:HuggingFaceTB|Qwen|moonshotai|ibm-granite|ggml-org|unsloth)/[\w.:-]+|(?<= )MODEL(?= -|$)")
# The first of these that a model's name contains chooses its fixture.
MINIATURES = {
    "Omni": "omni",
    "Kimi-VL": "kimi_vl",
    "Kimi": "kimi_k2",
    "VL": "smolvlm",
    "granite": "granite",
    "": "llama",
}


class Example(NamedTuple):
    page: Path
    code: str
    surroundings: str  # the text around it


def examples(language):
    """Returns a parameter for each Python block, or for each `moonlet` or `curl` command of the shell blocks."""
    found = []
    for page in PAGES:
        text = page.read_text()
        for block in BLOCK.finditer(text):
            reason, block_language, code = block.groups()
            if block_language != language:
                continue
            line = text.count("\n", 0, block.start(3)) + 1
            surroundings = text[max(0, block.start() - 500) : block.end() + 500]
            marks = [pytest.mark.skip(reason=reason)] if reason else []
            for offset, piece in commands(code) if language == "sh" else [(0, code)]:
                example = Example(page, piece, surroundings)
                found.append(pytest.param(example, id=f"{page.name}:{line + offset}", marks=marks))
    return found


def commands(block):
    """Yields each command with its first line. Those of other programs, such as pip and make, are left out."""
    lines = []
    for number, line in enumerate(block.splitlines()):
        lines.append(line)
        command = "\n".join(lines).replace("\\\n", " ")
        try:
            words = shlex.split(command, comments=True)
        except ValueError:  # a quote or a backslash continues it
            continue
        programs = {word for before, word in zip(["|", *words], words, strict=False) if before == "|"}
        if programs & {"moonlet", "curl"}:
            yield number + 1 - len(lines), command
        lines = []


@pytest.fixture(scope="module")
def miniatures(request, tmp_path_factory):
    folders = {word: request.getfixturevalue(name) for word, name in MINIATURES.items()}
    # A talker with random weights may not stop before its limit.
    brief = tmp_path_factory.mktemp("brief")
    folders["Omni"] = edited(folders["Omni"], brief, "generation_config.json", talker_max_new_tokens=20)
    return {word: str(folder) for word, folder in folders.items()}


@pytest.fixture(scope="module")
def server(miniatures):
    flags = ["--served-model-name", *miniatures.values(), "--override-generation-config.max_new_tokens", "200"]
    with serving(miniatures["Omni"], *flags, "--allowed-media-domains", "127.0.0.1") as server:
        yield server


@pytest.fixture
def localized(miniatures, server, tmp_path, monkeypatch):
    """Returns an example's code for this machine, and puts the files that it reads into the working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", f"{Path(MOONLET).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("gc.freeze", lambda: None)

    def miniature(name):
        return next(folder for word, folder in miniatures.items() if word in name[0])

    def localize(example):
        if not example.code.startswith("moonlet serve"):  # those lines are not started
            hosts = re.findall(r"(?<!Origin: )\b(?:https?|wss?)://([\w.:-]+)", example.code)
            assert all(map(ADDRESS.fullmatch, hosts)), "an example that calls another host must be marked as not run"
        for written, name in re.findall(r"(--speak |--output |-o |> )?([\w-]+\.\w+)", example.code):
            if not written:
                make_input(Path(name), example.page)
        return HUB_NAME.sub(miniature, ADDRESS.sub(server.url.removeprefix("http://"), example.code))

    return localize


def make_input(path, page):
    match path.suffix:
        case ".jpg" | ".png" | ".pdf":
            picture(64, 48).save(path)
        case ".wav" | ".mp3" | ".m4a":
            path.write_bytes(sound_file(tone(1)))
        case ".mp4":
            path.write_bytes(video_file([picture(64, 64, n) for n in range(4)], 2))
        case ".txt":
            path.write_text("Some notes.")
        case ".jsonl":  # the page shows what it holds
            path.write_text(next(code for _, language, code in BLOCK.findall(page.read_text()) if language == "json"))


@pytest.fixture(scope="module")
def namespaces():
    """A block may use the names that an earlier block of its page has defined."""
    return defaultdict(lambda: {"__name__": "__main__"})


@pytest.mark.parametrize("example", examples("python"))
def test_python(example, localized, namespaces):
    exec(compile(localized(example), example.page.name, "exec"), namespaces[example.page])


@pytest.mark.parametrize("example", examples("sh"))
def test_command(example, localized, monkeypatch):
    command = localized(example)
    program, *arguments = shlex.split(command, comments=True)
    if program != "moonlet" or {"|", "<", ">"} & set(arguments):
        run_in_shell(command, example.surroundings)
        return
    if arguments[0] == "serve":
        # A miniature cannot be split eight ways, so such a line is only parsed.
        if parse(arguments[1:], {}, COMMANDS["serve"]).settings.parallel.all_ranks > 1:
            return
        arguments.append("--dry-run")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hello")))
    assert main(arguments) == 0


def run_in_shell(command, surroundings):
    """curl exits with 0 whatever the status is, so each status is reported. The page must mention one that fails."""
    curl = """curl() { command curl --noproxy '*' --write-out '%{stderr}status %{http_code}\\n' "$@"; }"""
    script = f"set -o pipefail\n{curl}\n{command}"
    done = subprocess.run(["bash", "-c", script], stdin=subprocess.DEVNULL, capture_output=True, timeout=120)
    output = (done.stdout + done.stderr).decode(errors="replace")
    assert done.returncode == 0, output
    for status in re.findall(r"status (\d{3})$", output, re.MULTILINE):
        assert status.startswith("2") or status in surroundings, output


def test_the_file_of_flags(tmp_path):
    [text] = [code for _, language, code in BLOCK.findall((ROOT / "docs/flags.md").read_text()) if language == "yaml"]
    (tmp_path / "flags.yaml").write_text(text)
    options = parse(["--config", str(tmp_path / "flags.yaml")], {}).options
    assert (options.api_key, options.served_model_name) == (["0123456"], ["small", "1.10"])
