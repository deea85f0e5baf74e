import gc
import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from fixtures import families, hybrids, miniatures
from fixtures.adapters import ATTENTION, STACKED_EXPERTS, adapted, base_model, lora_request
from fixtures.collector import quick_collections  # noqa: F401
from fixtures.oracle import assert_matches, greedy
from fixtures.waiting import eventually
from moonlet import LLM, EngineError, LoadError, RequestError
from moonlet.inputs.chat.events import fold
from moonlet.inputs.prompt import Prompt

PROMPT = list(range(30, 70))


def answer(llm, prompt=PROMPT, **options):
    return llm.generate(prompt, greedy(4), **options)[0].outputs[0].reply


def started(llm, tokens=1500):
    """Returns the events of a long reply, and those up to its first token."""
    engine = llm._engine
    events = engine.replies([engine.request(Prompt(PROMPT), greedy(tokens))]).events()
    return events, [next(events), next(events)]


@pytest.fixture(scope="module")
def trained(granite, tmp_path_factory):
    """A folder with other weights as a trainer saves them, in float32 and with stacked experts, and their model."""
    folder = tmp_path_factory.mktemp("trained")
    model = miniatures.randomized(base_model(granite), seed=1)
    model.save_pretrained(folder, save_original_format=False)
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(granite / name, folder)
    return folder, model


@pytest.fixture
def model(granite):
    with LLM(granite, dtype="float32") as llm:
        yield llm


@pytest.fixture(scope="module")
def unchanged_model(granite):
    """It is for the tests that leave its weights as they are."""
    with LLM(granite, dtype="float32") as llm:
        yield llm


def test_an_update_gives_the_answers_of_a_fresh_engine_and_outdates_every_cache(granite, trained, tmp_path):
    folder, _ = trained
    with LLM(folder, quantization="int4") as fresh:
        wanted = answer(fresh)
    with LLM(granite, quantization="int4", prefix_cache_dir=tmp_path) as llm:
        before = answer(llm)
        llm.update_weights(folder)
        assert answer(llm) == wanted != before
        assert answer(llm).usage.cached_tokens == 32
    with LLM(granite, quantization="int4", prefix_cache_dir=tmp_path) as llm:
        assert answer(llm).logprobs == before.logprobs


def test_named_tensors_replace_only_their_own_weights_and_adapters_stay(granite, trained, tmp_path):
    folder, other = trained
    oracle = adapted(base_model(granite), tmp_path, target_modules=ATTENTION)
    with LLM(granite, dtype="float32", enable_lora=True) as llm:
        answer(llm, lora_request=lora_request(tmp_path))
        for part in "experts", "norm":
            tensors = {name: tensor for name, tensor in other.state_dict().items() if part in name}
            llm.update_weights(tensors.items())
            assert not oracle.get_base_model().load_state_dict(tensors, strict=False).unexpected_keys
            assert_matches(answer(llm, lora_request=lora_request(tmp_path)), oracle, tolerance=1e-4)
        llm.update_weights(other.state_dict(), "last")
        assert_matches(answer(llm), other, tolerance=1e-4)
        assert llm.get_weight_version() == "last"

        # This adapter names the new weights as its base, and has a copy of their embedding.
        later = adapted(base_model(folder), tmp_path / "later", target_modules=["embed_tokens"])
        assert_matches(answer(llm, lora_request=lora_request(tmp_path / "later")), later, tolerance=1e-4)


@pytest.mark.parametrize("stores_both", [True, False])
def test_a_tied_head_that_the_checkpoint_stores_apart_follows_its_embedding(granite, tmp_path, stores_both):
    oracle = base_model(granite)
    tensors = load_file(granite / "model.safetensors")
    assert oracle.config.tie_word_embeddings
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    if not stores_both:
        del tensors["model.embed_tokens.weight"]
    save_file(tensors, shutil.copytree(granite, tmp_path / "twice") / "model.safetensors")
    with LLM(tmp_path / "twice", dtype="float32") as llm:
        with torch.no_grad():
            oracle.lm_head.weight.copy_(oracle.lm_head.weight.flip(0))
        llm.update_weights(oracle.state_dict())
        assert_matches(answer(llm), oracle, tolerance=1e-4)


