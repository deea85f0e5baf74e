"""Each way to install gives a `moonlet` that serves, from outside the checkout."""

import os
import re
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from fixtures.samples import data_url, encoded, image_part, media_part, picture, user, video_file
from fixtures.servers import serving

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[1]
# Each library takes most of a minute to compile from the same sources, and the other tests have had them all built.
ONE_LIBRARY = {"SKBUILD_BUILD_TARGETS": "portable"}


def run(*command, **options):
    done = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )
    assert done.returncode == 0, done.stdout[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """A new environment, and beside it an sdist and the wheel that was built from that."""
    folder = tmp_path_factory.mktemp("install")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, env=os.environ | ONE_LIBRARY)
    run(sys.executable, "-m", "venv", folder / "venv")
    return folder


def installed(place, source, **variables):
    pip = place / "venv" / "bin" / "pip"
    run(pip, "uninstall", "--yes", "moonlet")
    options = "--verbose", "--no-compile", "--no-cache-dir", "--constraint", ROOT / "constraints.txt"
    return run(pip, "install", *options, source, cwd=place, env=os.environ | variables)


def answer(place, model, *flags, log=None):
    with serving(model, *flags, program=place / "venv" / "bin" / "moonlet", cwd=place, log=log) as server:
        assert server.http.get("/playground/page.js").is_success
        reply = server.chat(messages=[{"role": "user", "content": "Hi"}], max_tokens=3, ignore_eos=True).json()
        assert reply["usage"]["completion_tokens"] == 3
        return server.summary


def test_make_serve_gives_the_readmes_answer():
    """Only the port differs from the README's lines."""
    [curl] = re.findall(r"^curl .*?'$", (ROOT / "README.md").read_text(), re.DOTALL | re.MULTILINE)
    command = ["make", "serve", "FLAGS=--port 0"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, start_new_session=True) as make:
        try:
            address = next(match[0] for line in make.stdout if (match := re.search(r"127\.0\.0\.1:\d+", line)))
            assert "The capital of France is Paris." in run("sh", "-c", curl.replace("127.0.0.1:8000", address))
        finally:
            os.killpg(make.pid, signal.SIGTERM)


def test_the_wheel(place, granite):
    installed(place, *place.glob("*.whl"))
    assert "reference" not in answer(place, granite, "--tensor-parallel-size", "2")
    assert [*place.glob("venv/lib/*/site-packages/moonlet/py.typed")]
    assert [*place.glob("venv/lib/*/site-packages/moonlet-*/licenses/LICENSE")]


def test_from_git(place, granite):
    installed(place, f"git+{ROOT.as_uri()}", **ONE_LIBRARY)
    assert "reference" not in answer(place, granite)


def test_the_sdist_without_a_compiler_says_what_was_lost(place, granite):
    assert "No C++ compiler" in installed(place, *place.glob("*.tar.gz"), CXX="/bin/false")
    with (place / "log").open("w") as log:
        assert "kernels  reference" in answer(place, granite, log=log)
    assert "reinstall moonlet with a C++ compiler" in (place / "log").read_text()


def test_the_lowest_versions_that_are_admitted_serve_media_under_a_grammar(place, kimi_vl):
    """All but torch's, whose older releases come only with gigabytes of CUDA."""
    installed(place, *place.glob("*.whl"))
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    lowest = [each.replace(">=", "==") for each in declared if not each.startswith("torch")]
    run(place / "venv" / "bin" / "pip", "install", "--no-compile", *lowest)
    with serving(kimi_vl, program=place / "venv" / "bin" / "moonlet", cwd=place) as server:
        asked = {"messages": user(image_part(picture(56, 56)), "Is it?"), "structured_outputs": {"choice": ["yes"]}}
        assert server.chat(**asked, temperature=0).json()["choices"][0]["message"]["content"] == "yes"
        video = media_part("video", video_file([picture(56, 56)] * 2, 1))
        document = {"type": "file", "file": {"file_data": data_url(encoded(picture(56, 56), "PDF"))}}
        assert server.chat(messages=user(video, document), max_tokens=1).status_code == 200
        assert all(server.http.get(path).is_success for path in ("/", "/metrics", "/v1/models"))
