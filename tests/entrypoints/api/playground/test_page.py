"""The playground in headless Chromium: chatting, files, history and storage."""

import base64
import codecs
import json
import os
import re
import subprocess
import time

import pytest
from playwright.sync_api import expect

from fixtures.playground import (
    PNG,
    TOOLS,
    answered,
    clipboard,
    give,
    press,
    reload,
    saved_chats,
    say,
    send,
    send_and_hold,
    settle,
    texts,
)
from fixtures.samples import encoded, picture, sound_file, tone, video_file
from moonlet.worker.sampler import Sampler

pytestmark = pytest.mark.slow

WATCH_MICROPHONE = """{
    const open = navigator.mediaDevices?.getUserMedia.bind(navigator.mediaDevices);
    window.tracks = [];
    if (open) navigator.mediaDevices.getUserMedia = async (wanted) => {
        const stream = await open(wanted);
        tracks.push(...stream.getTracks());
        return stream;
    };
    window.MediaRecorder = class extends MediaRecorder {
        start() {  // a second recorder tells when there is something to hear
            super.start();
            const witness = new MediaRecorder.plain(this.stream);
            witness.ondataavailable = ({ data }) => {
                if ((this.size = (this.size ?? 0) + data.size) > 2000) document.body.dataset.heard = "yes";
            };
            witness.start(100);
        }
        static plain = MediaRecorder;
    };
}"""


def microphones(page):
    return page.evaluate("tracks.map((track) => track.readyState)")


def unlock(page, key="sesame"):
    page.fill("#key", key)
    page.press("#key", "Enter")


# What is shown.


def test_reasoning_folds_away_above_markdown_code_and_mathematics(page, server, script):
    answer = (
        "# T\n***both*** __bold__ [l](https://a.example/x_(y)) costs $5 and $10\n\n3. x\n   - y\n\n| h |\n|---|\n| d |"
        "\n\n```py\nif a<b: '$x$'\n```\n\\[ x^2 \\] and $a_1+b_1=c$\n$$\n\\frac{1}{2}\n- z\n$$\n\\(\\nonsense\\)"
    )
    script(server.engine, f"<think>Hm.</think>{answer}<|im_end|>")
    say(page, "Hi")
    shown = {"h1": "T", "em > strong": "both", "p > strong": "bold", "ol[start='3'] ul": "y", "td": "d"}
    shown |= {".hljs-keyword": "if", "math msup": "x2", "math mfrac": "12", ".math code": "\\nonsense"}
    for selector, text in shown.items():
        assert page.locator(f".answer {selector}").text_content().strip() == text
    assert page.locator(".answer math msub").all_text_contents() == ["a1", "b1"]
    assert page.get_attribute(".answer a", "href") == "https://a.example/x_(y)"
    assert "costs $5 and $10" in page.text_content(".answer")
    assert clipboard(page, page, "Copy code") == "if a<b: '$x$'"
    assert clipboard(page, page.locator(".assistant"), "Copy") == answer
    expect(page.get_by_text("Hm.")).to_be_hidden()
    page.click("summary")
    expect(page.get_by_text("Hm.")).to_be_visible()


def test_markup_from_either_side_stays_text(page, server, script):
    text = "<img src=x onerror=alert(1)> <b>x</b>"
    links = "[a](javascript:alert(1)) [b](/health) ![p](https://a.example/p.png)"
    script(server.engine, f"<think>{text}</think>{text}\n\n<script>1</script>\n\n{links}<|im_end|>")
    give(page, (text, "application/pdf", encoded(picture(20, 20), "PDF")))
    say(page, text)
    assert page.locator("#log, #list").locator("img, b, script").count() == 0
    assert page.text_content("#log").count(text) == 4
    assert page.locator("#log a").all_text_contents() == ["p"]
    assert server.http.get("/").headers["Content-Security-Policy"].startswith("default-src 'self';")


def test_it_fits_a_phone_and_a_short_reply_has_no_rate(page, server, script):
    page.set_viewport_size({"width": 340, "height": 640})
    say(page, "long" * 40)
    assert re.fullmatch(r"\d tokens · first after [\d.]+ s", page.text_content(".figures"))
    expect(page.locator("#chats")).to_be_hidden()
    assert page.evaluate("[document.documentElement, scroller].every((node) => node.scrollWidth <= 340)")


