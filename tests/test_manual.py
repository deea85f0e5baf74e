"""The README's examples, run as they are written, and the manual's commands and links."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image, ImageDraw

from fixtures.servers import MOONLET, serving
from moonlet.entrypoints.cli.commands import COMMANDS
from moonlet.entrypoints.cli.launch import parse

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODEL = re.search(r"MODEL \?= (.+)", (ROOT / "Makefile").read_text())[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs an example beside a photo, against what `make serve` serves. Only the port differs."""
    folder, image = tmp_path_factory.mktemp("examples"), Image.new("RGB", (400, 300), "white")
    ImageDraw.Draw(image).ellipse((100, 50, 300, 250), "red")
    image.save(folder / "photo.jpg")
    with serving(MODEL, "--served-model-name", MODEL) as server:

        def run(*command):
            words = [word.replace("http://127.0.0.1:8000", server.url) for word in command]
            options = {"cwd": folder, "stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
            done = subprocess.run(words, **options)
            assert done.returncode == 0, done.stderr
            return done.stdout

        yield run


def test_the_request_gets_the_answer_that_is_shown(run):
    [(request, answer)] = [block.rsplit("\n# ", 1) for block in blocks(PAGES[0], "sh") if block.startswith("curl")]
    assert answer.strip().strip(".") in run("sh", "-c", request)


def test_the_python_example(run):
    [example] = blocks(PAGES[0], "python")
    assert "red" in run(sys.executable, "-c", example).lower()


def test_the_other_commands(run):
    lines = [line for block in blocks(PAGES[0], "sh") for line in block.splitlines() if line.startswith("moonlet ")]
    outputs = {words[1]: run(MOONLET, *words[1:]) for words in (shlex.split(line, comments=True) for line in lines)}
    assert "moonlet serve" in outputs["plan"] and "Paris" in outputs["chat"]
    assert "p99" in outputs["bench"] and "passed" in outputs["doctor"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    script = "".join(blocks(page, "sh")).replace("\\\n", " ")
    for line in re.findall(r"(?:^|\| |--no-python )moonlet (\w.*?)(?: [<>] .*)?$", script, re.MULTILINE):
        command, *arguments = shlex.split(line, comments=True)
        parse(arguments, {}, COMMANDS[command])
    for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.is_file()
        headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
        ]
