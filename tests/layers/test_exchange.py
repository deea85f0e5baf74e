"""Engines that share their experts, each on a thread, against `transformers`."""

import threading
import time
from types import SimpleNamespace

import pytest
import torch
import transformers

from fixtures import eagle, kimi
from fixtures.card import Pretend, plain
from fixtures.drafts import NO_DRAFTS, widest  # noqa: F401
from fixtures.miniatures import DECODER, _save
from fixtures.oracle import assert_matches, greedy
from fixtures.replies import generate_reply
from moonlet import LLM
from moonlet.distributed.group import Group
from moonlet.distributed.lockstep import Lockstep
from moonlet.engine.loop import EngineLoop
from moonlet.kernels.gpu.stream import Stream
from moonlet.loading.model_spec import ModelSpec

SHARED = {"data_parallel_size": 2, "enable_expert_parallel": True, "dtype": "float32"}
PROMPTS = [[*range(30 + n, 30 + n + length)] for n, length in enumerate([40, 3, 17, 1, 9])]


@pytest.fixture(autouse=True)
def on_threads(monkeypatch):
    class OnThread(EngineLoop):
        responsive = True

        def __init__(self, front, name):
            self._front = front
            self.abort = self.close = self.begin_shutdown = lambda *reason: None  # a failure to load ends it

        def load(self, settings, process):
            super().__init__(ModelSpec.of(settings), self._front, process)
            del self.abort, self.close, self.begin_shutdown
            return self

        def begin_shutdown(self):
            threading.Thread(target=self.close).start()

    monkeypatch.setattr("moonlet.engine.data_parallel.router.EngineProcess", OnThread)


@pytest.fixture
def rounds(monkeypatch):
    """Each engine's rows in every step, once for each engine."""
    seen, vote = [], Lockstep.round

    def noted(*arguments):
        votes = vote(*arguments)
        seen.append([each.rows for each in votes])
        return votes

    monkeypatch.setattr(Lockstep, "round", noted)
    return seen


def together(llm, prompts, params):
    """They are submitted in turn, and run at once."""
    outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    return [
        SimpleNamespace(
            prompt_token_ids=output.prompt_token_ids,
            token_ids=reply.token_ids,
            logprobs=[
                SimpleNamespace(value=at[token].logprob)
                for token, at in zip(reply.token_ids, reply.logprobs, strict=True)
            ],
        )
        for output in outputs
        for reply in output.outputs
    ]


@pytest.mark.parametrize(("engines", "settings"), [(2, {}), (3, {"max_num_batched_tokens": 8, "enforce_eager": True})])
def test_idle_and_uneven_engines_and_their_rest(kimi_k2, engines, settings, rounds):
    with LLM(kimi_k2, **SHARED | {"data_parallel_size": engines}, **settings) as llm:
        replies = [generate_reply(llm, prompt, greedy()) for prompt in PROMPTS[1:4]]
        assert all(sum(map(bool, rows)) <= 1 for rows in rounds) and all(map(any, zip(*rounds, strict=True)))
        replies += together(llm, PROMPTS, [greedy(10 + 9 * n) for n in range(5)])
        assert any(len({*rows} - {0}) > 1 for rows in rounds)
        while [0] * engines * engines != [count for rows in rounds[-engines:] for count in rows]:
            time.sleep(0.01)
        count = len(rounds)
        time.sleep(0.2)
        assert len(rounds) == count
    for reply in replies:
        assert_matches(reply, kimi.oracle(kimi_k2))


@pytest.mark.usefixtures("widest")
def test_each_engine_has_a_draft_of_its_own(granite, tmp_path):
    oracle = transformers.GraniteMoeForCausalLM.from_pretrained(granite, dtype="float32")
    draft = eagle.Draft(oracle).save(tmp_path, eagle_aux_hidden_state_layer_ids=[0, 1, 2])
    with LLM(granite, **SHARED, speculative_config=draft) as llm:
        replies = together(llm, PROMPTS, greedy(12))
        assert all(stats.drafts.verified[0] for _, stats in llm._engine.cores)
    for reply in replies:
        assert_matches(reply, oracle)


@pytest.mark.slow
def test_on_gpus_all_replay_the_same_graph_or_none(tmp_path, monkeypatch):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.GraniteMoeConfig(**DECODER | sizes, num_local_experts=4, num_experts_per_tok=1)
    model = _save(transformers.GraniteMoeForCausalLM(config), tmp_path)  # the interpreter is slow
    cards, interpreter, run, exchange = {}, threading.Lock(), Stream.run, Group.all_to_all

    def card(kernels, precision, *_):
        ops = cards[threading.get_ident()] = Pretend(precision)
        for op in "embed", "linear", "route", "norm", "cos_sin", "store", "sample":
            ops.fall_back(op)
        return ops

    def all_to_all(group, tensor, sent, received):
        """As NCCL's: in a graph it is only recorded, with its sizes."""
        arrived, graph = tensor.new_empty((sum(received), tensor.shape[1])), cards[threading.get_ident()].driver.graph

        def call():
            with torch._C.DisableTorchFunction():
                plain(arrived).copy_(exchange(group, plain(tensor), sent, received))

        call() if graph is None else graph.append(call)
        return arrived

    def in_turn(stream, task):
        with interpreter:
            run(stream, task)

    monkeypatch.setattr("moonlet.loading.load.choose_backend", card)
    monkeypatch.setattr(Group, "all_to_all", all_to_all)
    monkeypatch.setattr(Stream, "run", in_turn)
    with LLM(model, **SHARED, kernels="triton", max_num_seqs=2, max_model_len=32, speculative_config=NO_DRAFTS) as llm:
        drivers = [ops.driver for ops in cards.values()]
        compiled, waits = [set(driver.compiled) for driver in drivers], [len(driver.waits) for driver in drivers]
        replies = together(llm, [PROMPTS[1], PROMPTS[3], PROMPTS[3]], [greedy(3), greedy(2), greedy(2)])
    assert drivers[0].replays == drivers[1].replays > 0
    assert [driver.compiled for driver in drivers] == compiled and [len(driver.waits) for driver in drivers] == waits
    for reply in replies:
        assert_matches(reply, transformers.GraniteMoeForCausalLM.from_pretrained(model, dtype="float32"))


def test_a_model_without_experts_shares_its_mlps(llama):
    with LLM(llama, **SHARED) as llm:
        replies = [generate_reply(llm, PROMPTS[0], greedy()), *together(llm, PROMPTS, greedy())]
    oracle = transformers.AutoModelForCausalLM.from_pretrained(llama, dtype="float32")
    for reply in replies:
        assert_matches(reply, oracle)
