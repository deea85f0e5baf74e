"""Checks a request against the model and the settings, and fills in its defaults."""

import random
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from moonlet.common.errors import LoadError, RequestError, prompt_too_long
from moonlet.common.sampling import SamplingParams
from moonlet.config.engine import EngineConfig
from moonlet.config.requests import OVERRIDABLE
from moonlet.engine.attachments import with_media_resolved
from moonlet.engine.messages import CoreInfo
from moonlet.engine.request import Request
from moonlet.inputs.chat.conversation import Conversation
from moonlet.inputs.chat.grammar import Grammars
from moonlet.inputs.chat.guide import Guide
from moonlet.inputs.chat.markers import Markers
from moonlet.inputs.chat.parser import Parser
from moonlet.inputs.chat.writer import ReplyWriter
from moonlet.inputs.prompt import Prompt
from moonlet.models.prompter import Budget, Prompter
from moonlet.worker.bad_words import BadWordCompiler
from moonlet.worker.rules import TokenRules


def operators_sampling(settings: EngineConfig) -> SamplingParams:
    """What `--override-generation-config` sets. Its `max_tokens` is a bound, and the rest are defaults."""
    given = settings.sampling.override_generation_config
    defaults: dict[str, Any] = {name: given.get(name) for name in OVERRIDABLE}
    try:
        return SamplingParams(max_tokens=given.get("max_new_tokens"), **defaults)
    except RequestError as error:
        raise LoadError(f"--override-generation-config is wrong. {error}") from None


