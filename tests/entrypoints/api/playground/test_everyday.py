"""What happens when a user does two things at once, or has a small screen, or comes back with old conversations."""

import base64
import json
import shutil
import wave
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from playwright.sync_api import expect

from fixtures.firefox import ENTER, firefox
from fixtures.playground import (
    PNG,
    TOOLS,
    answered,
    clipboard,
    give,
    press,
    saved_chats,
    say,
    send,
    send_and_hold,
    settle,
    texts,
)
from fixtures.samples import sound_file, tone
from fixtures.servers import serving_several_here

pytestmark = pytest.mark.slow

RELEASE = Path(__file__).with_name("release")  # What the page of commit 4afc466 stored and exported.
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>'
MINUTE_OF_SILENCE = base64.b64encode(bytes(60 * 48_000)).decode()


def bring(page, archive):
    data = json.dumps({"format": "moonlet-conversations", "version": 1} | archive).encode()
    page.set_input_files("#archive", {"name": "x.json", "mimeType": "application/json", "buffer": data})


def assert_can_be_seen(page, selector):
    """Its middle is on the screen, and nothing covers it."""
    expect(page.locator(selector)).to_be_in_viewport(ratio=0.99)
    assert page.locator(selector).evaluate("""(node) => {
        const { x, y, width, height } = node.getBoundingClientRect();
        return node.contains(document.elementFromPoint(x + width / 2, y + height / 2));
    }""")


# Typing.


def test_a_tools_result_keeps_its_lines_and_python_shows_the_call(page, server, script, asked, capsys):
    script(server.engine, CALL)
    page.click("#toggle")
    page.fill("#tools", json.dumps(TOOLS))
    say(page, "Add.")
    exec(clipboard(page, page, "Python"), {})
    assert capsys.readouterr().out == 'add {"a": 1}\n'

    page.focus(".result textarea")
    page.keyboard.insert_text("one\ntwo")
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("three\n")
    expect(page.locator(".call")).to_have_count(2)
    assert texts(asked[-1])[-1] == "one\ntwo\nthree"


def test_an_edit_outlives_whatever_else_is_done(page):
    say(page, "One")
    press(page.locator(".user"), "Edit")
    page.fill(".editor textarea", "Half a thought")
    press(page, "Rename One")
    page.keyboard.type("Mine\n")
    press(page.locator(".assistant"), "Edit")
    say(page, "Two")
    page.click("#clear")
    press(page, "Mine")
    expect(page.locator(".user .editor textarea")).to_have_value("Half a thought")


def test_a_reply_goes_on_past_a_cancelled_rename_and_in_a_conversation_that_is_left(page):
    held = send_and_hold(page, "One")
    press(page, "Rename One")
    page.keyboard.press("Escape")
    expect(page.locator("#list input")).to_have_count(0)
    page.click("#clear")
    say(page, "Two")
    press(page, "One")
    expect(page.locator("#stop")).to_be_visible()

    press(page, "Two")
    expect(page.locator(".text")).to_have_text("Two")
    held.continue_()
    expect(page.locator("#list .title")).to_have_text(["One", "Two"])
    press(page, "One")
    answered(page)
    expect(page.locator(".answer")).to_have_text("Yes.")


@pytest.mark.parametrize("is_told", [True, False], ids=["awake", "frozen"])
def test_a_conversation_that_another_tab_has_deleted_stays_deleted(page, visit, is_told):
    say(page, "One")
    settle(page)
    second = visit(page.url)
    if not is_told:
        second.evaluate("import('/playground/store.js').then(({ otherTabs }) => { otherTabs.onmessage = null; })")
    press(page, "Delete One")
    expect(page.locator("#list li")).to_have_count(0)
    second.fill("#prompt", "Still here?")
    expect(second.locator("#note")).to_have_text("“One” was deleted in another tab.")
    assert [(chat["messages"], chat["draft"]["text"]) for chat in saved_chats(second)] == [([], "Still here?")]


def test_a_reply_that_full_storage_refused_out_of_sight_is_saved_once_there_is_room(page):
    say(page, "Old")
    press(page.locator(".user"), "Edit")
    page.click("#clear")
    held = send_and_hold(page, "One")
    page.click("#clear")
    expect(page.locator("article")).to_have_count(0)
    page.evaluate("""() => {
        window.put = IDBObjectStore.prototype.put;
        IDBObjectStore.prototype.put = () => { throw new DOMException("", "QuotaExceededError"); };
    }""")
    held.continue_()
    expect(page.locator("#problem")).to_contain_text("storage is full")
    while page.evaluate("import('/playground/state.js').then(({ state }) => state.works.size)"):
        settle(page)
    settle(page)

    page.evaluate("() => { IDBObjectStore.prototype.put = window.put; }")
    press(page, "Delete Old")
    expect(page.locator("#list .title")).to_have_text(["One"])
    assert [[message["text"] for message in chat["messages"]] for chat in saved_chats(page)] == [["One", "Yes."]]
    assert not page.evaluate("import('/playground/state.js').then(({ wouldLoseWork }) => wouldLoseWork())")


# Notices.