def test_settings_are_checked_in_their_own_words(page, asked):
    page.click("#toggle")
    for field, value, words in [
        ("#temperature", "5", "Temperature must be a number from 0 to 2."),
        ("#length", "0", "Most tokens must be a whole number from 1 to"),
        ("#tools", "[", "The tools are not valid JSON"),
    ]:
        page.fill(field, value)
        send(page, "Hi")
        expect(page.locator("#problem")).to_contain_text(words)
        expect(page.locator(field)).to_be_focused()
        page.fill(field, "")
    assert page.input_value("#prompt") == "Hi" and not asked


# Files.


def test_media_are_dropped_pasted_picked_and_recorded(context, visit, server, script, asked):
    script(server.engine, "Yes.<|im_end|>")
    context.add_init_script(WATCH_MICROPHONE)
    page = visit(server.url)
    page.dblclick("#record")
    give(page, ("b.mov", "", video_file([picture(64, 64)] * 4, 2)), event="paste")
    give(page, ("c.pdf", "application/pdf", encoded(picture(20, 20), "PDF")))
    page.set_input_files("#files", {"name": "d.wav", "mimeType": "audio/wav", "buffer": sound_file(tone(0.3))})
    give(page, ("e.txt", "text/plain", b"e"), ("photo", "", encoded(picture(64, 64), "JPEG")), ("f", "", b"f"))
    expect(page.locator("#problem")).to_contain_text("e.txt and f were left out")
    expect(page.locator("body")).to_have_attribute("data-heard", "yes")
    press(page, "Stop recording")
    expect(page.locator("#attachments button")).to_have_count(5)
    assert microphones(page) == ["ended"]
    say(page, "What?")
    assert [media.kind for media in asked[0].media] == ["video", "file", "audio", "image", "audio"]


def test_a_broken_file_is_marked_and_can_be_removed(page, asked):
    page.click("#toggle")
    page.fill("#system", "Be brief.")
    give(page, ("a.png", "image/png", PNG), ("cut.png", "image/png", PNG[:200]), ("c.png", "image/png", PNG))
    send(page, "Look")
    expect(page.locator(".failure")).to_contain_text("cut.png: ")
    expect(page.locator(".marked")).to_contain_text("cut.png")
    assert "messages[" not in page.text_content("#log")
    press(page, "Remove cut.png")
    press(page, "Retry")
    answered(page)
    assert len([*asked[-1].media]) == 2 and page.locator("article").count() == 2


# Mishaps.


def test_a_message_stopped_before_its_first_token_is_left_out_later(page, asked):
    give(page, ("bad.pdf", "application/pdf", b"%PDF-"))
    send_and_hold(page, "Read")
    page.click("#stop")
    expect(page.locator(".user .figures")).to_contain_text("Not sent")
    say(page, "hello")
    assert texts(asked[-1]) == ["hello"]


def test_what_is_typed_during_a_refusal_is_kept_with_what_was_refused(page):
    give(page, ("broken.png", "image/png", b"not a picture"))
    held = send_and_hold(page, "First")
    page.fill("#prompt", "Second")
    held.continue_()
    expect(page.locator(".failure")).to_contain_text("not an image")
    assert (page.text_content(".text"), page.input_value("#prompt")) == ("First", "Second")


def test_a_server_that_is_down_or_dies_can_be_tried_again(context, visit, server, relay, script, monkeypatch):
    script(server.engine, "on and on ")
    accept = Sampler.accept  # slowed, so that the reply cannot reach the context's end
    monkeypatch.setattr(Sampler, "accept", lambda *given: time.sleep(0.1) or accept(*given))
    context.route("**/v1/models", lambda route: route.abort(), times=1)
    page = visit(relay.url)
    relay.switch(None)
    send(page, "Go.")
    expect(page.locator(".failure")).to_have_text("The server cannot be reached.")
    relay.switch(server)
    press(page, "Retry")
    expect(page.locator(".figures").last).to_contain_text("tokens a second")
    relay.switch(None)
    expect(page.locator(".failure")).to_contain_text("broke before the reply was complete")
    expect(page.locator(".answer")).to_contain_text("on and")
    relay.switch(server)
    send(page, "Again.")
    expect(page.locator(".answer").nth(1)).to_contain_text("on and")
    page.keyboard.press("Escape")
    expect(page.locator(".figures").last).to_contain_text("stopped")


