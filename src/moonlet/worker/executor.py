"""Carries out the scheduler's steps on the workers, and turns their logits into a `ModelOutput`. It runs on rank 0.

A step takes three calls: `execute` queues the model, `sample` queues the sampling, and `read` waits for the tokens. A
GPU executes the next step before it reads this one. A pipeline executes several steps before it samples the first.
"""

from collections.abc import Set
from itertools import islice

from moonlet.common.errors import EngineError
from moonlet.config.requests import SamplingConfig
from moonlet.inputs.chat.guide import Allowed
from moonlet.kernels.transfer import upload
from moonlet.scheduler.output import PROPOSED, ModelOutput, SchedulerOutput
from moonlet.worker.batch_sampler import BatchSampler, LogitRun, SampledBatch
from moonlet.worker.draft_runner import DraftRunner
from moonlet.worker.logprobs import PendingLogprobs
from moonlet.worker.ranks import WorkerGroup
from moonlet.worker.sequence_state import SequenceState
from moonlet.worker.step_builder import PendingStep, StepBuilder
from moonlet.worker.worker import Worker

_SCORED_AT_ONCE = 64  # The logits of this many prompt positions are held together.


class Executor:
    def __init__(self, workers: WorkerGroup, sampling: SamplingConfig | None = None) -> None:
        self._sampling = sampling or SamplingConfig()
        self.workers = workers
        self.worker = workers.worker
        self.sequences: dict[int, SequenceState] = {}
        self.draft = DraftRunner(workers) if self.worker.draft else None
        self.builder = StepBuilder(workers, self.sequences, self.draft)
        self.max_steps_in_flight = self.worker.rank.pp_size
        self._reports_routing = self.worker.network.decoder.routing_log is not None
        # Routed experts are read from the cache, which a later step could have written to.
        self.overlaps = self.worker.ops.platform.gpu_kernels and not self._reports_routing

        head = self.worker.network.decoder.head
        exact_logits = workers.exact_logits if head and head.refines else None
        self._sampler = BatchSampler(self.worker.ops, exact_logits, self._sampling)
        self._last_sampled: SampledBatch | None = None

    def renewed(self) -> "Executor":
        """Returns an executor of the same sequences, for workers that have a new cache and maybe new weights."""
        other = Executor(self.workers, self._sampling)
        for sequence_id, state in self.sequences.items():
            state.media.outputs = {}
            other.add_sequence(sequence_id, state)
        return other

    def add_sequence(self, sequence_id: int, state: SequenceState) -> None:
        self.sequences[sequence_id] = state

    def remove_sequence(self, sequence_id: int) -> None:
        self.sequences.pop(sequence_id, None)

    def set_allowed_tokens(self, sequence_id: int, allowed: Allowed | None) -> None:
        """Sets what a sequence's grammar allows next. None pauses the sequence until the grammar has an answer."""
        if state := self.sequences.get(sequence_id):
            state.paused = allowed is None
            state.sampler.allowed = allowed

    def execute(self, scheduled: SchedulerOutput) -> PendingStep:
        try:
            return self._execute(scheduled)
        except Exception:
            # The step's new pages may not have reached the page table, and the next step may be executed before this
            # failure is read. These sequences would then write to the pages of whichever had their rows before.
            for chunk in scheduled.chunks:
                self.sequences[chunk.sequence_id].failed = True
            raise

    def _execute(self, scheduled: SchedulerOutput) -> PendingStep:
        step = self.builder.build(scheduled, self._last_sampled)
        model_input = step.model_input
        if model_input is None:
            return step
        if self.worker.rank.engines:
            self.workers.announce_step(model_input.num_rows, self.worker.runner.mode_of(model_input))
        self.worker.device_inputs = step.device_inputs
        self.workers.broadcast(Worker.execute, model_input)
        if self.worker.failures:
            step.wait_for_read_failures = self.workers.gather_later(Worker.read_failures)
        if self.worker.network.speech:
            self._note_media_slots(step)
        return step

    def sample(self, step: PendingStep) -> None:
        """Steps are sampled in order, each after the one before has been read.

        If `read` has given a partial output, another call samples the rows that are left.
        """
        if step.model_input is None:
            return
        if step.forward_output is None:
            self._finish_forward(step)
        assert step.forward_output
        runs = []
        for run in step.unsampled:
            if run.state.paused:
                step.output.num_rejected[run.sequence_id] = 1 + len(run.draft)
            elif run.sequence_id in self.sequences:
                runs.append(run)
        step.unsampled = []
        if runs:
            step.unread = self._last_sampled = self._sampler.sample(step.forward_output.logits, runs)
            step.sampled.append(step.unread)
        if self.draft and not _may_go_on(step):
            self._run_draft_model(step)

    def sampled_ids(self, step: PendingStep) -> Set[int]:
        """Returns the sequences that the last call of `sample` gives a token to."""
        return {run.sequence_id for run in step.unread.runs} if step.unread else frozenset()

    def can_overlap(self, step: PendingStep) -> bool:
        """Whether the next step may be executed before this sampled one is read."""
        if not self.overlaps or _may_go_on(step):
            return False
        # The later stages of a pipeline do not learn how many draft tokens were rejected.
        return self.max_steps_in_flight == 1 or not (step.unread and any(run.draft for run in step.unread.runs))

    def read(self, step: PendingStep) -> ModelOutput:
        output = step.output
        if step.unread:
            draft_model_waits = self.draft and _may_go_on(step)
            step.unsampled = step.unread.read(output)
            step.unread = self._last_sampled = None
            if self._reports_routing:
                self._read_routed_experts(step, output)
            if step.unsampled:
                output.partial = True
                step.output = ModelOutput()
            elif draft_model_waits:
                self._run_draft_model(step)
        return output

    def _read_routed_experts(self, step: PendingStep, output: ModelOutput) -> None:
        """They come from the cache, so a prefix hit has them too. A sequence's last token has not been routed yet."""
        for chunk in step.chunks:
            state = self.sequences.get(chunk.sequence_id)
            if state and output.tokens.get(chunk.sequence_id):
                positions = range(state.num_routed_tokens, state.num_prompt_tokens + state.sampler.length - 1)
                slots = self.worker.runner.page_table.sequence_slots(chunk.row, positions)
                output.routed_experts[chunk.sequence_id] = self.worker.routed_experts(slots)
                state.num_routed_tokens = positions.stop

    def _finish_forward(self, step: PendingStep) -> None:
        step.forward_output = self.workers.on_first_stage(Worker.finish)
        if step.wait_for_read_failures:
            for failures in step.wait_for_read_failures():
                if failures:
                    raise EngineError(failures[0])
        if step.scoring:
            self._score_prompts(step)
        for sequence_id, slots in step.media_slots.items():
            step.output.media_states[sequence_id] = self.worker.media_states(slots)

        proposed = iter(step.proposed.lists()[0] if step.proposed else ())
        row = 0
        for chunk in step.chunks:
            draft = chunk.tokens[1:] if chunk.num_logits > 1 else ()
            if draft and draft[0] == PROPOSED:
                draft = list(islice(proposed, len(draft)))
            state = self.sequences.get(chunk.sequence_id)
            if chunk.num_logits and state and not state.failed:
                step.unsampled.append(LogitRun(chunk.sequence_id, state, row, draft))
            row += chunk.num_logits

    def _score_prompts(self, step: PendingStep) -> None:
        assert step.model_input
        num_logits = sum(step.model_input.num_logits)
        for sequence_id, first_index, all_tokens in step.scoring:
            state = self.sequences.get(sequence_id)
            if state is None:
                continue
            results = step.output.prompt_logprobs[sequence_id] = []
            for start in range(0, len(all_tokens), _SCORED_AT_ONCE):
                tokens = all_tokens[start : start + _SCORED_AT_ONCE]
                first = num_logits + first_index + start
                logprobs = self.workers.exact_logits(list(range(first, first + len(tokens)))).log_softmax(1)
                num_alternatives = [state.prompt_logprobs or 0] * len(tokens)
                results += PendingLogprobs(logprobs, upload(tokens, logprobs.device), num_alternatives).read()

    def _note_media_slots(self, step: PendingStep) -> None:
        """The page table may have changed by the time that the step is sampled, so the slots are looked up now."""
        for chunk in step.chunks:
            state = self.sequences[chunk.sequence_id]
            if state.wants_media_states and chunk.stop == state.num_prompt_tokens:
                # Where only the start of a prompt is computed, the talker keeps no more than that part either.
                spans = state.media.spans
                positions = [min(index, chunk.stop - 1) for span in spans for index in range(span.start, span.stop)]
                step.media_slots[chunk.sequence_id] = self.worker.runner.page_table.sequence_slots(chunk.row, positions)

    def _run_draft_model(self, step: PendingStep) -> None:
        assert self.draft and step.model_input and step.forward_output
        aux_hidden_states = step.forward_output.aux_hidden_states
        self.draft.follow(step.chunks, step.model_input, step.device_inputs, aux_hidden_states, step.sampled)


def _may_go_on(step: PendingStep) -> bool:
    """Whether a sequence with a grammar has draft tokens that the last call of `sample` has not reached."""
    return step.unread is not None and any(run.draft and not run.sampled_draft for run in step.unread.runs)