def test_the_last_update_of_a_tensor_counts_under_any_of_its_names(model, granite):
    oracle = base_model(granite)
    norm = oracle.model.norm.weight.data
    model.update_weights({"_orig_mod.model.norm.weight": norm * 2})
    model.update_weights({"model.norm.weight": norm.mul_(3)})
    assert_matches(answer(model), oracle, tolerance=1e-4)


def test_a_trainers_floats_replace_packed_matrices(tmp_path):
    folder = families.gpt_oss_mxfp4(tmp_path / "packed", tmp_path / "unpacked")
    oracle = miniatures.randomized(families.oracle(tmp_path / "unpacked"), seed=1)
    with LLM(folder, dtype="float32") as llm:
        llm.update_weights(oracle.state_dict())
        assert_matches(answer(llm), oracle)


def test_an_engine_whose_cache_cannot_come_back_says_that_it_sleeps(model, trained, monkeypatch):
    def out_of_memory(*arguments):
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(EngineError, match="sleeps until"):
        patch.setattr("moonlet.worker.worker.StateCache", out_of_memory)
        model.update_weights(trained[0])
    assert model.is_sleeping()
    model.wake_up()
    assert_matches(answer(model), trained[1], tolerance=1e-4)


def test_a_faulty_update_changes_nothing(unchanged_model, trained, tmp_path):
    model = unchanged_model
    folder, _ = trained
    tensors = load_file(folder / "model.safetensors")
    norm = "model.norm.weight"
    before = answer(model)

    def refused(message, weights):
        with pytest.raises(LoadError, match=message):
            model.update_weights(weights)

    (tmp_path / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9])
    refused("cut off", tmp_path)
    save_file({name: tensor for name, tensor in tensors.items() if name != norm}, tmp_path / "model.safetensors")
    refused(f"lacks {norm}", tmp_path)
    refused(f"{norm} holds numbers that are not finite", {norm: tensors[norm] / 0})
    refused(f"{norm} has shape", {norm: tensors[norm][1:]})
    refused("holds model.unknown.weight", {"model.unknown.weight": tensors[norm]})
    refused("logits_scaling is 5", miniatures.edited(folder, tmp_path / "other", logits_scaling=5))
    longer = miniatures.edited(folder, tmp_path / "longer", rope_scaling={"type": "linear", "factor": 2})
    refused("scaling of positions is linear", longer)
    for missing in tmp_path / "missing", "x" * 300, "~nobody-at-all/weights":
        refused("no folder", missing)

    after = answer(model)
    assert (after.logprobs, after.usage.cached_tokens, model.get_weight_version()) == (before.logprobs, 32, "default")


def test_a_reply_that_is_kept_goes_on_under_the_new_weights(model, trained):
    folder, other = trained
    events, seen = started(model, 300)
    model.update_weights(folder, "new")
    seen += events
    old, new = seen[-1].weight_versions
    assert (old.version, old.start, new.version, new.start, new.end) == ("default", 0, "new", old.end, 300)
    reply = fold(seen)
    fresh = answer(model, PROMPT + reply.token_ids[: new.start])
    assert fresh.logprobs == reply.logprobs[new.start : new.start + 4]
    assert_matches(fresh, other, tolerance=1e-4)


@pytest.mark.parametrize(("mode", "reason"), [("abort", "abort"), ("wait", "length"), ("keep", "length")])
def test_a_pause_ends_finishes_or_freezes_what_runs_and_holds_back_the_rest(unchanged_model, mode, reason):
    model = unchanged_model
    control = model._engine.control
    events, seen = started(model, 400)
    control.pause(mode)
    with ThreadPoolExecutor() as pool:
        late = pool.submit(answer, model)
        frozen = 1 if mode == "keep" else 0
        eventually(lambda: model._engine.outputs.stats.waiting == 1 + frozen)
        assert control.is_paused and not late.done()
        control.resume()
        assert late.result().finish_reason == "length"
    reply = fold([*seen, *events])
    assert reply.finish_reason == reason
    assert (len(reply.token_ids) == 400) == (mode != "abort")