def test_a_tools_result_can_be_sent_again(visit, server, relay, script, asked):
    script(server.engine, '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>')
    page = visit(relay.url)
    page.click("#toggle")
    page.fill("#tools", json.dumps(TOOLS))
    say(page, "Add.")
    expect(page.locator(".call")).to_contain_text('Calls add{"a": 1}')
    relay.switch(None)
    page.fill(".result textarea", "2")
    press(page, "Send result")
    expect(page.locator(".failure")).to_be_visible()
    relay.switch(server)
    press(page, "Send result")
    expect(page.locator(".call")).to_have_count(2)
    _, call, result = asked[1].messages
    assert (result.content, result.tool_call_id) == ("2", call.tool_calls[0].id)


def test_a_restart_with_another_model_and_a_key(visit, server, other, relay, script, asked):
    script(server.engine, "Yes.<|im_end|>")
    page = visit(relay.url)
    page.click("#toggle")
    page.fill("#length", "8")
    page.select_option("#thinking", "off")
    give(page, ("a.png", "image/png", PNG))
    say(page, "One")
    page.select_option("#voice", "chelsie")
    script(other.engine, "No")
    relay.switch(other)
    send(page, "Two")
    unlock(page, "wrong")
    expect(page.locator("#refused")).to_be_visible()
    unlock(page)
    answered(page)
    assert texts(asked[-1]) == ["One", "Yes.", "Two"]
    assert (page.text_content("#model"), page.text_content("#note")) == ("other", "The server now runs other.")
    expect(page.locator(".marked")).to_contain_text("a.png: left out")
    for control in "#attach", "#record", "#talk", "#voice", "#thinking", "#tools":
        expect(page.locator(control)).to_be_hidden()
    give(page, ("a.png", "image/png", PNG))
    expect(page.locator("#problem")).to_contain_text("takes only text")


# Changing the history.


def test_messages_are_edited_retried_and_removed(page, asked):
    say(page, "One")
    say(page, "Two")
    press(page.locator(".assistant").first, "Edit")
    page.keyboard.press("Control+a")
    page.keyboard.type("No.")
    press(page, "Save")
    press(page.locator(".user").last, "Edit")
    page.keyboard.press("Control+a")
    page.keyboard.type("2\n")
    answered(page)
    assert texts(asked[-1]) == ["One", "No.", "2"]
    expect(page.locator("#prompt")).to_be_focused()

    press(page.locator(".assistant").first, "Retry")  # what came after it stays in the list
    answered(page)
    assert texts(asked[-1]) == ["One"]
    expect(page.locator("#list .title")).to_have_text(["One (branch)", "One"])
    press(page, "One")
    expect(page.locator("article")).to_have_count(4)
    for _ in range(2):
        press(page.locator("article").first, "Remove")
    say(page, "Three")
    assert texts(asked[-1]) == ["2", "Yes.", "Three"]


# It stands in for the server's replies: the test says what each does after its first words.
FAILING_STREAM = """(ending) => {
    const plain = window.plainFetch ??= fetch;
    window.fetch = async (url, options) => {
        if (!url.endsWith("/chat/completions")) return plain(url, options);
        if (ending === "status") return new Response('{"error": {"message": "Too busy."}}', { status: 503 });
        return new Response(new ReadableStream({ start(stream) {
            const send = (data) => stream.enqueue(new TextEncoder().encode(`data: ${data}\\n\\n`));
            options.signal.onabort = () => stream.error(options.signal.reason);
            if (ending === "empty") return send("[DONE]");
            send('{"choices": [{"delta": {"content": "Half"}}]}');
            if (ending === "error") send('{"error": {"message": "The engine failed."}}');
            if (ending === "break") stream.close();
        } }));
    };
}"""


