"""Keeps foreign web pages away from a server that has no key.

CORS headers only keep a page from reading a reply. A browser still sends a form or a `text/plain` POST, and opens a
WebSocket, without asking first. So the `Origin` header is checked here, before anything runs.

A page can also point its own domain at 127.0.0.1 (DNS rebinding), after which the browser takes the server for the
page's own origin. Such a request names the page's domain in its `Host` header, so that is checked too.
"""

import ipaddress
import re
import socket
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

from moonlet.common.errors import LoadError

_DEFAULT_PORTS = {"http": 80, "https": 443}
_EVERY_INTERFACE = ("", "0.0.0.0", "::")
# Nobody can register a name in these domains. Containers reach their host by names like host.docker.internal.
_PRIVATE_DOMAINS = (".internal", ".local", ".localdomain", ".home.arpa", ".lan", ".svc")
# A browser's extension has an id of its own on each machine, so all of one scheme can be listed together.
_EVERY_EXTENSION = re.compile(r"(?!https?:)([a-z][a-z0-9+.-]*)://\*")
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/?#@*\\\s]+/?", re.IGNORECASE)


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int | None


def parse_origin(text: str) -> Origin | None:
    """Return None for anything but `scheme://host[:port]`. Browsers send `null` for files and sandboxed frames."""
    if not _ORIGIN.fullmatch(text):
        return None
    try:
        url = urlsplit(text)
        port = url.port or _DEFAULT_PORTS.get(url.scheme)
    except ValueError:
        return None
    return Origin(url.scheme, url.hostname.removesuffix("."), port) if url.hostname else None


def check_allowed_origins(allowed_origins: Sequence[str]) -> None:
    for text in allowed_origins:
        if text not in ("*", "null") and not _EVERY_EXTENSION.fullmatch(text) and not parse_origin(text):
            raise LoadError(f"--allowed-origins takes origins such as https://app.example.com, or *, and not {text!r}.")


class OriginPolicy:
    def __init__(self, allowed_origins: Sequence[str] | None, listen_host: str, has_keys: bool) -> None:
        if allowed_origins is None:
            # A page cannot use a server whose key it does not know, so then any page may try.
            allowed_origins = ["*"] if has_keys else []
        self.allows_all = "*" in allowed_origins
        self._allows_null = "null" in allowed_origins
        self._origins = {origin for origin in map(parse_origin, allowed_origins) if origin}
        self._schemes = {match[1] for match in map(_EVERY_EXTENSION.fullmatch, allowed_origins) if match}
        self._hosts = {listen_host.lower(), socket.gethostname().lower(), *(origin.host for origin in self._origins)}
        self._has_keys = has_keys
        self._listens_everywhere = listen_host in _EVERY_INTERFACE

    def refusal(self, headers: Mapping[str, str], local_address: str) -> str | None:
        """Return why a request or handshake that arrived at `local_address` is refused, or None if it may go on."""
        if self.allows_all:
            return None
        host = headers.get("host")
        origin = headers.get("origin")
        on_loopback = not self._listens_everywhere and is_loopback(local_address)
        # A server on the network is meant to be reached by names that it cannot know, so there only pages are checked.
        checks_host = not self._has_keys and (on_loopback or origin is not None)
        if host and checks_host and not self._allows_host(host, on_loopback):
            return (
                f"This server has no key, so it does not answer to the name {host[:100]!r}. "
                "Start it with --api-key, or list that site in --allowed-origins."
            )
        if origin is not None and not self._allows_origin(origin, headers):
            return f"Pages of the origin {origin[:100]!r} may not call this server. List it in --allowed-origins."
        return None

    def _allows_host(self, header: str, on_loopback: bool) -> bool:
        parsed = parse_origin(f"http://{header}")
        if parsed is None:
            return False
        name = parsed.host
        if _ip_address(name):  # only a name can be pointed at another address
            return True
        if "." not in name and not on_loopback:  # a machine of the local network
            return True
        return is_loopback(name) or name in self._hosts or name.endswith(_PRIVATE_DOMAINS)

    def _allows_origin(self, header: str, headers: Mapping[str, str]) -> bool:
        if header == "null":
            return self._allows_null
        origin = parse_origin(header)
        if origin is None:
            return False
        is_listed = origin in self._origins or origin.scheme in self._schemes
        return is_listed or is_loopback(origin.host) or _is_own(origin, headers)


def _is_own(origin: Origin, headers: Mapping[str, str]) -> bool:
    # A proxy may replace the Host header. The browser's own verdict survives that, and no page can forge it.
    if headers.get("sec-fetch-site") == "same-origin":
        return True
    # The scheme is taken from the origin, since a proxy that ends TLS speaks plain HTTP to the server.
    return origin == parse_origin(f"{origin.scheme}://{headers.get('host', '')}")


def is_loopback(host: str) -> bool:
    address = _ip_address(host)
    if address:
        return address.is_loopback
    return host == "localhost" or host.endswith(".localhost")


def _ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
