"""Gets the bytes that a media URL names, without letting a client reach what the operator has not opened."""

import binascii
import io
import ipaddress
import socket
import ssl
import threading
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import url2pathname

from moonlet.common.errors import RequestError
from moonlet.inputs.budget import stop_if_abandoned, take

if TYPE_CHECKING:
    import httpx

_MAX_REDIRECTS = 5
_PIECE = 2**20
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


@dataclass(frozen=True)
class Fetcher:
    allowed_domains: Collection[str] = ()  # if given, the only hosts; these may be private
    allowed_folder: str | None = None
    trusted: bool = False  # the caller is the operator: any path and any address
    max_bytes: int = 256 * 2**20
    seconds: float = 30.0

    def __call__(self, source: object) -> bytes:
        if isinstance(source, bytes):
            return source
        if not isinstance(source, str | Path):
            raise RequestError("the url must be a string")
        url = str(source).strip()
        scheme = url[:6].partition(":")[0].lower() if ":" in url[:6] else ""
        if scheme == "data":
            return _decode_data(url)
        if scheme in ("http", "https"):
            return self._download(url)
        if scheme == "file" or self.trusted:
            return self._read(url, scheme)
        raise RequestError("the url must start with data:, http:, https: or file:")

    def _read(self, url: str, scheme: str) -> bytes:
        if not self.trusted and self.allowed_folder is None:
            raise RequestError("file: URLs need the server to be started with --allowed-local-media-path")
        try:
            path = Path(url2pathname(urlsplit(url).path) if scheme == "file" else url).expanduser().resolve()
            if self.allowed_folder is not None and not path.is_relative_to(Path(self.allowed_folder).resolve()):
                raise RequestError("the file is outside --allowed-local-media-path")
            if not path.is_file():
                raise RequestError("there is no such file")
            self._check_size(size := path.stat().st_size)
            take(size)
            return path.read_bytes()
        except RequestError:
            raise
        except (OSError, ValueError, RuntimeError) as error:
            raise RequestError(f"the file cannot be read: {error}") from None

    def _download(self, url: str) -> bytes:
        import httpx

        deadline = time.monotonic() + self.seconds
        # No proxy from the environment: it would resolve the name again, out of our sight.
        client = httpx.Client(trust_env=False, verify=_tls())
        # The library's timeout starts anew with every byte, so a host could drip them for ever.
        watchdog = threading.Timer(self.seconds, client.close)
        watchdog.start()
        try:
            target = httpx.URL(url)
            for _ in range(_MAX_REDIRECTS + 1):
                if isinstance(found := self._get(client, target, deadline - time.monotonic()), bytes):
                    return found
                target = found
        except RequestError:
            raise
        except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, RuntimeError) as error:
            if time.monotonic() >= deadline or isinstance(error, httpx.TimeoutException):
                raise RequestError(f"the url took more than {self.seconds:g} seconds (--media-fetch-timeout)") from None
            raise RequestError(f"the url cannot be fetched: {error}") from None
        finally:
            watchdog.cancel()
            client.close()
        raise RequestError(f"the url redirects more than {_MAX_REDIRECTS} times")

    def _get(self, client: "httpx.Client", url: "httpx.URL", seconds: float) -> "bytes | httpx.URL":
        """The body, or where a redirect leads. Connecting to the checked address leaves a name no time to change."""
        if url.scheme not in ("http", "https"):
            raise RequestError("the url redirects to something other than http or https")
        host = url.raw_host.decode()
        headers = {"Host": url.netloc.decode(), "User-Agent": "moonlet", "Accept-Encoding": "identity"}
        pinned, tls = url.copy_with(host=self._address_of(host)), {"sni_hostname": host}
        with client.stream("GET", pinned, headers=headers, extensions=tls, timeout=max(seconds, 0.001)) as response:
            if response.has_redirect_location:
                return url.join(response.headers["Location"])
            if response.status_code != 200:
                raise RequestError(f"the url answered with HTTP {response.status_code}")
            self._check_size(int(response.headers.get("Content-Length", 0)))
            body = io.BytesIO()
            for piece in response.iter_raw():
                self._check_size(body.tell() + len(piece))
                take(len(piece))
                body.write(piece)
            return body.getvalue()

    def _address_of(self, host: str) -> str:
        named = host.lower() in {domain.lower().strip("[]") for domain in self.allowed_domains}
        if self.allowed_domains and not named:
            raise RequestError(f"the host {host} is not among --allowed-media-domains")
        # IPv4 first: many machines resolve IPv6 addresses that they have no route to.
        found = sorted(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM), key=lambda entry: entry[0])
        address = str(found[0][4][0])
        if not (named or self.trusted or _is_public(address)):
            raise RequestError(f"{host} is a private address; the server must name it in --allowed-media-domains")
        return address

    def _check_size(self, size: int) -> None:
        if size > self.max_bytes:
            raise RequestError(f"the file is larger than the limit of {self.max_bytes:,} bytes (--max-media-bytes)")


@cache
def _tls() -> ssl.SSLContext:
    import httpx

    return httpx.create_ssl_context()


def _is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        # These forms carry an IPv4 address, which is where the packets end up.
        translated = ipaddress.IPv4Address(ip.packed[-4:]) if ip in ipaddress.ip_network("64:ff9b::/96") else None
        ip = ip.ipv4_mapped or ip.sixtofour or translated or ip
    return ip.is_global and not ip.is_multicast


def _decode_data(url: str) -> bytes:
    if (comma := url.find(",")) < 0:
        raise RequestError("a data: URL needs a comma before its data")
    if url[:comma].lower().endswith("base64"):
        return decode_base64(url, comma + 1)
    take(len(url))
    return b"".join(_unquoted(url, comma + 1))


def decode_base64(text: str, start: int = 0) -> bytes:
    """Base64 as clients send it: wrapped, unpadded, percent-encoded or in the URL-safe alphabet."""
    take(len(text) * 3 // 4)
    data, rest = io.BytesIO(), b""
    try:
        for piece in _unquoted(text, start):
            piece = rest + piece.translate(_URL_SAFE, b" \t\r\n=")
            whole = len(piece) - len(piece) % 4
            data.write(binascii.a2b_base64(piece[:whole], strict_mode=True))
            rest = piece[whole:]
        data.write(binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True))
    except binascii.Error:
        raise RequestError("the data is not valid base64") from None
    return data.getvalue()


def _unquoted(text: str, start: int) -> Iterator[bytes]:
    """In pieces, since each step over the whole would copy it, and hold the interpreter meanwhile."""
    while start < len(text):
        stop_if_abandoned()
        escape = text.find("%", start + _PIECE - 2, start + _PIECE)
        stop = start + _PIECE if escape < 0 else escape
        yield unquote_to_bytes(text[start:stop].encode(errors="replace"))
        start = stop
