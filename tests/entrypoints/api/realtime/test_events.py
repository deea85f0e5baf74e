"""No field of a client's event is accepted and then ignored."""

import typing

import pytest
from openai.types.realtime import RealtimeClientEventParam
from typing_extensions import get_type_hints

from fixtures.samples import data_url, encoded, picture
from fixtures.voice import calling, field_paths, said
from moonlet.entrypoints.api.realtime.events import EVENT_TYPES
from moonlet.entrypoints.api.realtime.items import ConversationItem
from moonlet.entrypoints.api.realtime.session import Session

SDK_EVENTS = {
    typing.get_args(get_type_hints(params)["type"])[0]: params for params in typing.get_args(RealtimeClientEventParam)
}
# These belong to MCP's tools and items, whose types are refused.
MCP_ITEM_FIELDS = {"approval_request_id", "approve", "reason", "server_label", "tools", "error"}
MCP_TOOL_FIELDS = {"server_label", "server_url", "server_description", "connector_id", "tunnel_id", "authorization"}
MCP_TOOL_FIELDS |= {"headers", "allowed_callers", "allowed_tools", "require_approval", "defer_loading"}
# These are read whole: as a name, to be refused, or because they cannot change a result.
WHOLE = {"audio.output.voice", "prompt", "tracing"}


def undeclared(paths, model):
    declared = field_paths(model)
    return {path for path in paths - declared if path.rpartition(".")[0] not in WHOLE}


def under(prefix, paths):
    return {path.removeprefix(prefix) for path in paths if path.startswith(prefix)}


def test_every_event_of_the_sdk_is_taken_with_all_its_fields():
    assert SDK_EVENTS.keys() - EVENT_TYPES.keys() == {"output_audio_buffer.clear"}  # only WebRTC and SIP have it
    for name, model in EVENT_TYPES.items():
        assert get_type_hints(SDK_EVENTS[name]).keys() == model.model_fields.keys()
    response = under("response.", field_paths(SDK_EVENTS["response.create"]))
    assert {path.partition(".")[0] for path in response} <= under(
        "response.", field_paths(EVENT_TYPES["response.create"])
    )


def test_every_field_of_the_sdks_sessions_and_items_is_declared():
    session = under("session.", field_paths(SDK_EVENTS["session.update"]))
    assert {path.split(".")[1] for path in undeclared(session, Session)} == MCP_TOOL_FIELDS
    item = under("item.", field_paths(SDK_EVENTS["conversation.item.create"]))
    assert {path.partition(".")[0] for path in undeclared(item, ConversationItem)} == MCP_ITEM_FIELDS


def session(**fields):
    return {"type": "session.update", "session": fields}


def audio_input(**fields):
    return session(audio={"input": fields})


def item(role, **part):
    return {"type": "conversation.item.create", "item": {"role": role, "content": [part]}}


REFUSALS = {
    "session.prompt": session(prompt={"id": "pmpt_1"}),
    "session.modalities": session(modalities=["text"]),
    "session.turn_detection": session(turn_detection={"type": "server_vad"}),
    "session.include[0]": session(include=["everything"]),
    "session.reasoning.effort": session(reasoning={"effort": "some"}),
    "session.tools[0].type": session(tools=[{"type": "mcp", "server_label": "a"}]),
    "session.tool_choice": session(tool_choice={"type": "mcp", "server_label": "a"}),
    "session.audio.input.format.rate": audio_input(format={"type": "audio/pcmu", "rate": 24000}),
    "session.audio.input.turn_detection.eagerness": audio_input(turn_detection={"eagerness": "high"}),
    "session.audio.input.turn_detection.silence_duration_ms": audio_input(
        turn_detection={"type": "semantic_vad", "silence_duration_ms": 100}
    ),
    "response.prompt": {"type": "response.create", "response": {"prompt": {"id": "pmpt_1"}}},
    "response.voice": {"type": "response.create", "response": {"voice": "ethan"}},
    "response.audio.input": {"type": "response.create", "response": {"audio": {"input": {}}}},
    "response.input[0].type": {"type": "response.create", "response": {"input": [{"type": "mcp_call"}]}},
    "final": {"type": "input_audio_buffer.commit", "final": True},
    "type": {"type": "output_audio_buffer.clear"},
    "item.output": {"type": "conversation.item.create", "item": said("Hi", output="Bye")},
    "item.content[0].audio": item("assistant", type="output_audio", audio="AAAA"),
    "item.content[0].text": item("user", type="input_image", image_url=data_url(encoded(picture(8, 8))), text="Hi"),
}


@pytest.mark.parametrize("param", REFUSALS)
def test_what_cannot_be_honoured_is_refused_by_name(server, param):
    with calling(server) as call:
        assert call.refusal(**REFUSALS[param])["param"] == param
        assert call.update() == call.session


def test_neutral_values_and_a_session_that_is_sent_back_are_accepted(server):
    semantic = {"type": "semantic_vad", "eagerness": "auto", "create_response": True, "interrupt_response": True}
    heard = {"noise_reduction": None, "turn_detection": semantic, "transcription": {"model": "gpt-4o-mini-transcribe"}}
    with calling(server, audio={"input": heard}, tracing="auto", prompt=None, include=[], modalities=None) as call:
        assert call.update(**call.session) == call.session


@pytest.mark.parametrize(("effort", "thinking"), [(None, None), ("minimal", False), ("high", True)])
def test_the_reasoning_effort_switches_thinking(server, monkeypatch, effort, thinking):
    asked, request = [], server.engine.request
    monkeypatch.setattr(server.engine, "request", lambda *given: asked.append(given[0]) or request(*given))
    with calling(server, output_modalities=["text"], max_output_tokens=1) as call:
        call.respond(reasoning={"effort": effort})
    assert asked[-1].thinking is thinking
