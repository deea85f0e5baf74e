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
from moonlet.inputs.account import UNLIMITED, Account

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

    def __call__(self, source: object, account: Account = UNLIMITED) -> bytes:
        """The bytes that this allocates are charged to the account."""
        if isinstance(source, bytes):
            return source
        if not isinstance(source, str | Path):
            raise RequestError("the url must be a string")
        url = str(source).strip()
        scheme = url[:6].partition(":")[0].lower() if ":" in url[:6] else ""
        if scheme == "data":
            return _decode_data_url(url, account)
        if scheme in ("http", "https"):
            return self._download(url, account)
        if scheme == "file" or self.trusted:
            return self._read(url, scheme, account)
        raise RequestError("the url must start with data:, http:, https: or file:")

    def _read(self, url: str, scheme: str, account: Account) -> bytes:
        if not self.trusted and self.allowed_folder is None:
            raise RequestError("file: URLs need the server to be started with --allowed-local-media-path")
        try:
            path = Path(url2pathname(urlsplit(url).path) if scheme == "file" else url).expanduser().resolve()
            if self.allowed_folder is not None and not path.is_relative_to(Path(self.allowed_folder).resolve()):
                raise RequestError("the file is outside --allowed-local-media-path")
            if not path.is_file():
                raise RequestError("there is no such file")
            size = path.stat().st_size
            self._check_size(size)
            account.take(size)
            return path.read_bytes()
        except RequestError:
            raise
        except (OSError, ValueError, RuntimeError) as error:
            raise RequestError(f"the file cannot be read: {error}") from None

    def _download(self, url: str, account: Account) -> bytes:
        import httpx

        deadline = time.monotonic() + self.seconds
        # A proxy from the environment would resolve the name again, out of our sight.
        client = httpx.Client(trust_env=False, verify=_tls())
        # The library's timeout starts anew with every byte, so a host could drip them for ever.
        watchdog = threading.Timer(self.seconds, client.close)
        watchdog.start()
        try:
            target = httpx.URL(url)
            for _ in range(_MAX_REDIRECTS + 1):
                found = self._get(client, target, deadline - time.monotonic(), account)
                if isinstance(found, bytes):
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

    def _get(self, client: "httpx.Client", url: "httpx.URL", seconds: float, account: Account) -> "bytes | httpx.URL":
        """Returns the body, or the URL that a redirect leads to."""
        if url.scheme not in ("http", "https"):
            raise RequestError("the url redirects to something other than http or https")
        host = url.raw_host.decode()
        headers = {"Host": url.netloc.decode(), "User-Agent": "moonlet", "Accept-Encoding": "identity"}
        # We connect to the address that was checked, so the name has no time to change its meaning.
        pinned = url.copy_with(host=self._address_of(host))
        tls = {"sni_hostname": host}
        with client.stream("GET", pinned, headers=headers, extensions=tls, timeout=max(seconds, 0.001)) as response:
            if response.has_redirect_location:
                return url.join(response.headers["Location"])
            if response.status_code != 200:
                raise RequestError(f"the url answered with HTTP {response.status_code}")
            self._check_size(int(response.headers.get("Content-Length", 0)))
            body = io.BytesIO()
            for piece in response.iter_raw():
                self._check_size(body.tell() + len(piece))
                account.take(len(piece))
                body.write(piece)
            return body.getvalue()

    def _address_of(self, host: str) -> str:
        named = host.lower() in {domain.lower().strip("[]") for domain in self.allowed_domains}
        if self.allowed_domains and not named:
            raise RequestError(f"the host {host} is not among --allowed-media-domains")
        # IPv4 comes first, since many machines resolve IPv6 addresses that they have no route to.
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


def _decode_data_url(url: str, account: Account) -> bytes:
    comma = url.find(",")
    if comma < 0:
        raise RequestError("a data: URL needs a comma before its data")
    pieces = _unquote_in_pieces(url, comma + 1, account)
    if url[:comma].lower().endswith("base64"):
        account.take(len(url) * 3 // 4)
        return _decode_base64(pieces)
    account.take(len(url))
    return b"".join(pieces)


def _decode_base64(pieces: Iterator[bytes]) -> bytes:
    """Clients send base64 wrapped, unpadded, or in the URL-safe alphabet."""
    data = io.BytesIO()
    leftover = b""  # less than a group of four characters
    try:
        for piece in pieces:
            characters = leftover + piece.translate(_URL_SAFE, b" \t\r\n=")
            whole = len(characters) - len(characters) % 4
            data.write(binascii.a2b_base64(characters[:whole], strict_mode=True))
            leftover = characters[whole:]
        data.write(binascii.a2b_base64(leftover + b"=" * (-len(leftover) % 4), strict_mode=True))
    except binascii.Error:
        raise RequestError("the data is not valid base64") from None
    return data.getvalue()


def _unquote_in_pieces(text: str, start: int, account: Account) -> Iterator[bytes]:
    """Each step over the whole text would copy it, and hold the interpreter meanwhile."""
    while start < len(text):
        account.stop_if_abandoned()
        split_escape = text.find("%", start + _PIECE - 2, start + _PIECE)
        stop = start + _PIECE if split_escape < 0 else split_escape
        yield unquote_to_bytes(text[start:stop].encode(errors="replace"))
        start = stop