@pytest.mark.parametrize("action", ["Retry", "Edit"])
def test_nothing_is_replaced_until_the_new_reply_is_whole(visit, server, relay, script, action):
    def ask_again(turn):
        if action == "Retry":
            press(page.locator(".assistant").nth(turn), "Retry")
        else:
            press(page.locator(".user").nth(turn), "Edit")
            page.fill(".editor textarea", "Edited")
            press(page, "Send again")

    def expect_no_change():
        expect(page.locator(".text")).to_have_text(["One", "Two"])
        expect(page.locator(".answer")).to_have_text(["Yes.", "Yes."])
        [saved] = saved_chats(page)
        assert [message["text"] for message in saved["messages"]] == ["One", "Yes.", "Two", "Yes."]

    def expect_failure(problem):
        expect(page.locator("#note")).to_contain_text("nothing was replaced")
        expect(page.locator("#problem")).to_contain_text(problem)
        expect_no_change()
        if action == "Edit":
            expect(page.locator(".editor textarea")).to_have_value("Edited")
            press(page, "Cancel")

    script(server.engine, "Yes.<|im_end|>")
    page = visit(relay.url)
    say(page, "One")
    say(page, "Two")
    relay.switch(None)
    for turn in 0, 1:
        ask_again(turn)
        expect_failure("cannot be reached")
    relay.switch(server)
    for ending, problem in {"status": "Too busy.", "error": "engine failed", "break": "broke", "empty": ""}.items():
        page.evaluate(FAILING_STREAM, ending)
        ask_again(1)
        expect_failure(problem)

    page.evaluate(FAILING_STREAM, "never")
    ask_again(1)
    expect(page.locator(".answer")).to_have_text(["Yes.", "Half"])
    page.keyboard.press("Escape")
    expect_failure("")
    ask_again(1)
    expect(page.locator(".answer")).to_have_text(["Yes.", "Half"])
    page.fill("#prompt", "This makes the page save.")
    reload(page)
    expect_no_change()

    script(server.engine, "No.<|im_end|>")
    ask_again(1)
    expect(page.locator(".answer")).to_have_text(["Yes.", "No."])
    answered(page)
    [saved] = saved_chats(page)
    assert [message["text"] for message in saved["messages"][2:]] == ["Two" if action == "Retry" else "Edited", "No."]


def test_a_copied_request_runs_and_holds_no_key(visit, other, script, asked, monkeypatch):
    script(other.engine, "No")
    unlock(page := visit(other.url, ready=False))
    page.click("#toggle")
    page.fill("#length", "2")
    say(page, text := 'It\'s "$HOME" `x` \\ é\nJSON\n true,\n')
    curl, python = clipboard(page, page, "curl"), clipboard(page, page, "Python")
    with page.expect_download() as download:
        page.click("#export")
    assert "sesame" not in curl + python + download.value.path().read_text()
    monkeypatch.setenv("API_KEY", "sesame")
    subprocess.run(["sh", "-c", curl], check=True, capture_output=True)
    exec(python, {})
    assert [texts(request) for request in asked] == [[text]] * 3


# Keeping.


def test_conversations_are_kept_renamed_and_deleted(page, asked):
    page.click("#toggle")
    page.fill("#system", "Be brief.")
    give(page, ("a.png", "image/png", PNG))
    say(page, "One")
    give(page, ("b.png", "image/png", PNG))
    expect(page.locator("#attachments")).to_contain_text("b.png")
    page.fill("#prompt", "Two")
    reload(page)
    expect(page.locator("#log img")).to_have_js_property("naturalWidth", 64)
    page.press("#prompt", "Enter")
    expect(page.locator("article")).to_have_count(4)
    answered(page)
    assert texts(asked[1])[::2] == ["Be brief.", "Yes."] and texts(asked[1])[3][1] == "Two"
    assert len([*asked[1].media]) == 2

    page.click("#clear")
    press(page, "Rename One")
    page.keyboard.type("Mine\n")
    expect(page.locator("#list .title")).to_have_text(["Mine"])
    reload(page)
    assert page.input_value("#system") == "Be brief." and page.locator("article").count() == 0
    press(page, "Mine")
    expect(page.locator("article")).to_have_count(4)
    press(page, "Delete Mine")
    expect(page.locator("#list li, article")).to_have_count(0)


def test_an_export_is_imported_however_it_was_saved_and_junk_is_not(page):
    def bring(data):
        page.set_input_files("#archive", {"name": "x.json", "mimeType": "application/json", "buffer": data})

    give(page, ("a.png", "image/png", PNG))
    say(page, "Café")
    with page.expect_download() as download:
        page.click("#export")
    text = download.value.path().read_text("utf-8")
    for data, words in [
        (text[:-9], "not valid JSON"),
        ("null", "not an export of this page"),
        (text.replace('"version": 1', '"version": 2'), "needs a newer moonlet"),
        (text.replace('"Café"', "7"), "conversations[0].messages[0].text must be text"),
        (text.replace("data:", "https://a.example/"), "files[0].blob must be a data URL"),
    ]:
        bring(data.encode())
        expect(page.locator("#problem")).to_contain_text(words)
    saved = codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(), text.encode("utf-16")
    for count, data in enumerate(saved, 2):
        bring(data)
        expect(page.locator("#list .title")).to_have_text(["Café"] * count)
    page.locator("#list .title").first.click()
    expect(page.locator("#list .title").first).to_have_attribute("aria-current", "true")
    expect(page.locator("#log img")).to_have_js_property("naturalWidth", 64)
    expect(page.locator(".answer")).to_have_text("Yes.")