class Intake:
    def __init__(self, settings: EngineConfig, info: CoreInfo, prompter: Prompter) -> None:
        self._settings, self._prompter, self._voices = settings, prompter, info.voices
        self._context, self._vocabulary = info.memory.context_length, info.vocabulary
        self._overrides = operators_sampling(settings)
        self._seeds = random.Random(settings.sampling.seed)
        self._end_tokens = [token for token in prompter.stop_tokens if token < self._vocabulary]
        self._bad_words = BadWordCompiler(prompter.tokenizer.bytes_of, self._vocabulary)
        self.grammars = Grammars(prompter.tokenizer, self._vocabulary, self._end_tokens, settings.chat.max_schema_bytes)
        prompter.budget = Budget(
            tokens=self._context,
            characters=settings.chat.max_prompt_chars or max(10**6, 16 * self._context),
            video_tokens=min(settings.media.max_video_tokens, self._context * 3 // 4),
        )

    def resolve(self, conversation: Conversation) -> Conversation:
        """The conversation with the server's defaults applied and its PDFs rendered."""
        settings = self._settings
        defaults = dict(settings.chat.default_chat_template_kwargs)
        if conversation.thinking is not None:  # the request's switch beats the server's, however each is spelled
            defaults |= {"thinking": conversation.thinking, "enable_thinking": conversation.thinking}
        return replace(
            with_media_resolved(conversation, settings, self._prompter),
            template_variables={**defaults, **conversation.template_variables},
            tools=() if conversation.tool_choice == "none" else conversation.tools,
            voice=self._voice(conversation.voice),
        )

    def request(
        self,
        prompt: Prompt,
        params: SamplingParams,
        cache_salt: str,
        tenant: str,
        conversation: Conversation | None = None,
    ) -> Request:
        prompt = self._fitted(prompt, params, "messages" if conversation else "prompt")
        requested = frozenset(params.stop_token_ids)
        stop_tokens = requested.union(() if params.ignore_eos else self._end_tokens)
        encode = self._prompter.tokenizer.encode_text
        bad = [encode(space + word.strip()) for word in params.bad_words if word.strip() for space in ("", " ")]
        rules = TokenRules(params, stop_tokens, self._bad_words.compile(bad))

        defaults: dict[str, Any] = {"seed": self._seeds.getrandbits(64)}
        if self._settings.sampling.generation_config == "auto":
            defaults |= self._prompter.sampling_defaults(conversation)
        defaults |= {name: value for name in OVERRIDABLE if (value := getattr(self._overrides, name)) is not None}
        filled = {name: value for name, value in defaults.items() if getattr(params, name) is None}
        filled["priority"] = params.priority if self._settings.scheduler.scheduling_policy == "priority" else 0
        room = min(self._context - len(prompt.tokens), self._overrides.max_tokens or self._context)
        filled["max_tokens"] = room if params.max_tokens is None else min(params.max_tokens, room)
        params = replace(params, logit_bias={}, allowed_token_ids=None, stop_token_ids=(), **filled)
        voice = conversation.voice if conversation else None
        return Request(prompt, params, rules, stop_tokens, requested, cache_salt, voice, conversation, tenant=tenant)

    def writer_and_guide(self, request: Request) -> tuple[ReplyWriter, Guide | None]:
        """For one of its replies."""
        tokens, params = request.prompt.tokens, request.params
        parser = self._parser(request.conversation, tokens)
        writer = ReplyWriter(parser, params, tokens, request.stop_tokens, request.requested_stops)
        return writer, self._guide(request.conversation, params, parser)

    def check_tokens(self, tokens: Collection[int] | None, field: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self._vocabulary:
            raise RequestError(f"token ids must be from 0 to {self._vocabulary - 1}", field)

    def _fitted(self, prompt: Prompt, params: SamplingParams, field: str) -> Prompt:
        keep = self._context - 1 if params.truncate_prompt_tokens == -1 else params.truncate_prompt_tokens
        if keep and keep < len(prompt.tokens):
            if prompt.spans:
                raise RequestError("a prompt with media cannot be truncated", "truncate_prompt_tokens")
            prompt = Prompt(prompt.tokens[:keep] if params.truncation_side == "right" else prompt.tokens[-keep:])
        if not prompt.tokens:
            raise RequestError("is empty", field)
        if len(prompt.tokens) + (params.max_tokens != 0) > self._context:
            amount = f"{len(prompt.tokens)} tokens, which leaves no room for a reply"
            raise prompt_too_long(self._context, amount, field, tokens=len(prompt.tokens))
        lists = {name: getattr(params, name) for name in ("logit_bias", "stop_token_ids", "allowed_token_ids")}
        for name, tokens in ({field: prompt.tokens} | lists).items():
            self.check_tokens(tokens, name)
        for name in "logprobs", "prompt_logprobs":
            if (getattr(params, name) or 0) > self._settings.sampling.max_logprobs:
                raise RequestError(
                    f"at most {self._settings.sampling.max_logprobs} alternatives (--max-logprobs)", name
                )
        return prompt

    def _voice(self, asked: str | None) -> str | None:
        if asked is None:
            return None
        if not (voices := self._voices):
            cause = (
                "this model cannot speak" if self._settings.model.speech else "the server was started with --no-speech"
            )
            raise RequestError(f"audio was asked for, but {cause}", "modalities")
        if asked and asked.lower() not in voices:
            raise RequestError(f"there is no voice {asked[:40]!r}; this model has {', '.join(voices)}", "audio.voice")
        return asked.lower() or voices[0]

    def _parser(self, conversation: Conversation | None, tokens: Sequence[int]) -> Parser:
        prompter = self._prompter
        if conversation is None:
            return Parser(Markers(), prompter.tokenizer)
        markers = prompter.markers if conversation.tools else replace(prompter.markers, calls=None)
        return Parser(markers, prompter.tokenizer, tokens, conversation.tools)

    def _guide(self, conversation: Conversation | None, params: SamplingParams, parser: Parser) -> Guide | None:
        budget = None if params.thinking_token_budget == -1 else params.thinking_token_budget
        answer = calls = None
        if params.structured_outputs:
            answer = self.grammars.answer(params.structured_outputs)
        must_call = conversation is not None and conversation.tool_choice == "required"
        if conversation and conversation.thinking is False and not parser.thought:
            budget = 0  # the template has no switch, so a think block is closed as soon as it opens
        if conversation and conversation.tools:
            level, form = self._settings.chat.tool_strict_level, parser.markers.calls
            if form is None and must_call:
                raise RequestError("this model has no known format for tool calls (--tool-call-parser)", "tool_choice")
            if form and (level != "off" or must_call or conversation.allowed_tools):
                single = bool(conversation.only_tool) or not conversation.parallel_calls
                calls = self.grammars.calls(
                    form, conversation.callable_tools, single, level == "parameter" or must_call
                )
        if answer is None and calls is None and (budget is None or parser.markers.thinking is None):
            return None
        return Guide(parser, self._end_tokens, budget=budget, answer=answer, calls=calls, must_call=must_call)
