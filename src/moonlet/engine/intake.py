"""Checks a request against the model and the configuration, fills in its defaults, and sets up its replies."""

import random
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

from moonlet.common.errors import LoadError, RequestError, prompt_too_long
from moonlet.common.sampling import SamplingParams
from moonlet.config.engine import EngineConfig
from moonlet.config.requests import OVERRIDABLE
from moonlet.engine.attachments import with_media_resolved
from moonlet.engine.messages import CoreInfo
from moonlet.engine.request import Request
from moonlet.inputs.chat.conversation import EFFORT_NAMES, THINKING_SWITCHES, Conversation
from moonlet.inputs.chat.formats import parser_type
from moonlet.inputs.chat.guide import Guide
from moonlet.inputs.chat.harmony import HarmonyGuide, HarmonyParser
from moonlet.inputs.chat.markers import Markers
from moonlet.inputs.chat.parser import Parser
from moonlet.inputs.chat.structured.checks import OutputChecker
from moonlet.inputs.chat.structured.compiler import CompiledGrammar, GrammarCompiler
from moonlet.inputs.chat.structured.functions import is_always_held
from moonlet.inputs.chat.writer import ReplyWriter
from moonlet.inputs.chat.xtml import XtmlGuide, XtmlParser
from moonlet.inputs.prompt import Prompt
from moonlet.models.prompter import Budget, Prompter
from moonlet.worker.bad_words import BadWordCompiler
from moonlet.worker.rules import TokenRules


def operators_sampling(config: EngineConfig) -> SamplingParams:
    """What `--override-generation-config` sets. Its `max_tokens` is a bound, and the rest are defaults."""
    given = config.sampling.override_generation_config
    defaults: dict[str, Any] = {name: given.get(name) for name in OVERRIDABLE}
    try:
        return SamplingParams(max_tokens=given.get("max_new_tokens"), **defaults)
    except RequestError as error:
        raise LoadError(f"--override-generation-config is wrong. {error}") from None


def truncated_prompt(prompt: Prompt, params: SamplingParams, context_length: int) -> Prompt:
    """Returns what the model reads of a prompt, after `truncate_prompt_tokens`."""
    keep = params.truncate_prompt_tokens
    if keep == -1:
        # As in vLLM, the prompt leaves room for `max_tokens`.
        reserved = params.max_tokens
        if reserved is None or reserved >= context_length:
            reserved = 1
        keep = context_length - reserved
    if keep is None or keep >= len(prompt.tokens):
        return prompt
    if keep == 0:
        raise RequestError("would leave nothing of the prompt", "truncate_prompt_tokens")
    if prompt.spans:
        raise RequestError("a prompt with media cannot be truncated", "truncate_prompt_tokens")
    return Prompt(prompt.tokens[:keep] if params.truncation_side == "right" else prompt.tokens[-keep:])