def test_two_tabs_follow_each_other_and_lose_nothing(page, visit):
    say(page, "One")
    settle(page)
    second = visit(page.url)
    say(second, "Two")
    expect(page.locator(".text")).to_have_text(["One", "Two"])
    for tab, draft in (page, "left"), (second, "right"):
        tab.fill("#prompt", draft)
        settle(tab)
    expect(second.locator("#list .title")).to_contain_text(["One (copy)"])
    for tab, draft in (page, "left"), (second, "right"):
        reload(tab)
        assert tab.input_value("#prompt") == draft and tab.locator("article").count() == 4


def test_full_storage_is_told_and_loses_nothing_that_was_kept(context, visit, server, script):
    script(server.engine, "Yes.<|im_end|>")
    tools = context.new_cdp_session(blank := context.new_page())
    blank.goto(f"{server.url}/version")
    tools.send("Storage.overrideQuotaForOrigin", {"origin": server.url, "quotaSize": 300_000})
    say(page := visit(server.url), "One")
    settle(page)
    give(page, ("large.png", "image/png", os.urandom(600_000)))
    expect(page.locator("#problem")).to_contain_text("storage is full")
    page.evaluate("() => { window.confirm = (question) => { document.title = question; return false; }; }")
    page.click("#clear")
    expect(page).to_have_title(re.compile("could not be saved"))
    expect(page.locator("#attachments")).to_contain_text("large.png")
    reload(page)
    expect(page.locator(".answer")).to_have_text("Yes.")
    expect(page.locator("#attachments")).to_be_empty()


# Sound.


def test_speech_can_be_heard(page, server, script):
    script(server.engine, "Hello there.<|im_end|>")
    page.click("#toggle")
    page.select_option("#voice", "chelsie")
    page.fill("#temperature", "0")  # a sampled talker may stop at any frame
    say(page, "Speak.")
    expect(page.locator("audio")).to_have_js_property("readyState", 4)
    assert page.evaluate("document.querySelector('audio').duration") == pytest.approx(21 * 240 / 24000, abs=0.01)


def test_a_spoken_turn_joins_the_conversation(context, visit, server, script, asked):
    script(server.engine, "Hello there.<|im_end|>")
    context.add_init_script(WATCH_MICROPHONE)
    page = visit(server.url)
    page.click("#toggle")
    page.fill("#temperature", "0")
    say(page, "Typed")
    page.click("#talk")
    expect(page.locator(".transcript").first).to_have_text("Hello there.")  # the scripted model's
    expect(page.locator(".assistant audio").first).to_have_js_property("readyState", 4)
    assert any(request.voice and texts(request)[:2] == ["Typed", "Hello there."] for request in asked)
    press(page, "Hang up")
    expect(page.locator("#send")).to_be_visible()
    assert microphones(page) == ["ended"]
    reload(page)
    say(page, "And?")
    [request] = [request for request in asked if texts(request)[-1] == "And?"]
    assert next(request.media).kind == "audio"


def test_speaking_over_a_reply_cuts_it_to_what_was_heard(context, visit, server):
    """The test plays the server, since a miniature's reply is over too soon to be interrupted."""
    cuts = []

    def serve(line):
        def tell(type, **fields):
            line.send(json.dumps({"type": type, **fields}))

        def obey(frame):
            match json.loads(frame):
                case {"type": "session.update"}:
                    tell("response.created")
                    tell("response.output_audio_transcript.delta", item_id="a", delta="One two three")
                    tell("response.output_audio.delta", item_id="a", delta=base64.b64encode(bytes(960_000)).decode())
                    tell("input_audio_buffer.speech_started")
                    tell("response.done", response={"status": "cancelled"})
                case {"type": "conversation.item.truncate", "item_id": "a", "audio_end_ms": end}:
                    cuts.append(end)
                case {"type": "conversation.item.retrieve"}:
                    tell("conversation.item.retrieved", item={"id": "a", "content": [{"transcript": "One"}]})

        line.on_message(obey)

    context.route_web_socket("**/v1/realtime?*", serve)
    (page := visit(server.url)).click("#talk")
    expect(page.locator(".answer")).to_have_text("One")
    expect(page.locator(".figures")).to_have_text("interrupted")
    assert len(cuts) == 1 and 0 <= cuts[0] < 20_000
