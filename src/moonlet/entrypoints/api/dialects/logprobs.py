"""Writes log-probabilities in OpenAI's and vLLM's shapes."""

from collections.abc import Sequence

from moonlet.common.sampling import Logprobs
from moonlet.entrypoints.api.dialects.fields import finite
from moonlet.entrypoints.api.transport import Json
from moonlet.inputs.chat.tokenizer import Tokenizer


class LogprobWriter:
    def __init__(self, tokenizer: Tokenizer, tokens_as_ids: bool = False) -> None:
        self._tokenizer = tokenizer
        self._tokens_as_ids = tokens_as_ids

    def token_text(self, token: int) -> str:
        return f"token_id:{token}" if self._tokens_as_ids else self._tokenizer.decode([token])

    def entry(self, token: int, logprobs: Logprobs) -> Json:
        """A generated token with its alternatives, as chat completions and Responses report it."""
        alternatives = [self._token_entry(other, value) for other, value in logprobs.top]
        return self._token_entry(token, logprobs.value) | {"top_logprobs": alternatives}

    def by_text(self, token: int, logprobs: Logprobs) -> dict[str, float]:
        """The same for completions, which key the tokens by their text.

        Tokens that hold part of a character all read alike. Scorers look for the maximum, so the likeliest of them
        is written last, and keeps the key.
        """
        candidates = [*logprobs.top, (token, logprobs.value)]
        return {self.token_text(other): finite(value) for other, value in reversed(candidates)}

    def of_prompt(self, tokens: Sequence[int], logprobs: Sequence[Logprobs]) -> list[Json | None]:
        """vLLM's `prompt_logprobs`. Nothing predicts the first token, so its entry is null."""
        positions: list[Json | None] = [None]
        for token, scores in zip(tokens[1:], logprobs, strict=False):
            position = {str(token): self._ranked_entry(token, scores.value, scores.rank)}
            for rank, (other, value) in enumerate(scores.top, 1):
                position[str(other)] = self._ranked_entry(other, value, rank)
            positions.append(position)
        return positions

    def _token_entry(self, token: int, logprob: float) -> Json:
        token_bytes = list(self._tokenizer.bytes_of(token))
        return {"token": self.token_text(token), "logprob": finite(logprob), "bytes": token_bytes}

    def _ranked_entry(self, token: int, logprob: float, rank: int) -> Json:
        return {"logprob": finite(logprob), "rank": rank, "decoded_token": self._tokenizer.decode([token])}
