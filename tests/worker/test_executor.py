"""The executor on steps that are written by hand, against `transformers`."""

import pytest
import torch
import transformers

from fixtures import miniatures
from moonlet import SamplingParams
from moonlet.inputs.chat.guide import Allowed
from moonlet.inputs.prompt import Prompt
from moonlet.scheduler.output import LAST_SAMPLED, Chunk, SchedulerOutput
from moonlet.worker.executor import Executor
from moonlet.worker.rules import TokenRules
from moonlet.worker.sampler import Sampler
from moonlet.worker.sequence_state import SequenceState

PROMPT = list(range(30, 40))
END = len(PROMPT)


def add(executor, id=0, allowed=None, **params):
    params = SamplingParams(**{"temperature": 0} | params)
    sampler = Sampler(params, TokenRules(params), 0, PROMPT)
    sampler.allowed = allowed
    options = {"logprobs": params.logprobs, "prompt_logprobs": params.prompt_logprobs}
    executor.add_sequence(id, SequenceState(Prompt(PROMPT), len(PROMPT), sampler, **options))


def execute(executor, start, tokens, id=0):
    """The chunk is the prompt, or else a token and its draft."""
    num_logits, pages = (len(tokens), []) if start else (1, [2 * id, 2 * id + 1])
    chunk = Chunk(id, start, start + len(tokens), num_logits, tokens, None, id, 2 - len(pages), pages)
    return executor.execute(SchedulerOutput([chunk], num_logits - 1, 0))


def run(executor, start, tokens, id=0):
    step = execute(executor, start, tokens, id)
    executor.sample(step)
    return executor.read(step)


@pytest.fixture
def executor(llama, load_workers):
    return Executor(load_workers(llama))


@pytest.fixture(scope="module")
def text(reference):
    """The greedy output under a repetition penalty."""
    options = {"do_sample": False, "repetition_penalty": 3.0, "min_new_tokens": 8, "max_new_tokens": 8}
    return reference.generate(torch.tensor([PROMPT]), **options)[0, END:].tolist()


def test_one_call_verifies_a_draft_up_to_its_first_wrong_token(executor, text):
    add(executor, repetition_penalty=3)
    assert run(executor, 0, PROMPT).tokens == {0: text[:1]}
    output = run(executor, END, [*text[:3], text[3] + 1, text[4]])
    assert (output.tokens, output.num_rejected, output.partial) == ({0: text[1:4]}, {0: 2}, False)
    output = run(executor, END + 3, text[3:6])
    assert (output.tokens, output.num_rejected) == ({0: text[4:7]}, {})


def test_the_step_after_a_draft_is_executed_before_the_draft_is_read(executor, text):
    executor.overlaps = True
    add(executor, repetition_penalty=3)
    run(executor, 0, PROMPT)
    first = execute(executor, END, [*text[:2], text[2] + 1, text[3]])
    executor.sample(first)
    assert executor.can_overlap(first)
    second = execute(executor, END + 4, [LAST_SAMPLED, text[3]])
    assert executor.read(first).tokens == {0: text[1:3]}
    executor.sample(second)
    assert executor.read(second).tokens == {0: text[3:5]}


def test_under_a_grammar_each_row_of_a_draft_waits_for_its_own_mask(executor):
    executor.overlaps = True
    add(executor, allowed=Allowed(only=50))
    run(executor, 0, PROMPT)
    step = execute(executor, END, [50, 51, 52, 53])
    outputs = []
    for allowed in Allowed(only=51), Allowed(only=52), None:
        executor.set_allowed_tokens(0, allowed)
        executor.sample(step)
        assert allowed is None or not executor.can_overlap(step)
        output = executor.read(step)
        outputs.append((output.tokens, output.num_rejected, output.partial))
    assert outputs == [({0: [51]}, {}, True), ({0: [52]}, {}, True), ({}, {0: 2}, False)]


def test_under_int4_unlikely_tokens_get_their_logits_from_the_whole_head(tmp_path, load_workers, llama):
    """The layers add nothing, so the head is all that quantizing changes. Its int8 form is off by about 0.02."""
    config = transformers.LlamaConfig(**miniatures.DECODER | {"vocab_size": 16384, "tie_word_embeddings": False})
    model = miniatures.randomized(transformers.LlamaForCausalLM(config))
    for name, tensor in model.state_dict().items():
        if "o_proj" in name or "down_proj" in name:
            tensor.zero_()
    model.lm_head.weight.mul_(3)
    model.to(torch.bfloat16).save_pretrained(miniatures.edited(llama, tmp_path))
    wanted = model.float()(torch.tensor([PROMPT])).logits[0].log_softmax(1)
    executor = Executor(load_workers(tmp_path, dtype="auto", quantization="int4", weight_cache=False))
    assert executor.worker.network.decoder.head.refines

    add(executor, prompt_logprobs=0)
    scores = [each.value for each in run(executor, 0, PROMPT).prompt_logprobs[0]]
    assert scores == pytest.approx(wanted[range(END - 1), PROMPT[1:]].tolist(), abs=0.1)

    # In each pair of unlikely tokens the first is better by 0.15, which int4's errors of about 0.3 would often reverse.
    values, ranked = wanted[-1].sort(descending=True)
    for rank in range(4000, 12000, 400):
        better, worse = int(ranked[rank]), int(ranked[values > values[rank] - 0.15][-1])
        mask = (1 << better | 1 << worse).to_bytes(2048, "little")
        for choice in (
            {"allowed_token_ids": [better, worse]},
            {"logit_bias": {better: 50, worse: 50}},
            {"allowed": Allowed(mask=mask)},
        ):
            add(executor, logprobs=0, **choice)
            output = run(executor, 0, PROMPT)
            [logprobs] = output.logprobs[0]
            assert output.tokens == {0: [better]}
            assert logprobs.value == pytest.approx(float(values[rank]), abs=0.1) and abs(logprobs.rank - rank) < 250


def test_a_sequence_whose_step_has_failed_is_left_out_of_the_next(executor, monkeypatch):
    def run_out_of_memory(*arguments):
        raise torch.OutOfMemoryError

    add(executor)
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(executor.worker.runner, "run", run_out_of_memory)
        execute(executor, 0, PROMPT)
    assert execute(executor, END, [40]).model_input is None
