"""After a restart a cache is blank, so a page that came back wrong in any bit would change the reply."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from fixtures import eagle
from fixtures.drafts import NO_DRAFTS, widest  # noqa: F401
from fixtures.oracle import greedy
from fixtures.replies import chat_reply, generate_reply
from fixtures.samples import image_part, media_part, picture, sound_file, tone, user
from fixtures.waiting import eventually
from moonlet import LLM
from moonlet.models.eagle3 import Eagle3
from moonlet.worker.tiers.disk import DiskTier

HISTORY = list(range(30, 130))  # six pages, and four tokens


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr("moonlet.worker.tiers.offload._BATCH_BYTES", 20_000)


def said(reply):
    return reply.token_ids, [each.value for each in reply.logprobs], reply.audio


def files(folder):
    """The start of a history first."""
    return sorted(folder.glob("*/*.page"), key=lambda path: -path.stat().st_mtime_ns)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("granite", {}),
        ("kimi_k2", {}),
        ("kimi_vl", {"kernels": "reference", "max_num_batched_tokens": 24, "speculative_config": NO_DRAFTS}),
    ],
)
def test_a_history_outlives_a_restart(name, settings, request, tmp_path):
    def ask(llm, seed=0):
        pictures = [image_part(picture(112, 112, seed))] * (name != "granite")
        return chat_reply(llm, user(*pictures, "Tell me a long story. " * 5), greedy(20))

    model = request.getfixturevalue(name)
    with LLM(model, **settings) as llm:
        computed, from_memory = ask(llm), ask(llm)
    with LLM(model, prefix_cache_dir=tmp_path, **settings) as llm:
        assert said(ask(llm)) == said(computed)
    with LLM(model, prefix_cache_dir=tmp_path, **settings) as llm:
        from_disk, other = ask(llm), ask(llm, seed=1)
    assert said(from_disk) == said(from_memory) and from_disk.token_ids == computed.token_ids
    assert from_disk.usage.cached_tokens == (len(computed.prompt_token_ids) - 1) // 16 * 16 > 32
    assert name == "granite" or other.usage.cached_tokens <= 16


def test_a_reply_is_kept_too_and_a_damaged_page_is_computed_again(llama, tmp_path):
    def restarted(prompt):
        with LLM(llama, prefix_cache_dir=tmp_path) as llm:
            return generate_reply(llm, prompt, greedy(40))

    longer = HISTORY + restarted(HISTORY).token_ids
    wanted = restarted(longer)
    (damaged := files(tmp_path)[3]).write_bytes(damaged.read_bytes()[::-1])
    replies = [wanted, restarted(longer), restarted(longer)]
    assert [reply.usage.cached_tokens for reply in replies] == [128, 48, 128]
    assert said(replies[1]) == said(replies[2]) == said(wanted)


def test_speech_finds_the_states_of_its_media_and_the_talkers_pages(omni, tmp_path):
    messages = user(image_part(picture(64, 64)), media_part("audio", sound_file(tone(2))), "Say it. " * 9)

    def restarted():
        with LLM(omni, prefix_cache_dir=tmp_path) as llm:
            reply, outputs = chat_reply(llm, messages, greedy(4), voice=""), llm._engine.outputs
        return reply, outputs.stats.offloaded["disk"]

    first, (_, stored) = restarted()
    names = {path.name.partition("-")[0] for path in files(tmp_path)}
    second, (loaded, stored_again) = restarted()
    for path in files(tmp_path):
        if len(path.stem.partition("-")[2]) > 64:  # the talker numbers its keys. It now reads the states again
            path.unlink()
    third, (fewer, _) = restarted()
    assert said(first) == said(second) == said(third) and third.usage.cached_tokens > 32
    assert len(names) == 2 and fewer < loaded <= stored and stored_again == 0


@pytest.mark.usefixtures("widest")
def test_a_draft_finds_its_own_pages(llama, tmp_path, monkeypatch):
    """Wrong ones would change no token, so this looks at the states that it proposes from."""

    def states(llm):
        seen.clear()
        assert generate_reply(llm, HISTORY, greedy(4)).usage.cached_tokens == 96
        return seen.copy()

    seen, propose = [], Eagle3.propose
    monkeypatch.setattr(Eagle3, "propose", lambda draft, rows: seen.append(rows.tolist()) or propose(draft, rows))
    draft = eagle.Draft(transformers.LlamaForCausalLM.from_pretrained(llama, dtype=torch.float32))
    config = draft.save(tmp_path, eagle_aux_hidden_state_layer_ids=[0, 1, 2])
    with LLM(llama, speculative_config=config, prefix_cache_dir=tmp_path / "cache") as llm:
        llm.generate(HISTORY, greedy(1))
        from_memory = states(llm)
    with LLM(llama, speculative_config=config, prefix_cache_dir=tmp_path / "cache") as llm:
        assert states(llm) == from_memory != []


def test_a_crowd_in_a_small_cache_is_preempted_and_says_the_same(llama, tmp_path):
    def crowd(llm):
        with ThreadPoolExecutor(6) as pool:
            return list(pool.map(lambda n: said(generate_reply(llm, [40 + n] * 40, greedy(60))), range(6)))

    with LLM(llama) as llm:
        wanted, token_bytes = crowd(llm), llm._engine.memory.token_bytes
    with LLM(llama, prefix_cache_dir=tmp_path, kv_cache_memory_bytes=160 * token_bytes) as llm:
        assert crowd(llm) == crowd(llm) == wanted
        assert llm._engine.outputs.stats.preemptions and llm._engine.outputs.stats.offloaded["disk"][0]


def test_a_slow_disk_holds_up_only_the_request_that_waits_for_it(llama, tmp_path, monkeypatch):
    def slow(tier, label, out):
        reading.set()
        assert answered.wait(60)
        return False

    reading, answered = threading.Event(), threading.Event()
    monkeypatch.setattr(DiskTier, "read", slow)
    with LLM(llama, prefix_cache_dir=tmp_path) as llm, ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(generate_reply, llm, HISTORY, greedy(2))
        assert reading.wait(60) and len(generate_reply(llm, [40], greedy(40)).token_ids) == 40
        answered.set()
        assert len(waiting.result().token_ids) == 2


@pytest.mark.slow
@pytest.mark.parametrize(("name", "tensor", "stages", "shares"), [("granite", 2, 2, 4), ("kimi_k2", 3, 1, 1)])
def test_ranks_take_only_the_pages_that_all_of_them_have(name, tensor, stages, shares, request, tmp_path):
    def afresh(external=False):
        llm._engine.reset_prefix_cache(external)
        llm.generate(HISTORY[::-1], greedy(4))  # it overwrites the pages that were just freed
        llm._engine.reset_prefix_cache()
        return generate_reply(llm, HISTORY, greedy(4))

    model, sizes = request.getfixturevalue(name), {"tensor_parallel_size": tensor, "pipeline_parallel_size": stages}
    with LLM(model, prefix_cache_dir=tmp_path, dtype="float32", **sizes) as llm:
        replies = [generate_reply(llm, HISTORY, greedy(4))]
        eventually(lambda: len(files(tmp_path)) == 6 * shares)
        fifth = files(tmp_path)[4 * shares]  # of one rank
        replies.append(afresh())
        fifth.unlink()
        replies += [afresh(), afresh(external=True)]
    assert [reply.usage.cached_tokens for reply in replies] == [0, 96, 64, 0]
    for reply in replies:  # the order of a sum over three ranks depends on its size
        assert reply.token_ids == replies[0].token_ids and said(reply)[1] == pytest.approx(
            said(replies[0])[1], abs=1e-4
        )
