"""Samples all rows of a step in one call, and verifies draft tokens against what was sampled."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor

from moonlet.config.requests import SamplingConfig
from moonlet.kernels.interface import NOT_FINITE, Ops
from moonlet.kernels.transfer import Download, upload
from moonlet.scheduler.output import ModelOutput
from moonlet.worker.logits import process_logits
from moonlet.worker.logprobs import Masks, PendingLogprobs
from moonlet.worker.processed import is_filtered, processed_logits
from moonlet.worker.sample import SamplingRow, sample, sample_on_host
from moonlet.worker.sampler import NUM_LIKELY_TOKENS, Sampler
from moonlet.worker.sequence_state import SequenceState

_NO_DRAFT = NOT_FINITE - 1  # It pads a draft, and equals no sampled token.


class LogitRun(msgspec.Struct, frozen=True, gc=False):
    """A sequence's consecutive rows of logits: one for its last token, and one for each draft token after that."""

    sequence_id: int
    state: SequenceState
    first_row: int
    draft: Sequence[int]

    @property
    def sampled_draft(self) -> Sequence[int]:
        """A grammar's mask is known only for the next token, so its sequence samples one row at a time."""
        return () if self.state.sampler.allowed else self.draft

    @property
    def acceptable_draft(self) -> Sequence[int]:
        """The start of `sampled_draft` that may be accepted."""
        undraftable = self.state.undraftable
        if not undraftable:
            return self.sampled_draft
        return list(takewhile(lambda token: token not in undraftable, self.sampled_draft))


class AcceptedOnDevice(NamedTuple):
    """It has a value for each run, which the next step can use before the host has read them."""

    last_tokens: Tensor
    last_indices: Tensor  # Where those stand among the sampled tokens.
    num_rejected: Tensor | None  # It is None if no run had a draft.


class SampledBatch:
    """The tokens of one sampling call, which may still be on their way from the device."""

    def __init__(
        self,
        runs: Sequence[LogitRun],
        rows: list[int],
        tokens: Tensor | list[int],
        logprobs: PendingLogprobs | None,
        logits: Tensor,
    ) -> None:
        self.runs = runs
        self.rows = rows  # The row of the step's logits that each token was sampled from.
        self._tokens = tokens
        self._download = Download(tokens) if isinstance(tokens, Tensor) else None
        self._logprobs = logprobs
        self._logits = logits

    @cached_property
    def device_tokens(self) -> Tensor:
        return self._tokens if isinstance(self._tokens, Tensor) else upload(self._tokens, self._logits.device)

    @cached_property
    def accepted_on_device(self) -> AcceptedOnDevice:
        """Verifies the drafts as `read` does, but without waiting for the device."""
        tokens = self.device_tokens
        if len(self.rows) == len(self.runs):
            return AcceptedOnDevice(tokens, upload(range(len(self.runs)), tokens.device), None)
        lengths = np.array([len(run.sampled_draft) for run in self.runs])
        firsts = np.cumsum(lengths + 1) - lengths - 1
        drafts = np.full((len(self.runs), lengths.max()), _NO_DRAFT)
        for index, run in enumerate(self.runs):
            acceptable = run.acceptable_draft
            drafts[index, : len(acceptable)] = acceptable
        indices = np.minimum(firsts[:, None] + np.arange(lengths.max()), len(self.rows) - 1)

        matches = tokens[upload(indices, tokens.device)] == upload(drafts, tokens.device)
        num_accepted = matches.cumprod(1).sum(1)
        last_indices = upload(firsts, tokens.device) + num_accepted
        return AcceptedOnDevice(tokens[last_indices], last_indices, upload(lengths, tokens.device) - num_accepted)

    def read(self, output: ModelOutput) -> list[LogitRun]:
        """Waits for the tokens and adds them to `output`. Returns what is left to sample of the runs with a grammar."""
        tokens: Any = self._download.lists()[0] if self._download else self._tokens
        logprobs = self._logprobs.read() if self._logprobs else []
        remaining = []
        offset = logprobs_offset = 0
        for run in self.runs:
            sampler = run.state.sampler
            if not run.draft and tokens[offset] != NOT_FINITE and run.state.logprobs is None:
                # This is the usual case of what follows, in a third of the time.
                sampler.accept(tokens[offset])
                output.tokens[run.sequence_id] = [tokens[offset]]
                if sampler.took_preferred:
                    output.preferred.add(run.sequence_id)
                offset += 1
                continue
            num_sampled = 1 + len(run.sampled_draft)
            accepted = _accepted_tokens(tokens[offset : offset + 1 + len(run.acceptable_draft)], run.draft)
            offset += num_sampled
            if run.state.logprobs is not None:
                output.logprobs[run.sequence_id] = logprobs[logprobs_offset : logprobs_offset + len(accepted)]
                logprobs_offset += num_sampled

            failed = accepted[-1] == NOT_FINITE
            if failed:
                accepted.pop()
            for token in accepted:
                sampler.accept(token)
            output.tokens[run.sequence_id] = accepted
            if sampler.took_preferred:
                output.preferred.add(run.sequence_id)

            num_unused = 1 + len(run.draft) - len(accepted)
            if failed:
                output.errors[run.sequence_id] = sampler.explain_failure(self._logits.shape[1])
            elif num_unused and sampler.allowed and accepted[0] == run.draft[0]:
                remaining.append(LogitRun(run.sequence_id, run.state, run.first_row + 1, run.draft[1:]))
            elif num_unused:
                output.num_rejected[run.sequence_id] = num_unused
        return remaining