def test_a_notice_goes_when_it_no_longer_holds(page):
    page.click("#toggle")
    page.fill("#temperature", "5")
    send(page, "Hi")
    expect(page.locator("#problem")).to_contain_text("Temperature")
    page.fill("#temperature", "1")
    expect(page.locator("#problem")).to_be_empty()

    bring(page, {"conversations": [{"messages": [{"role": "user", "text": "Hi"}]}]})
    expect(page.locator("#note")).to_contain_text("Imported 1 of 1")
    bring(page, {"conversations": [{"messages": [{"role": "user", "content": "Hi"}]}]})
    expect(page.locator("#problem")).to_contain_text("conversations[0].messages[0].content is not one of the fields")
    expect(page.locator("#note")).to_be_empty()


def test_a_proxys_error_page_is_told_in_a_line_and_the_message_can_be_sent_again(page):
    page.route("**/chat/completions", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"), times=1)
    send(page, "Hi")
    expect(page.locator(".failure")).to_have_text("The server answered 502.")
    press(page, "Retry")
    expect(page.locator(".answer")).to_have_text("Yes.")


# Small screens.


def test_everything_fits_a_phone(page, server, script):
    page.set_viewport_size({"width": 390, "height": 660})
    script(server.engine, "So $\\frac{" + "a+" * 40 + "a}{2}$ it is.<|im_end|>")
    say(page, "Hi")
    expect(page.locator(".answer math")).to_be_attached()
    assert page.evaluate("[document.documentElement, scroller].every((node) => node.scrollWidth <= 390)")

    page.click("#menu")
    bring(page, {"version": 2})
    expect(page.locator("#problem")).to_contain_text("newer moonlet")
    assert_can_be_seen(page, "#problem")
    page.click("#toggle")
    assert_can_be_seen(page, "#system")

    page.set_viewport_size({"width": 320, "height": 568})
    give(page, *((f"a picture with a long name, number {number}.png", "image/png", PNG) for number in range(12)))
    expect(page.locator("#attachments button")).to_have_count(12)
    page.fill("#prompt", "A line.\n" * 30)
    assert_can_be_seen(page, "#send")


# Sound.


def speak_for_a_minute(page):
    """The whole reply arrives at once."""
    chunk = {"choices": [{"delta": {"content": "Long.", "audio": {"data": MINUTE_OF_SILENCE}}}]}
    body = f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"
    page.route("**/chat/completions", lambda route: route.fulfill(body=body), times=1)
    count = page.locator("audio").count()
    send(page, "Speak.")
    expect(page.locator("audio")).to_have_count(count + 1)
    expect(page.locator("#send")).to_be_visible()
    expect(page.locator("#stop")).to_be_visible()


def test_one_sound_plays_at_a_time_and_can_be_stopped(page):
    def is_speaking():
        return page.evaluate("import('/playground/speaker.js').then(({ speaker }) => speaker.playing)")

    speak_for_a_minute(page)
    page.click("#stop")
    assert not is_speaking()
    first = page.locator("audio").first
    first.evaluate("(player) => player.play()")
    speak_for_a_minute(page)
    expect(first).to_have_js_property("paused", True)

    first.evaluate("(player) => player.play()")
    expect(page.locator("#stop")).to_be_hidden()
    page.locator("audio").last.evaluate("(player) => player.play()")
    expect(first).to_have_js_property("paused", True)

    for removal in "Remove", "Remove Speech":
        speak_for_a_minute(page)
        press(page, removal)
        assert not is_speaking()


def test_python_saves_the_sound_of_a_spoken_reply(page, server, script, tmp_path, monkeypatch, capsys):
    script(server.engine, "Hello there.<|im_end|>")
    page.click("#toggle")
    page.select_option("#voice", "chelsie")
    page.fill("#temperature", "0")
    say(page, "Speak.")
    monkeypatch.chdir(tmp_path)
    exec(clipboard(page, page, "Python"), {})
    assert capsys.readouterr().out == "Hello there.\n"
    with wave.open("reply.wav") as file:
        assert file.getnframes() > 0


def test_a_call_hears_earlier_sounds_and_follows_the_settings(page):
    """The real server answers, so it also shows that each event is one that it accepts."""
    events = []

    def watch(socket):
        socket.on("framereceived", lambda frame: events.append(json.loads(frame)))

    def wait_for_session(is_wanted):
        while not (sessions := [each["session"] for each in events if "session" in each]) or not is_wanted(
            sessions[-1]
        ):
            assert page.text_content("#problem") == ""

    page.on("websocket", watch)
    give(page, ("question.wav", "audio/wav", sound_file(tone(0.3))))
    say(page, "")
    page.click("#toggle")
    page.fill("#temperature", "0")
    page.click("#talk")
    wait_for_session(lambda session: session.get("temperature") == 0 and session["output_modalities"] == ["audio"])

    page.fill("#system", "Be brief.")
    page.fill("#length", "7")
    page.fill("#temperature", "")
    page.select_option("#voice", label="Silent")
    wait_for_session(lambda session: session["output_modalities"] == ["text"])
    session = [each["session"] for each in events if "session" in each][-1]
    assert (session["instructions"], session["max_output_tokens"], session.get("temperature")) == ("Be brief.", 7, None)
    items = [each["item"] for each in events if each["type"] == "conversation.item.added"]
    assert [item["content"][0]["type"] for item in items[:2]] == ["input_audio", "output_text"]


def test_a_call_leaves_out_the_pictures_that_would_not_fit_in_an_event(page):
    left_out, types = page.evaluate("""async () => {
        const { historyOf } = await import("/playground/call-history.js");
        const files = ["a", "b"].map((name) => ({ name, kind: "image", blob: new Blob([new Uint8Array(7e6)]) }));
        const { items, leftOut } = await historyOf([{ role: "user", files }]);
        return [leftOut, items[0].content.map(({ type }) => type)];
    }""")
    assert (left_out, types) == (["b"], ["input_image", "input_text"])


# What the release stored.


def assert_is_the_releases_conversation(page, asked):
    expect(page.locator("#log img")).to_have_js_property("naturalWidth", 8)
    expect(page.locator("#log audio")).to_have_js_property("readyState", 4)
    expect(page.locator(".reasoning")).to_contain_text("A sum.")
    expect(page.locator("#attachments")).to_contain_text("next.png")
    page.press("#prompt", "Enter")
    expect(page.locator("article")).to_have_count(5)
    answered(page)
    system, question, call, result, answer, draft = asked[-1].messages
    assert [system.content, question.content[2], result.content] == ["Be brief.", "Café?", "2"]
    assert [call.tool_calls[0].name, answer.content, draft.content[1]] == ["add", "Two.", "And this?"]
    assert [media.kind for media in asked[-1].media] == ["image", "audio", "image"]


def test_the_releases_database_opens_whole(context, visit, server, script, asked):
    stores = json.loads((RELEASE / "database.json").read_text("utf-8"))
    blank = context.new_page()
    blank.goto(f"{server.url}/version")
    blank.evaluate(
        """async (stores) => {
            for (const entry of stores.files) entry[1] = await (await fetch(entry[1])).blob();
            const opening = indexedDB.open("moonlet", 1);
            opening.onupgradeneeded = () => Object.entries(stores).forEach(([name, entries]) => {
                const store = opening.result.createObjectStore(name);
                entries.forEach(([key, value]) => store.put(value, key));
            });
            await new Promise((resolve) => (opening.onsuccess = resolve));
            opening.result.close();
        }""",
        stores,
    )
    script(server.engine, "Yes.<|im_end|>")
    assert_is_the_releases_conversation(visit(f"{server.url}/#{stores['chats'][0][0]}"), asked)


def test_the_releases_export_opens_whole(page, asked):
    page.set_input_files("#archive", RELEASE / "export.json")
    press(page, "Café?")
    assert_is_the_releases_conversation(page, asked)


# Several models, and another browser.


def test_each_conversation_picks_its_model(visit, llama, smolvlm):
    # Playwright keeps an event loop running in this thread, and the start needs one of its own.
    with ThreadPoolExecutor(1) as thread, ExitStack() as stack:
        server = thread.submit(stack.enter_context, serving_several_here(llama, smolvlm)).result()
        page = visit(server.url)
        page.click("#toggle")
        page.fill("#length", "2")
        say(page, "One")
        expect(page.locator("#attach")).to_be_hidden()
        page.click("#clear")
        page.select_option("#picker", index=1)
        expect(page.locator("#attach")).to_be_visible()
        with page.expect_request("**/chat/completions") as request:
            say(page, "Two")
        assert request.value.post_data_json["model"] == str(smolvlm)
        press(page, "One")
        expect(page.locator("#picker")).to_have_value(str(llama))
        expect(page.locator("#attach")).to_be_hidden()


def test_firefox_chats_speaks_keeps_and_imports(server, script, asked, tmp_path):
    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("needs Firefox")
    (tmp_path / "a.png").write_bytes(PNG)
    (tmp_path / "profile").mkdir()
    script(server.engine, "**Yes**, $x^2$.<|im_end|>")
    with firefox(program, tmp_path / "profile") as tab:
        tab.goto(server.url)
        tab.click("#toggle")
        tab.wait_for("voice.options.length > 2")
        tab.click("#temperature")
        tab.type("0")
        tab.evaluate("voice.value = 'chelsie'; voice.dispatchEvent(new Event('input', { bubbles: true }))")
        tab.pick("#files", tmp_path / "a.png")
        tab.click("#prompt")
        tab.type(f"Look{ENTER}")
        tab.find(".assistant .actions")
        assert [media.kind for media in asked[0].media] == ["image"] and asked[0].voice

        tab.evaluate("import('/playground/store.js').then((store) => store.list())")
        tab.reload()
        tab.find(".answer strong + .math msup")
        tab.wait_for("log.querySelector('img').naturalWidth === 64 && log.querySelector('audio').duration > 0")

        tab.pick("#archive", RELEASE / "export.json")
        tab.click("#list .title[title='Café?']")
        tab.wait_for("log.querySelector('img')?.naturalWidth === 8")
        assert tab.evaluate("problem.textContent")["value"] == "" and tab.errors == []
