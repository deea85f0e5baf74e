"""Reads one of GLM's calls out of streaming text, and passes its arguments on as JSON."""

from moonlet.inputs.chat.calls import CallEvent
from moonlet.inputs.chat.xml_calls import XmlCallReader

_NEXT = {"<arg_key>": "key", "</tool_call>": "end"}
_STEPS = {
    "name": {"\n": "between", **_NEXT},
    "between": _NEXT,
    "key": {"<arg_value>": "value"},
    "value": {"</arg_value>": "between"},
}


class GlmCallReader(XmlCallReader):
    """As in Qwen3-Coder's calls, a string has no quotes and any other value is JSON. Only the tags differ."""

    steps = _STEPS

    def _end_step(self, text: str, next_step: str) -> list[CallEvent]:
        if self._step == "key":
            text = text.partition("</arg_key>")[0]
        events = super()._end_step(text.strip() if self._step == "name" else text, next_step)
        return events + self._writer.end() if next_step == "end" else events
