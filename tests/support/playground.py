"""What a user does on the playground's page, and a relay behind which servers come and go."""

import base64
import contextlib
import select
import socket
import socketserver
import threading

from playwright.sync_api import expect

expect.set_options(timeout=120_000)

_TRANSFER = """([kind, given]) => {
    const files = new DataTransfer();
    for (const [name, type, data] of given)
        files.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], name, {type}));
    document.dispatchEvent(
        kind === "drop" ? new DragEvent(kind, {dataTransfer: files}) : new ClipboardEvent(kind, {clipboardData: files})
    );
}"""


def give(page, *files, event="drop"):
    """Each file is (name, type, bytes)."""
    page.evaluate(_TRANSFER, [event, [[name, type, base64.b64encode(data).decode()] for name, type, data in files]])


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).last.click()


def send(page, text):
    page.fill("#prompt", text)
    page.press("#prompt", "Enter")


def say(page, text):
    count = page.locator("article").count()
    send(page, text)
    expect(page.locator("article")).to_have_count(count + 2)
    answered(page)


def answered(page):
    expect(page.locator("article").last.locator(".figures")).to_contain_text("first after")
    expect(page.locator("#send")).to_be_visible()


def settle(page):
    """A read of the store ends after every save that was asked for before it."""
    page.evaluate("import('/playground/store.js').then((store) => store.list())")


def reload(page):
    settle(page)
    page.reload()
    expect(page.locator("#model")).not_to_be_empty()


def clipboard(page, scope, name):
    page.evaluate("navigator.clipboard.writeText('')")
    press(scope, name)
    while not (text := page.evaluate("navigator.clipboard.readText()")):
        assert "Not copied" not in page.text_content("#log")
    return text


def texts(request):
    return [message.content for message in request.messages]


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), None)
        self.url, self._clients = f"http://127.0.0.1:{self.server_address[1]}", []
        self.switch(server)
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def switch(self, server):
        """Breaks every connection, as a server's death does. With None, no server takes its place."""
        self._port = server and int(server.url.rpartition(":")[2])
        while self._clients:
            with contextlib.suppress(OSError):
                self._clients.pop().shutdown(socket.SHUT_RDWR)

    def finish_request(self, client, address):
        self._clients.append(client)
        if port := self._port:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as server:
                other = {client: server, server: client}
                while data := (source := select.select(other, [], [])[0][0]).recv(2**16):
                    other[source].sendall(data)
