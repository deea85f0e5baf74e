"""Renders a checkpoint's Jinja chat template in a sandbox."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2 import meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from moonlet.common.errors import LoadError, RequestError

# Tags that mark the assistant's text for training. They put nothing in the output.
_TRAINING_TAG = re.compile(r"(\{%-?)\s*(end)?generation\s*(-?%\})")

# A template is rendered with these samples to find out which forms of input it takes.
_SAMPLE_TEXT = "a few words of a user"
_SAMPLE_ARGUMENTS = {"sample_key": "sample_value"}


class Template:
    """The settings and helpers are those that templates are written against in `transformers`."""

    def __init__(self, source: str, constants: Mapping[str, Any]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        self._constants = {**constants, "raise_exception": _raise_exception, "strftime_now": _strftime_now}
        source = _TRAINING_TAG.sub(_as_true_condition, source)
        try:
            self._template = environment.from_string(source)
            self.variables = meta.find_undeclared_variables(environment.parse(source))
        except jinja2.TemplateSyntaxError as error:
            raise LoadError(f"The chat template has a syntax error on line {error.lineno}: {error.message}") from None

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render({**variables, **self._constants})
        except RequestError:
            raise
        except Exception as error:  # a template can fail in any way that Python can
            raise RequestError("the model's chat template cannot render this", "messages", detail=str(error)) from None

    @cached_property
    def needs_parts(self) -> bool:
        """Whether content must be a list of parts. Some revisions of SmolVLM's template drop a plain string."""
        as_string = self._try_render([{"role": "user", "content": _SAMPLE_TEXT}])
        as_parts = self._try_render([{"role": "user", "content": [{"type": "text", "text": _SAMPLE_TEXT}]}])
        return _SAMPLE_TEXT not in as_string and _SAMPLE_TEXT in as_parts

    def call_arguments(self, text: str) -> object:
        """The JSON arguments of a past call, in the form that this template renders properly."""
        if self._takes_arguments_as_text:
            return text
        try:
            arguments = json.loads(text)
        except (ValueError, RecursionError):
            arguments = None
        # A call that was cut off is still part of the history, and templates that iterate need an object.
        return arguments if isinstance(arguments, dict) else {"arguments": text}

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        """Text is preferred wherever the template prints it unchanged, since the model's own turn then stays cached.

        A template that writes `arguments | tojson` would encode text a second time, and one that goes through the
        arguments one by one has a format of its own. Both get an object.
        """
        text = json.dumps(_SAMPLE_ARGUMENTS)
        if text not in self._render_call(text):
            return False
        as_object = self._render_call(_SAMPLE_ARGUMENTS)
        spellings = (text, text.replace(" ", ""), repr(_SAMPLE_ARGUMENTS))
        has_own_format = "sample_value" in as_object and not any(spelling in as_object for spelling in spellings)
        return not has_own_format

    @cached_property
    def two_rounds_of_calls(self) -> str:
        """A sample in which the model calls a tool, gets the result, and calls again."""
        return self._render_call(self.call_arguments(json.dumps(_SAMPLE_ARGUMENTS)), rounds=2)

    def _render_call(self, arguments: object, rounds: int = 1) -> str:
        call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": arguments}}
        call_and_result: list[dict[str, Any]] = [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": _SAMPLE_TEXT, "tool_call_id": call["id"], "name": "f"},
        ]
        return self._try_render([{"role": "user", "content": _SAMPLE_TEXT}, *call_and_result * rounds])

    def _try_render(self, messages: list[dict[str, Any]]) -> str:
        try:
            return self.render({"messages": messages})
        except RequestError:
            return ""


def _as_true_condition(tag: re.Match[str]) -> str:
    opening, is_end, closing = tag.groups()
    return f"{opening} {'endif' if is_end else 'if true'} {closing}"


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(reason: str) -> NoReturn:
    raise RequestError("the model's chat template refuses this", "messages", detail=str(reason))


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)
