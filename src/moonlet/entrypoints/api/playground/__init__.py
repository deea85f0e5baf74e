"""The page at `/`. Its files hold no secret, and so are served without a key."""

from pathlib import Path

from starlette.responses import Response

_FOLDER = Path(__file__).parent
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
    ".woff2": "font/woff2",
}
# No script or picture from anywhere else, whatever a reply holds.
_POLICY = (
    "default-src 'self'; img-src 'self' data: blob:; media-src data: blob:; base-uri 'none'; frame-ancestors 'self'"
)

FILES = {
    "/" if file.name == "index.html" else f"/playground/{file.relative_to(_FOLDER).as_posix()}": file
    for file in _FOLDER.rglob("*")
    if file.suffix in _TYPES
}


def respond(path: str) -> Response:
    file, headers = FILES[path], {"Content-Security-Policy": _POLICY, "Cache-Control": "no-cache"}
    return Response(file.read_bytes(), headers=headers, media_type=_TYPES[file.suffix])
