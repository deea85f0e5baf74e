"""Answers a request that matches no route, with the route that it most likely meant."""

import difflib
import re
from collections.abc import Iterable

from starlette.routing import BaseRoute, Route, WebSocketRoute

from moonlet.entrypoints.api import playground
from moonlet.entrypoints.api.errors import ApiError

_MAX_PATH_LENGTH = 200


def unknown_route(routes: Iterable[BaseRoute], method: str, path: str) -> ApiError:
    """Return a 405 if the path exists for other methods, and otherwise a 404."""
    path = path[:_MAX_PATH_LENGTH]
    methods_by_path: dict[str, list[str]] = {}
    allowed: list[str] = []
    for route in routes:
        if isinstance(route, Route) and route.path not in playground.FILES:
            methods = sorted((route.methods or set()) - {"HEAD"})
        elif isinstance(route, WebSocketRoute) and "{" not in route.path:
            methods = ["WebSocket"]
        else:
            continue
        methods_by_path.setdefault(route.path_format, []).extend(methods)
        if isinstance(route, Route) and route.path_regex.match(path):
            allowed += methods
    if allowed:
        return ApiError(405, f"{path} takes {' or '.join(allowed)}, not {method}.")

    nearest = max(methods_by_path, key=lambda known: (*_likeness(path, known), method in methods_by_path[known]))
    methods = methods_by_path[nearest]
    message = (
        f"There is no route {method} {path}. The nearest is {method if method in methods else methods[0]} {nearest}."
    )
    if nearest == f"/v1{path}":
        message += " The base URL of an OpenAI client must end in /v1."
    elif path.startswith(("/v1/v1/", "/v1/api/")):
        message += " This client adds its own prefix, so its base URL must not end in /v1."
    return ApiError(404, message)


def _likeness(path: str, known: str) -> tuple[int, float]:
    """A wrong base URL changes only a path's start. So the segments that two paths end with count before spelling."""
    path = path.lower()
    segments = re.findall(r"[^/]+", path)
    known_segments = re.findall(r"[^/]+", known)
    shared = 0
    for segment, known_segment in zip(reversed(segments), reversed(known_segments), strict=False):
        if segment != known_segment:
            break
        shared += 1
    similarity = difflib.SequenceMatcher(None, path.removeprefix("/v1"), known.removeprefix("/v1")).ratio()
    return shared, similarity