def test_sleep_returns_the_memory_and_loses_nothing(granite, tmp_path):
    """The weights are dummy ones, so nothing could be read again from the checkpoint."""
    folder = miniatures.edited(granite, tmp_path, hidden_size=512, intermediate_size=1024, num_key_value_heads=4)
    with LLM(folder, load_format="dummy", dtype="float32", max_num_batched_tokens=64) as llm:
        before = answer(llm)
        weights = llm._engine.client.core.loaded.workers.worker.weights.needs.resident_bytes
        gc.collect()
        awake = psutil.Process().memory_info().rss
        llm.sleep()
        assert awake - psutil.Process().memory_info().rss > 0.9 * weights
        with pytest.raises(RequestError, match="asleep"):
            llm._engine.control.resume()
        llm.wake_up(["kv_cache"])
        assert llm.is_sleeping()
        llm.wake_up(["weights"])
        assert not llm.is_sleeping()
        assert answer(llm) == before


def test_a_hybrid_keeps_drafting_after_an_update_that_lacks_its_mtp_head(tmp_path):
    plain = hybrids.text(tmp_path / "plain")
    other = miniatures.randomized(base_model(plain), seed=1)
    other.save_pretrained(tmp_path / "trained")
    oracle = adapted(other, tmp_path / "lora", target_modules=["in_proj_qkv", "q_proj"])
    with_head = hybrids.with_mtp_head(plain, tmp_path / "with_head")
    with LLM(with_head, dtype="float32", enable_lora=True, prefix_cache_dir=tmp_path / "pages") as llm:
        answer(llm, lora_request=lora_request(tmp_path / "lora"))
        events, seen = started(llm, 60)
        llm.sleep(mode="keep")
        llm.update_weights(tmp_path / "trained")
        llm.wake_up()
        assert len(fold([*seen, *events]).token_ids) == 60
        assert llm._engine.client.core.loaded.network.draft
        assert_matches(answer(llm), other)
        assert_matches(answer(llm, lora_request=lora_request(tmp_path / "lora")), oracle)

        llm.sleep()
        llm.wake_up()
        from_disk = answer(llm)
        assert from_disk.usage.cached_tokens
        assert_matches(from_disk, other)

        shutil.copy(tmp_path / "trained" / "model.safetensors", with_head)
        with pytest.raises(LoadError, match="lack the MTP head"):
            llm.update_weights(with_head)


def test_tensor_parallel_ranks_take_an_update_while_asleep_and_keep_their_adapters(granite, trained, tmp_path):
    folder, other = trained
    targets = {"target_modules": [*ATTENTION, "embed_tokens", "lm_head"], "target_parameters": STACKED_EXPERTS}
    before = adapted(base_model(granite), tmp_path, **targets)
    after = adapted(other, tmp_path / "same", **targets)
    with LLM(granite, dtype="float32", tensor_parallel_size=2, enable_lora=True) as llm:
        assert_matches(answer(llm, lora_request=lora_request(tmp_path)), before, tolerance=1e-4)
        llm.sleep(level=2)
        llm.update_weights(folder)
        llm.wake_up()
        assert_matches(answer(llm), other, tolerance=1e-4)
        assert_matches(answer(llm, lora_request=lora_request(tmp_path)), after, tolerance=1e-4)


def test_a_replica_that_starts_again_catches_up(granite, trained, tmp_path):
    folder, other = trained
    oracle = adapted(other, tmp_path, target_modules=ATTENTION)
    with LLM(granite, dtype="float32", data_parallel_size=2, enable_lora=True) as llm:
        lora = lora_request(tmp_path)
        answer(llm, lora_request=lora)
        llm.update_weights(folder)
        router = llm._engine.client
        first = router.clients[0]
        first.child.close(0)
        eventually(lambda: router.clients[0] is not first)
        eventually(lambda: len(router._loads) == 2, seconds=120)
        prompts = [PROMPT[start:] for start in range(4)]
        for output in llm.generate(prompts, greedy(20), lora_request=lora, use_tqdm=False):
            assert_matches(output.outputs[0].reply, oracle, tolerance=1e-4)
        assert len(router._loads) == 2
