"""Checks a pooling request against the model, and says how the core's results become its outputs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moonlet.common.errors import EngineError, LoadError, RequestError
from moonlet.common.pooling import PooledOutput, PoolingParams
from moonlet.engine.intake import Intake
from moonlet.engine.pooling.jobs import PooledPrompt, PoolingRequest
from moonlet.engine.pooling.prompts import LACKS_PAIR_TEMPLATE, Content, Pair, PoolingModel, PoolingPromptWriter
from moonlet.inputs.account import Account
from moonlet.inputs.chat.conversation import Conversation, Message
from moonlet.inputs.pooling_prompt import PoolingPrompt
from moonlet.inputs.prompt import Prompt
from moonlet.loading.model_spec import ModelSpec
from moonlet.models.pooling.spec import OutputActivation
from moonlet.models.pooling.special_tokens import SpecialTokens
from moonlet.models.pooling.tokenizer import EncoderTokenizer
from moonlet.models.prompter import Prompter

# A text, token ids, a prompt that is ready, chat messages, or for the task "score" a query and a document.
PoolingInput = str | Sequence[int] | Prompt | Conversation | Pair

_MAX_PRIORITY = 2**63 - 1  # Messages between processes hold integers of 64 bits.
# Checkpoints name the prompts of retrieval in these ways. A model that has none reads queries and documents alike.
_RETRIEVAL_PROMPTS = {
    "query": ("query",),
    "document": ("document", "passage", "corpus"),
    "passage": ("passage", "document", "corpus"),
}


def choose_template(spec: ModelSpec, prompter: Prompter) -> None:
    """A pooling model may keep the template for its task beside the one that it had as a chat model."""
    assert spec.pooling
    checkpoint = spec.checkpoint
    name = spec.pooling.template_name or ("reranker" if spec.pooling.task == "classify" else None)
    file = f"additional_chat_templates/{name}.jinja"
    if name and not spec.settings.chat.chat_template and checkpoint.has(file):
        prompter.use_template(checkpoint.text(file))
    if spec.pooling.answer_tokens and not spec.pooling.takes_written_pairs and not _renders_pairs(prompter):
        raise LoadError(f"{checkpoint.name} {LACKS_PAIR_TEMPLATE}.")


def _renders_pairs(prompter: Prompter) -> bool:
    messages = [Message("query", "the query"), Message("document", "the document")]
    try:
        rendered = prompter.render(Conversation(messages))
    except RequestError:
        return False
    # An ordinary chat template may print any role, but does not know these two.
    names_roles = any(quote + "document" + quote in (prompter.template_source or "") for quote in "'\"")
    return names_roles and all(str(message.content) in rendered for message in messages)


class PoolingIntake:
    def __init__(self, spec: ModelSpec, prompter: Prompter, intake: Intake) -> None:
        assert spec.pooling
        self.spec = spec.pooling
        tokenizer = prompter.tokenizer
        if isinstance(tokenizer, EncoderTokenizer):
            self.special_tokens = tokenizer.special_tokens
        else:
            self.special_tokens = SpecialTokens.read(spec.checkpoint)
        tokenizer.opening = self.special_tokens.opening  # By itself it cannot tell those from the closing ones.
        pairs_use_template = self.spec.task == "classify" and _renders_pairs(prompter)
        self.model = PoolingModel(self.spec, prompter, intake, self.special_tokens, pairs_use_template)
        self._uses_priority = spec.settings.scheduler.scheduling_policy == "priority"

    def request(
        self,
        inputs: Sequence[PoolingInput],
        params: PoolingParams,
        tenant: str,
        account: Account,
        field: Callable[[int], str],
        like: Conversation | None,
    ) -> PoolingRequest:
        self._check_params(params)
        writer = PoolingPromptWriter(self.model, params, tenant, account, like)
        instruction = self._instruction(params)
        is_similarity = params.task == "score" and self.spec.task == "embed"
        texts = [each for each in inputs if isinstance(each, str)]
        prompts: list[PoolingPrompt] = []
        places: dict[tuple[str, int], int] = {}  # of the queries and the documents among the prompts
        pairs: list[tuple[int, int]] = []

        def place_of(role: str, content: Content, prompt: str, limit: int) -> int:
            if (role, id(content)) not in places:
                places[role, id(content)] = len(prompts)
                prompts.append(writer.content(writer.shortened(content, limit), prompt))
            return places[role, id(content)]

        for index, each in enumerate(inputs):
            try:
                if is_similarity and isinstance(each, Pair):
                    has_own = params.instruction is not None or params.prompt_name is not None
                    query_prompt = instruction if has_own else self._named_prompt("query")
                    query = place_of("query", each.query, query_prompt, params.max_tokens_per_query)
                    document = place_of(
                        "document", each.document, self._named_prompt("document"), params.max_tokens_per_doc
                    )
                    pairs.append((query, document))
                    continue
                if len(texts) == len(inputs):
                    writer.tokenize_ahead(texts, index, instruction)
                prompts.append(self._prompt(writer, each, instruction, params))
            except RequestError as error:
                raise error.at(field(index)) from None

        if params.task in ("token_embed", "token_classify"):
            prompts = [each._replace(per_token=True) for each in prompts]
        finish = (
            partial(self._similarities, prompts, pairs) if is_similarity else partial(self._outputs, prompts, params)
        )
        priority = max(-_MAX_PRIORITY, min(params.priority, _MAX_PRIORITY)) if self._uses_priority else 0
        salt = params.cache_salt and ascii(params.cache_salt)  # Half a surrogate pair cannot be sent.
        return PoolingRequest(prompts, finish, tenant, priority, salt)

    def _prompt(
        self, writer: PoolingPromptWriter, given: PoolingInput, instruction: str, params: PoolingParams
    ) -> PoolingPrompt:
        if isinstance(given, str):
            return writer.content(given, instruction)
        if isinstance(given, Pair):
            return writer.pair(given, instruction)
        if isinstance(given, Conversation):
            return writer.conversation(given, instruction)
        for name in "instruction", "prompt_name":
            if getattr(params, name):
                raise RequestError("cannot be combined with token ids, which are taken as they are", name)
        return writer.token_ids(given if isinstance(given, Prompt) else Prompt(given))

    def _check_params(self, params: PoolingParams) -> None:
        spec = self.spec
        if params.dimensions is not None:
            if params.task not in ("embed", "token_embed"):
                raise RequestError("applies only to embeddings", "dimensions")
            if params.dimensions > spec.width:
                raise RequestError(f"must be at most {spec.width}, the width of this model's embeddings", "dimensions")
            if spec.allowed_dimensions and params.dimensions not in (*spec.allowed_dimensions, spec.width):
                allowed = ", ".join(map(str, spec.allowed_dimensions))
                raise RequestError(f"must be one of those that this model was trained for: {allowed}", "dimensions")
        for name in "max_tokens_per_query", "max_tokens_per_doc":
            if getattr(params, name) and params.task != "score":
                raise RequestError("applies only to the scores of queries and documents", name)

    def _instruction(self, params: PoolingParams) -> str:
        if params.instruction is not None:
            return params.instruction
        return self.spec.default_prompt if params.prompt_name is None else self._named_prompt(params.prompt_name)

    def _named_prompt(self, name: str) -> str:
        prompts = self.spec.prompts
        for spelling in _RETRIEVAL_PROMPTS.get(name, (name,)):
            if spelling in prompts:
                return prompts[spelling]
        if name in _RETRIEVAL_PROMPTS:
            return self.spec.default_prompt
        known = ", ".join(dict.fromkeys((*prompts, "query", "document")))
        raise RequestError(f"this model has no prompt {name[:40]!r}; it takes {known}", "prompt_name")

    def _outputs(
        self, prompts: Sequence[PoolingPrompt], params: PoolingParams, results: Sequence[PooledPrompt]
    ) -> list[PooledOutput]:
        spec = self.spec
        dimensions = params.dimensions or spec.default_dimensions
        activates = spec.uses_activation if params.use_activation is None else params.use_activation
        outputs = []
        for each, result in zip(prompts, results, strict=True):
            data = _finite(result.data)[..., :dimensions]
            if activates:
                data = _activated(data, spec.activation)
            outputs.append(PooledOutput(data, list(each.prompt.tokens), result.cached_tokens))
        return outputs

    def _similarities(
        self, prompts: Sequence[PoolingPrompt], pairs: Sequence[tuple[int, int]], results: Sequence[PooledPrompt]
    ) -> list[PooledOutput]:
        embeddings = self._outputs(prompts, PoolingParams(use_activation=True), results)
        outputs = []
        for first, second in pairs:
            query = embeddings[first]
            document = embeddings[second]
            cosine = (query.data * document.data).sum(keepdims=True)
            cached_tokens = query.cached_tokens + document.cached_tokens
            outputs.append(PooledOutput(cosine, query.token_ids + document.token_ids, cached_tokens))
        return outputs


def _finite(data: NDArray[Any]) -> NDArray[Any]:
    if not np.isfinite(data).all():
        raise EngineError(
            "The model gave values that are not finite. Its weights may be damaged, or need --dtype float32."
        )
    return data


def _activated(data: NDArray[Any], activation: OutputActivation) -> NDArray[Any]:
    activated: NDArray[Any] = data
    if activation == "normalize":
        activated = data / np.maximum(np.sqrt((data * data).sum(-1, keepdims=True)), 1e-12)
    elif activation == "sigmoid":
        activated = np.exp(-np.logaddexp(0, -data))  # This form cannot overflow.
    elif activation == "softmax":
        powers = np.exp(data - data.max(-1, keepdims=True))
        activated = powers / powers.sum(-1, keepdims=True)
    elif activation == "tanh":
        activated = np.tanh(data)
    return activated
