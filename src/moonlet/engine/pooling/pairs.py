"""Reads the queries and documents that are to be scored, for the server and the Python API alike."""

from collections.abc import Mapping
from dataclasses import replace

from moonlet.common.errors import RequestError
from moonlet.engine.pooling.prompts import Content, Pair
from moonlet.inputs.chat.conversation import Media
from moonlet.inputs.chat.messages import read_messages

_MESSAGE_FIELD = "messages[0]"


def read_pairs(queries: object, documents: object, query_field: str, document_field: str) -> list[Pair]:
    """One query is paired with every document. Several are paired with the documents in order."""
    first = _contents(queries, query_field)
    second = _contents(documents, document_field)
    if len(first) == 1:
        first *= len(second)
    if len(first) != len(second):
        cause = f"has {len(first)} entries, and must have one, or one for each of the {len(second)} in {document_field}"
        raise RequestError(cause, query_field)
    return list(map(Pair, first, second))


def _contents(given: object, field: str) -> list[Content]:
    if not isinstance(given, list | tuple):
        return [_content(given, field)]
    if not given:
        raise RequestError("is empty", field)
    return [_content(each, f"{field}[{index}]") for index, each in enumerate(given)]


def _content(given: object, field: str) -> Content:
    """It is a string, vLLM's `{"content": parts}`, or Jina's and Cohere's `{"text": string}`."""
    if isinstance(given, str):
        return given
    if isinstance(given, Mapping) and "content" in given:
        return _parts(given["content"], field)
    if isinstance(given, Mapping) and "image" in given:
        raise RequestError('is not supported; give a picture as a part of "content"', f"{field}.image")
    if isinstance(given, Mapping) and isinstance(given.get("text"), str):
        return str(given["text"])
    raise RequestError('must be a string, or an object with "text" or with a list of parts as "content"', field)


def _parts(content: object, field: str) -> Content:
    """They are read as a message's are, and then named after their own place in the request."""
    try:
        [message] = read_messages([{"role": "user", "content": content}])
    except RequestError as error:
        raise error.with_field((error.field or "").replace(_MESSAGE_FIELD, field)) from None
    return [
        replace(part, field=part.field.replace(_MESSAGE_FIELD, field)) if isinstance(part, Media) else part
        for part in message.parts
    ]
