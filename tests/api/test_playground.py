"""The playground in headless Chromium."""

import base64
import json
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from moonlet.engine.engine import Engine
from tests.support.samples import encoded, picture, sound_file, tone, video_file
from tests.support.servers import serving_here

expect.set_options(timeout=30_000)
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
TRANSFER = """([kind, name, type, data]) => {
    const files = new DataTransfer();
    files.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], name, {type}));
    document.dispatchEvent(kind === "drop" ? new DragEvent(kind, {dataTransfer: files}) : new ClipboardEvent(kind, {clipboardData: files}));
}"""  # noqa: E501


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    microphone = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=microphone, chromium_sandbox=os.geteuid() != 0)


@pytest.fixture(scope="module")
def server(omni):
    with serving_here(omni) as server:
        yield server


@pytest.fixture
def visit(browser):
    """No page may raise an error, or ask anything of another host."""
    context, faults = browser.new_context(), []

    def open(url):
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("request", lambda asked: asked.url.startswith((url, "blob:", "data:")) or faults.append(asked.url))
        page.goto(url)
        return page

    yield open
    context.close()
    assert faults == []


@pytest.fixture
def asked(monkeypatch):
    seen, order = [], Engine.order
    monkeypatch.setattr(Engine, "order", lambda engine, given, *rest: seen.append(given) or order(engine, given, *rest))
    return seen


def say(page, text, wait=True):
    expect(page.locator("#send")).to_be_enabled()
    page.fill("#prompt", text)
    page.press("#prompt", "Enter")
    if wait:
        expect(page.locator(".figures").last).to_contain_text("first after")
        expect(page.locator("#send")).to_be_visible()


def give(page, event, name, type, data):
    page.evaluate(TRANSFER, [event, name, type, base64.b64encode(data).decode()])


def test_reasoning_folds_away_above_a_markdown_answer(visit, server, script):
    answer = "# T\n**b** `c` [l](https://a.example/)\n\n1. x\n   - y\n2. z\n\n| h |\n|---|\n| d |\n\n```py\n a<b\n```"
    script(server.engine, f"<think>Hm.</think>{answer}<|im_end|>")
    say(page := visit(server.url), "Hi")
    assert page.inner_html(".answer") == (
        '<h1>T</h1><p><strong>b</strong> <code>c</code> <a href="https://a.example/" target="_blank" rel="noreferrer">'
        'l</a></p><ol start="1"><li><p>x</p><ul><li><p>y</p></li></ul></li><li><p>z</p></li></ol>'
        "<table><tr><th>h</th></tr><tr><td>d</td></tr></table><pre> a&lt;b</pre>"
    )
    expect(page.locator(".figures")).to_contain_text("tokens a second")
    expect(page.get_by_text("Hm.")).to_be_hidden()
    page.click("summary")
    expect(page.get_by_text("Hm.")).to_be_visible()


def test_markup_from_either_side_stays_text(visit, server, script):
    text = "<img src=x onerror=alert(1)> <b>x</b> [a](javascript:alert(1))"
    script(server.engine, f"<think>{text}</think>{text} ![p](https://a.example/p.png)<|im_end|>")
    say(page := visit(server.url), text)
    assert page.locator("#log :is(img, b, script, a[href^=java])").count() == 0
    assert page.text_content("#log").count(text) == 3


def test_media_are_dropped_pasted_picked_and_recorded(visit, server, script, asked):
    script(server.engine, "Yes.<|im_end|>")
    page = visit(server.url)
    page.click("#record")
    give(page, "drop", "a.png", "image/png", encoded(picture(64, 64)))
    give(page, "paste", "b.mov", "", video_file([picture(64, 64)] * 4, 2))
    give(page, "drop", "c.pdf", "application/pdf", encoded(picture(20, 20), "PDF"))
    page.set_input_files("#files", {"name": "d.wav", "mimeType": "audio/wav", "buffer": sound_file(tone(0.3))})
    page.wait_for_timeout(500)
    page.get_by_text("Stop recording").click()
    expect(page.locator("#attachments button")).to_have_count(5)
    say(page, "What?")
    assert [media.kind for media in asked[0].media] == ["image", "video", "file", "audio", "audio"]
    expect(page.locator(".answer")).to_have_text("Yes.")


def test_a_refused_message_returns_to_the_composer(visit, server):
    page = visit(server.url)
    expect(page.locator("#attach")).to_be_visible()
    give(page, "drop", "broken.png", "image/png", b"not a picture")
    say(page, "Look", wait=False)
    expect(page.locator("#problem")).to_contain_text("not an image")
    expect(page.locator("#prompt")).to_have_value("Look")
    assert page.locator("article").count() == 0 and page.locator("#attachments button").count() == 1


def test_a_tool_call_is_shown_and_can_be_answered(visit, server, script, asked):
    script(server.engine, '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>')
    page = visit(server.url)
    page.click("#toggle")
    page.fill("#tools", json.dumps(TOOLS))
    say(page, "Add.")
    expect(page.locator(".call")).to_contain_text('Calls add{"a": 1}')
    page.fill(".result input", "2")
    page.get_by_text("Send result").click()
    expect(page.locator(".call")).to_have_count(2)
    _, call, result = asked[1].messages
    assert (result.content, result.tool_call_id) == ("2", call.tool_calls[0].id)


def test_speech_can_be_heard(visit, server, script):
    script(server.engine, "Hello there.<|im_end|>")
    page = visit(server.url)
    page.click("#toggle")
    page.select_option("#voice", "chelsie")
    page.fill("#temperature", "0")  # a sampled talker may stop at any frame
    say(page, "Speak.")
    expect(page.locator("audio")).to_have_js_property("readyState", 4)
    assert page.evaluate("document.querySelector('audio').duration") == pytest.approx(21 * 240 / 24000, abs=0.01)


def test_a_reply_can_be_stopped(visit, server, script):
    script(server.engine, "on and on ")
    say(page := visit(server.url), "Go.", wait=False)
    expect(page.locator(".answer")).to_contain_text("on and")
    page.click("#stop")
    expect(page.locator(".figures")).to_contain_text("stopped")


def test_it_asks_for_the_key_and_offers_only_what_the_model_can_do(visit, smolvlm):
    with serving_here(smolvlm, api_key=["sesame"], language_model_only=True) as server:
        page = visit(server.url)
        for key in "wrong", "sesame":
            page.fill("#key", key)
            page.press("#key", "Enter")
            expect(page.locator("#refused" if key == "wrong" else "#welcome:not(:empty)")).to_be_visible()
        page.click("#toggle")
        for control in "#attach", "#record", "#voice", "#thinking", "#tools":
            expect(page.locator(control)).to_be_hidden()
        give(page, "drop", "a.png", "image/png", b"")
        expect(page.locator("#problem")).to_contain_text("takes only text")