class Intake:
    def __init__(self, config: EngineConfig, info: CoreInfo, prompter: Prompter) -> None:
        self._config = config
        self._prompter = prompter
        self._voices = info.voices
        self._context_length = info.memory.context_length
        self._vocab_size = info.vocabulary
        self._overrides = operators_sampling(config)
        self.next_seed: Callable[[], int] = partial(random.Random(config.sampling.seed).getrandbits, 64)
        self._end_tokens = [token for token in prompter.stop_tokens if token < self._vocab_size]
        self._bad_words = BadWordCompiler(prompter.tokenizer.bytes_of, self._vocab_size)
        self.grammars = GrammarCompiler(
            prompter.tokenizer, self._vocab_size, self._end_tokens, config.chat.max_schema_bytes
        )
        prompter.finds_branch_points = info.limits.prefix_caching and not info.limits.layout.is_plain
        prompter.budget = Budget(
            tokens=self._context_length,
            characters=config.chat.max_prompt_chars or max(10**6, 16 * self._context_length),
            video_tokens=min(config.media.max_video_tokens, self._context_length * 3 // 4),
        )

    def resolve(self, conversation: Conversation) -> Conversation:
        """The conversation with the server's defaults applied and its PDFs rendered."""
        defaults = dict(self._config.chat.default_chat_template_kwargs)
        if conversation.thinking is not None:
            # The request's switch beats the server's, however each is spelled.
            defaults |= dict.fromkeys(THINKING_SWITCHES, conversation.thinking)
        if any(conversation.template_variables.get(name) for name in EFFORT_NAMES):
            defaults = {name: value for name, value in defaults.items() if name not in EFFORT_NAMES}
        content_format = conversation.content_format
        if content_format == "auto":
            content_format = self._config.chat.chat_template_content_format
        return replace(
            with_media_resolved(conversation, self._config, self._prompter),
            template_variables={**defaults, **conversation.template_variables},
            tools=() if conversation.tool_choice == "none" else conversation.tools,
            voice=self._voice(conversation.voice),
            content_format=content_format,
        )

    def request(
        self,
        prompt: Prompt,
        params: SamplingParams,
        cache_salt: str,
        tenant: str,
        conversation: Conversation | None = None,
    ) -> Request:
        prompt = truncated_prompt(prompt, params, self._context_length)
        self._check_prompt(prompt, params, "messages" if conversation else "prompt")
        self._check_params(params, is_chat=conversation is not None)

        requested_stops = frozenset(params.stop_token_ids)
        stop_tokens = requested_stops if params.ignore_eos else requested_stops.union(self._end_tokens)
        # A word has other tokens after a space than at the start of a line.
        words = [word.strip() for word in params.bad_words if word.strip()]
        bad_words = [self._prompter.tokenizer.encode_text(space + word) for word in words for space in ("", " ")]
        rules = TokenRules(params, stop_tokens, self._bad_words.compile(bad_words))

        params = self._with_defaults(params, len(prompt.tokens), conversation)
        params = replace(params, logit_bias={}, allowed_token_ids=None, stop_token_ids=())  # these are now in `rules`
        voice = conversation.voice if conversation else None
        return Request(
            prompt, params, rules, stop_tokens, requested_stops, cache_salt, voice, conversation, tenant=tenant
        )

    def writer_and_guide(self, request: Request) -> tuple[ReplyWriter, Guide | None]:
        """Returns what parses and what constrains one of the request's completions. Its grammars are compiled here."""
        params = request.params
        answer = self.grammars.answer(params.structured_outputs, request.tenant) if params.structured_outputs else None
        if params.structured_outputs and _continues_text(request.conversation):
            cause = "cannot hold for a reply that continues a message, since it would start again after that text"
            raise RequestError(cause, params.structured_outputs.param)
        calls = self._calls_grammar(request)
        parser = self._parser(request, calls)

        answer_check = answer.check if answer else None
        functions = calls.functions.values() if calls else ()
        call_checks = {function.name: function.check for function in functions if function.must_fit}
        checker = OutputChecker(answer_check, call_checks) if answer_check or call_checks else None
        prompt = request.prompt.tokens
        writer = ReplyWriter(parser, params, prompt, request.stop_tokens, request.requested_stops, checker)
        return writer, self._guide(request, parser, answer, calls)

    def check_tokens(self, tokens: Collection[int] | None, field: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self._vocab_size:
            raise RequestError(f"token ids must be from 0 to {self._vocab_size - 1}", field)

    def _check_prompt(self, prompt: Prompt, params: SamplingParams, field: str) -> None:
        length = len(prompt.tokens)
        if length == 0:
            raise RequestError("is empty", field)
        shortest_reply = 0 if params.max_tokens == 0 else 1
        if length + shortest_reply > self._context_length:
            amount = f"{length} tokens, which leaves no room for a reply"
            raise prompt_too_long(self._context_length, amount, field, tokens=length)
        self.check_tokens(prompt.tokens, field)

    def _check_params(self, params: SamplingParams, is_chat: bool) -> None:
        for name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
            self.check_tokens(getattr(params, name), name)
        max_logprobs = self._config.sampling.max_logprobs
        for name in ("logprobs", "prompt_logprobs"):
            if 0 <= max_logprobs < (getattr(params, name) or 0):
                raise RequestError(f"at most {max_logprobs} alternatives (--max-logprobs)", name)
        if params.thinking_token_budget not in (None, -1) and not is_chat and self._prompter.markers.thinking:
            raise RequestError("applies only to chat, since a plain completion is not parsed", "thinking_token_budget")

    def _with_defaults(
        self, params: SamplingParams, prompt_length: int, conversation: Conversation | None
    ) -> SamplingParams:
        defaults: dict[str, Any] = {"seed": self.next_seed()}
        if self._config.sampling.generation_config == "auto":
            defaults |= self._prompter.sampling_defaults(conversation)
        for name in OVERRIDABLE:
            if getattr(self._overrides, name) is not None:
                defaults[name] = getattr(self._overrides, name)
        changes = {name: value for name, value in defaults.items() if getattr(params, name) is None}

        if self._config.scheduler.scheduling_policy != "priority":
            changes["priority"] = 0
        room = min(self._context_length - prompt_length, self._overrides.max_tokens or self._context_length)
        changes["max_tokens"] = room if params.max_tokens is None else min(params.max_tokens, room)
        return replace(params, **changes)

    def _voice(self, asked: str | None) -> str | None:
        if asked is None:
            return None
        if not self._voices:
            is_enabled = self._config.model.speech
            cause = "this model cannot speak" if is_enabled else "the server was started with --no-speech"
            raise RequestError(f"audio was asked for, but {cause}", "modalities")
        if asked and asked.lower() not in self._voices:
            known = ", ".join(self._voices)
            raise RequestError(f"there is no voice {asked[:40]!r}; this model has {known}", "audio.voice")
        return asked.lower() or self._voices[0]

    def _calls_grammar(self, request: Request) -> CompiledGrammar | None:
        conversation = request.conversation
        if conversation is None or not conversation.tools:
            return None
        if request.params.structured_outputs and request.params.structured_outputs.structural_tag:
            raise RequestError("structural_tag cannot be combined with tools", request.params.structured_outputs.param)
        must_call = conversation.tool_choice == "required"
        call_format = self._prompter.markers.calls
        if call_format is None:
            if must_call:
                raise RequestError("this model has no known format for tool calls (--tool-call-parser)", "tool_choice")
            return None
        single = bool(conversation.only_tool) or not conversation.parallel_calls
        hold_arguments = must_call or self._config.chat.tool_strict_level == "parameter"
        return self.grammars.calls(call_format, conversation.callable_tools, single, hold_arguments, request.tenant)

    def _parser(self, request: Request, calls: CompiledGrammar | None) -> Parser:
        tokenizer = self._prompter.tokenizer
        if request.conversation is None:
            return Parser(Markers(), tokenizer)
        markers = self._prompter.markers
        # A grammar may ask for an answer that starts with white space.
        starts_turn = not request.conversation.continue_final_message and not request.params.structured_outputs
        new_parser = partial(
            parser_type(markers), tokenizer=tokenizer, prompt=request.prompt.tokens, starts_turn=starts_turn
        )
        if calls is None:
            return new_parser(replace(markers, calls=None))
        return new_parser(markers, parameter_types=calls.parameter_types, tool_names=list(calls.functions))

    def _guide(
        self, request: Request, parser: Parser, answer: CompiledGrammar | None, calls: CompiledGrammar | None
    ) -> Guide | None:
        conversation = request.conversation
        budget = request.params.thinking_token_budget
        if parser.markers.thinking is None or budget == -1:
            budget = None
        switched_off = conversation is not None and conversation.thinking is False
        if switched_off and parser.markers.thinking and not parser.prompt_has_thinking:
            budget = 0  # the template has no switch, so a think block is closed as soon as it opens

        if conversation and self._config.chat.tool_strict_level == "off" and not _demands_call_grammar(conversation):
            calls = None
        if answer is None and calls is None and budget is None:
            return None
        must_call = conversation is not None and conversation.tool_choice == "required"
        options: dict[str, Any] = {"budget": budget, "answer": answer, "calls": calls, "must_call": must_call}
        if isinstance(parser, HarmonyParser):
            return HarmonyGuide(parser, self._end_tokens, self.grammars.masker(), **options)
        if isinstance(parser, XtmlParser):
            return XtmlGuide(parser, self._end_tokens, self.grammars.masker(), **options)
        return Guide(parser, self._end_tokens, **options)


def _continues_text(conversation: Conversation | None) -> bool:
    if conversation is None or not conversation.continue_final_message or not conversation.messages:
        return False
    return any(isinstance(part, str) and part.strip() for part in conversation.messages[-1].parts)


def _demands_call_grammar(conversation: Conversation) -> bool:
    """Whether the request asks for something that only the grammar can ensure, whatever the server's default."""
    if conversation.tool_choice == "required" or conversation.allowed_tools or not conversation.parallel_calls:
        return True
    return any(is_always_held(tool["function"]) for tool in conversation.tools)