class BatchSampler:
    def __init__(
        self,
        ops: Ops,
        exact_logits: Callable[[list[int]], Tensor] | None = None,
        config: SamplingConfig | None = None,
    ) -> None:
        """If the step's logits are estimates, `exact_logits` computes some rows of them again from the whole head."""
        self._ops = ops
        self._exact_logits = exact_logits
        self._on_host = not ops.platform.is_gpu
        self._config = config or SamplingConfig()
        self._reports_processed = self._config.logprobs_mode.startswith("processed")

    def sample(self, step_logits: Tensor, runs: Sequence[LogitRun]) -> SampledBatch:
        """It may change the rows of `step_logits` that it samples."""
        rows, samplers, drafted_from, counts = _rows_of(runs)
        num_alternatives = {index: count for index, count in enumerate(counts) if count is not None}
        logits = step_logits if len(rows) == len(step_logits) else step_logits[upload(rows, self._ops.device)]

        # Raw values are the model's own, so they are taken before the logits are processed.
        if num_alternatives:
            asking = upload(list(num_alternatives), self._ops.device)
            raw = self._exact_logits([rows[i] for i in num_alternatives]) if self._exact_logits else logits[asking]
            if self._exact_logits and (self._reports_processed or self._config.return_sampling_mask):
                logits[asking] = raw  # The token must be sampled from the very values that are reported.
        if self._exact_logits and any(s.has_rules or s.allowed or s.favours_unlikely_tokens for s in samplers):
            self._process_estimates(logits, samplers, rows)
        else:
            process_logits(logits, samplers)

        # Just after a step has flushed a CPU's caches, each call to torch takes some 30 µs. So its tokens are a list.
        settings = [sampler.sampling_row() for sampler in samplers]
        tokens: Tensor | list[int]
        tokens = (
            sample_on_host(logits, settings, drafted_from) if self._on_host else sample(logits, settings, self._ops)
        )

        pending_logprobs = None
        if num_alternatives:
            own_tokens = tokens[asking] if isinstance(tokens, Tensor) else torch.tensor(tokens)[asking]
            own_settings = [settings[index] for index in num_alternatives]
            own_counts = list(num_alternatives.values())
            pending_logprobs = self._report(raw, logits, asking, own_settings, own_tokens, own_counts)
        return SampledBatch(runs, rows, tokens, pending_logprobs, logits)

    def _report(
        self,
        raw: Tensor,
        scores: Tensor,
        asking: Tensor,
        settings: Sequence[SamplingRow],
        tokens: Tensor,
        num_alternatives: Sequence[int],
    ) -> PendingLogprobs:
        """`scores` has every row after biases, penalties and grammars. The rest have only the rows `asking`."""
        reported = raw
        masks = None
        if self._reports_processed or self._config.return_sampling_mask:
            processed = processed_logits(scores[asking], settings, tokens)
            if self._reports_processed:
                reported = processed
            if self._config.return_sampling_mask:
                masks = Masks(processed, list(map(is_filtered, settings)))
        if self._config.logprobs_mode.endswith("logprobs"):
            reported = reported.log_softmax(1)
        return PendingLogprobs(reported, tokens, num_alternatives, masks)

    def _process_estimates(self, logits: Tensor, samplers: Sequence[Sampler], rows: list[int]) -> None:
        """Processes a CPU's logits, of which only the best are exact. A row that picks among the others is redone.

        Most rows under a grammar or a penalty still pick one of the model's favourites, and so cost no second head.
        """
        assert self._exact_logits
        scores = logits.numpy()
        redone = [index for index, sampler in enumerate(samplers) if sampler.favours_unlikely_tokens]
        estimates = {
            index: scores[index].copy()
            for index, sampler in enumerate(samplers)
            if (sampler.has_rules or sampler.allowed) and not sampler.favours_unlikely_tokens
        }
        process_logits(logits, samplers)
        for index, estimate in estimates.items():
            allowed = samplers[index].allowed
            has_choice = allowed is None or allowed.only is None
            if has_choice and np.count_nonzero(estimate > estimate[scores[index].argmax()]) >= NUM_LIKELY_TOKENS:
                redone.append(index)
        if redone:
            exact = self._exact_logits([rows[index] for index in redone])
            process_logits(exact, [samplers[index] for index in redone])
            logits[redone] = exact


class _Rows(NamedTuple):
    """These have a value for each row that is to be sampled."""

    rows: list[int]  # Its place in the step's logits.
    samplers: list[Sampler]
    drafted_from: list[int | None]  # The draft token that it was computed from. It is empty in a step without drafts.
    num_alternatives: list[int | None]  # It is None if the row's log-probabilities are not wanted.


def _rows_of(runs: Sequence[LogitRun]) -> _Rows:
    if not any(run.draft for run in runs):
        first_rows = [run.first_row for run in runs]
        return _Rows(first_rows, [run.state.sampler for run in runs], [], [run.state.logprobs for run in runs])
    found = _Rows([], [], [], [])
    for run in runs:
        sampler = run.state.sampler
        for offset, draft_token in enumerate((None, *run.sampled_draft)):
            if draft_token is not None:
                sampler = sampler.after(draft_token)
            found.rows.append(run.first_row + offset)
            found.samplers.append(sampler)
            found.drafted_from.append(draft_token)
            found.num_alternatives.append(run.state.logprobs)
    return found


def _accepted_tokens(sampled: list[int], draft: Sequence[int]) -> list[int]:
    """A row's token counts only if every draft token before that row is the one that was sampled."""
    count = 1
    while count < len(sampled) and sampled[count - 1] == draft[count - 1]:
        count += 1
    return sampled[:count]
