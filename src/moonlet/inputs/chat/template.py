"""Renders a checkpoint's Jinja chat template in a sandbox."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from moonlet.common.errors import LoadError, RequestError

# Tags that mark the assistant's text for training. They put nothing in the output.
_TRAINING_TAG = re.compile(r"(\{%-?)\s*(end)?generation\s*(-?%\})")
_MARK = "a few words of a user"


class Template:
    """The settings and helpers are those that templates are written against in `transformers`."""

    def __init__(self, source: str, constants: Mapping[str, Any]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        self._fixed = {**constants, "raise_exception": _refuse, "strftime_now": _now}
        source = _TRAINING_TAG.sub(lambda tag: f"{tag[1]} {'endif' if tag[2] else 'if true'} {tag[3]}", source)
        try:
            self._template = environment.from_string(source)
            self.variables = meta.find_undeclared_variables(environment.parse(source))
        except jinja2.TemplateSyntaxError as error:
            raise LoadError(f"The chat template has a syntax error on line {error.lineno}: {error.message}") from None
        # Some revisions of SmolVLM's template drop content that is a string.
        self.needs_parts = not self._shows(_MARK) and self._shows([{"type": "text", "text": _MARK}])

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render({**variables, **self._fixed})
        except RequestError:
            raise
        except Exception as error:  # a template can fail in any way that Python can
            raise RequestError(f"the model's chat template cannot render this: {error}", "messages") from None

    def _shows(self, content: object) -> bool:
        try:
            return _MARK in self.render({"messages": [{"role": "user", "content": content}]})
        except RequestError:
            return False


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(reason: str) -> NoReturn:
    raise RequestError(f"the model's chat template refuses this: {reason}", "messages")


def _now(format: str) -> str:
    return datetime.now().strftime(format)
