import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from fixtures.playground import Relay
from fixtures.samples import sound_file
from fixtures.servers import serving_here
from fixtures.voice import silence, turn
from moonlet.engine.engine import Engine
from moonlet.entrypoints.api.service import Service


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    """Its microphone hears a question, again and again with long pauses."""
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    question = tmp_path_factory.mktemp("microphone") / "question.wav"
    question.write_bytes(sound_file(np.concatenate([turn(), silence(20)]), 24000))
    microphone = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    microphone.append(f"--use-file-for-fake-audio-capture={question}")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=microphone, chromium_sandbox=os.geteuid() != 0)


@pytest.fixture(scope="module")
def server(omni):
    with serving_here(omni) as server:
        yield server


@pytest.fixture(scope="module")
def other(smolvlm):
    """It has another name, takes only text, and wants a key."""

    def renamed(engine, options):
        return Service(engine, replace(options, served_model_name=["other"]))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fixtures.servers.Service", renamed)
        with serving_here(smolvlm, api_key=["sesame"], language_model_only=True) as server:
            patch.undo()
            yield server


@pytest.fixture
def relay(server):
    with Relay(server) as relay:
        yield relay
        relay.switch(None)
        relay.shutdown()


@pytest.fixture
def context(browser):
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write", "microphone"])
    context.set_default_timeout(120_000)
    yield context
    context.close()


@pytest.fixture
def visit(context):
    """No page may raise an error, or ask anything of another host."""
    faults = []

    def open(url, ready=True):
        page, own = context.new_page(), (url.partition("/#")[0], "blob:", "data:")
        page.on("pageerror", lambda error: faults.append(error.stack or error.message))
        page.on("request", lambda asked: asked.url.startswith(own) or faults.append(asked.url))
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(url)
        if ready:
            expect(page.locator("#model")).not_to_be_empty()
        return page

    yield open
    assert faults == []


@pytest.fixture
def page(visit, server, script):
    script(server.engine, "Yes.<|im_end|>")
    return visit(server.url)


@pytest.fixture
def asked(monkeypatch):
    """The conversations that reach an engine."""
    seen, request = [], Engine.request
    monkeypatch.setattr(
        Engine, "request", lambda engine, given, *rest: seen.append(given) or request(engine, given, *rest)
    )
    return seen
