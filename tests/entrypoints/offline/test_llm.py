import gc
import pickle
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from fixtures.miniatures import edited
from fixtures.oracle import greedy
from fixtures.replies import chat_reply, generate_reply
from fixtures.samples import encoded, image_part, picture, user
from moonlet import (
    LLM,
    EngineError,
    Finish,
    LoadError,
    LoRARequest,
    RequestError,
    RequestOutput,
    SamplingParams,
    Start,
    Text,
    TextPrompt,
    Token,
    TokensPrompt,
)
from moonlet.models.family import Network
from moonlet.sampling_params import StructuredOutputsParams
from moonlet.scheduler.scheduler import Scheduler

PROMPTS = [list(range(30 + n, 60 + 7 * n)) for n in range(8)]


def idle_pool(llm):
    """The page pool, once the engine has dealt with everything sent so far."""
    llm.generate([40], greedy(1))
    return llm._engine.client.core.text.scheduler.cache.pool


def test_a_stream_adds_up_to_the_reply(llm):
    params = SamplingParams(max_tokens=20, seed=3, ignore_eos=True)
    start, *body, finish = llm.stream("Hello", params)
    reply = chat_reply(llm, [{"role": "user", "content": "Hello"}], params)
    assert isinstance(start, Start) and isinstance(finish, Finish) and finish.reason == "length"
    assert "".join(event.text for event in body if isinstance(event, Text)) == reply.text != ""
    assert [event.id for event in body if isinstance(event, Token)] == reply.token_ids


def test_generate_takes_text_with_control_tokens(llm):
    reply = chat_reply(llm, "Hello", greedy())
    assert generate_reply(llm, "<|turn|>user\nHello<|end|><|turn|>assistant\n", greedy()).token_ids == reply.token_ids


def test_every_way_to_give_an_image_gives_the_same_answer(llm, tmp_path):
    image, path = picture(50, 40), tmp_path / "photo.png"
    image.save(path)
    parts = [
        {"type": "image", "image": image},
        {"type": "image", "url": str(path)},
        {"type": "image", "path": path},
        {"type": "image", "image": encoded(image)},
        {"type": "image_url", "image_url": path.as_uri()},
    ]
    wanted = chat_reply(llm, user(image_part(image), "What?"), greedy()).logprobs
    assert all(chat_reply(llm, user(part, "What?"), greedy()).logprobs == wanted for part in parts)


def test_caches_tell_pictures_apart(smolvlm):
    with LLM(smolvlm) as llm:
        first, other, again = (
            chat_reply(llm, user(image_part(picture(64, 64, n)), "What?"), greedy()) for n in (1, 2, 1)
        )
        encodings = llm._engine.client.core.text.executor.builder.encoder_cache.cache
        encoded_before = encodings.queries - encodings.hits
        llm.chat(user("Look.", image_part(picture(64, 64, 1))), greedy())
        assert encodings.queries - encodings.hits == encoded_before
    assert first.prompt_token_ids == other.prompt_token_ids and first.logprobs != other.logprobs
    assert other.usage.cached_tokens == 0 and again.usage.cached_tokens > again.usage.prompt_tokens - 17
    assert again.logprobs == first.logprobs


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_batching_chunking_preemption_replay_and_prefix_hits_change_no_bit(granite, quantization):
    params = [SamplingParams(max_tokens=60, seed=n, temperature=n % 2, ignore_eos=True, logprobs=0) for n in range(8)]
    with LLM(granite, quantization=quantization, enable_prefix_caching=False, enforce_eager=True) as llm:
        alone = list(map(partial(generate_reply, llm), PROMPTS, params))

    crowded = {"max_num_batched_tokens": 24, "max_model_len": 160, "kv_cache_memory_bytes": 384 * 240}
    with LLM(granite, quantization=quantization, **crowded) as llm, ThreadPoolExecutor(16) as pool:
        together = list(pool.map(partial(generate_reply, llm), PROMPTS * 2, params * 2))
        assert llm._engine.client.core.text.scheduler.preemptions > 0
        assert idle_pool(llm).available == 15
    assert [(reply.token_ids, reply.logprobs) for reply in together] == [(r.token_ids, r.logprobs) for r in alone] * 2


def test_leaving_a_stream_cancels_its_work(llm):
    stream = llm.stream("Hello", SamplingParams(ignore_eos=True))
    next(stream)
    stream.close()
    pool = idle_pool(llm)
    assert pool.available == pool.count


def test_the_end_token_stops_a_reply_unless_it_is_ignored(llm):
    ended = chat_reply(llm, "Hello", SamplingParams(logit_bias={0: 100}))
    assert (ended.token_ids, ended.text, ended.finish_reason, ended.stop_reason) == ([0], "", "stop", None)
    assert (
        chat_reply(llm, "Hello", SamplingParams(logit_bias={0: 100}, ignore_eos=True, max_tokens=3)).token_ids
        == [0] * 3
    )


def test_max_tokens_is_cut_to_the_room_left(llama):
    with LLM(llama, max_model_len=40) as llm:
        assert len(generate_reply(llm, [50] * 37, greedy(1000)).token_ids) == 3
        with pytest.raises(RequestError, match=r"maximum context length is 40 tokens.* 40 tokens"):
            llm.generate([50] * 40)


def test_the_checkpoints_sampling_advice_is_the_default(llama, tmp_path):
    folder = edited(llama, tmp_path, "generation_config.json", top_k=1)
    params = SamplingParams(max_tokens=12, ignore_eos=True, seed=0)
    with LLM(folder) as advised, LLM(folder, generation_config="vllm") as plain:
        best = chat_reply(plain, "Hi", greedy(12)).token_ids
        assert chat_reply(advised, "Hi", params).token_ids == best != chat_reply(plain, "Hi", params).token_ids


@pytest.mark.parametrize(
    "encode",
    [lambda item: 1 / 0, lambda item: torch.zeros(3, 96), lambda item: torch.full((16, 96), torch.nan)],
    ids=["raises", "too few rows", "NaN"],
)
def test_a_failure_inside_a_step_ends_that_request_alone(smolvlm, encode, monkeypatch):
    monkeypatch.setattr(Network, "encode", lambda network, item: encode(item))
    with LLM(smolvlm) as llm:
        neighbour = llm.stream("Hello", greedy(500))
        next(neighbour)
        with pytest.raises(EngineError):
            llm.chat(user(image_part(picture(32, 32))), greedy())
        assert [event.id for event in neighbour if isinstance(event, Token)] == chat_reply(
            llm, "Hello", greedy(500)
        ).token_ids
        pool = idle_pool(llm)
        assert pool.available == pool.count


def test_when_the_engine_dies_nobody_waits(llama, monkeypatch):
    with LLM(llama) as llm:
        monkeypatch.setattr(Scheduler, "schedule", lambda scheduler: 1 / 0)
        for _ in range(2):
            with pytest.raises(EngineError, match="died"):
                llm.chat("Hello")


def test_dropping_the_model_ends_its_thread(llama):
    before = set(threading.enumerate())
    llm = LLM(llama)
    [thread] = (t for t in set(threading.enumerate()) - before if t.name == "moonlet-engine")
    del llm
    gc.collect()
    assert not thread.is_alive()


def test_the_engine_runs_without_the_web_stack_or_transformers(llama):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["av", "fastapi", "pydantic", "triton", "starlette", "transformers", "uvicorn"]))
import moonlet
assert "torch" not in sys.modules
[output] = moonlet.LLM({str(llama)!r}).chat("Hi", moonlet.SamplingParams(max_tokens=3, ignore_eos=True))
print(output.outputs[0].finish_reason)
"""
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "length\n"
    )


def test_a_request_that_cannot_be_set_up_fails_alone(llm):
    with pytest.raises(TypeError):
        llm.generate([40.5])
    with pytest.MonkeyPatch.context() as patch, pytest.raises(EngineError):
        patch.setattr("moonlet.engine.stages.text.Sampler", lambda *args: 1 / 0)
        llm.chat("Hello")
    assert idle_pool(llm).available == idle_pool(llm).count


def test_the_servers_media_options_are_defaults_and_are_checked_at_start_up(smolvlm, llama):
    messages = user(image_part(picture(96, 96)))
    with LLM(smolvlm, mm_processor_kwargs={"do_image_splitting": False}) as llm:
        replies = [
            chat_reply(llm, messages, greedy(1), mm_processor_kwargs=own) for own in ({}, {"do_image_splitting": True})
        ]
    assert [reply.prompt_token_ids.count(3) for reply in replies] == [16, 10 * 16]
    with pytest.raises(LoadError, match="unknown option 'colour'"):
        LLM(smolvlm, mm_processor_kwargs={"colour": 1})
    with LLM(llama, media_io_kwargs={"video": {"num_frames": 8}}) as llm:
        assert chat_reply(llm, "Hello", greedy(1)).token_ids


def test_one_prompt_gives_a_list_of_one_output(llm):
    for outputs in llm.generate("Hello", greedy()), llm.chat(user("Hello"), sampling_params=greedy(), use_tqdm=False):
        assert type(outputs) is list
        assert [type(output) for output in outputs] == [RequestOutput]
        assert pickle.loads(pickle.dumps(outputs)) == outputs


@pytest.mark.parametrize("kind", [list, tuple, np.array, torch.tensor, iter])
def test_token_ids_are_one_prompt_and_rows_of_them_are_several(llm, kind):
    wanted = generate_reply(llm, [40, 41], greedy()).token_ids
    assert generate_reply(llm, kind([40, 41]), greedy()).token_ids == wanted
    assert [o.outputs[0].token_ids for o in llm.generate(kind([[40, 41]] * 2), greedy())] == [wanted] * 2


def test_a_list_keeps_its_order_and_takes_params_for_each_prompt(llm):
    prompts = ["Hello", TokensPrompt(prompt_token_ids=[40, 41]), TextPrompt(prompt="Why"), [50]]
    params = [greedy(tokens) for tokens in (9, 1, 5, 2)]
    outputs = llm.generate(prompts=prompts, sampling_params=params)
    assert [o.outputs[0].token_ids for o in outputs] == [
        generate_reply(llm, *each).token_ids for each in zip(prompts, params, strict=True)
    ]
    assert [o.prompt for o in outputs] == ["Hello", None, "Why", None] and len({o.request_id for o in outputs}) == 4
    assert llm.generate([], greedy()) == []
    with pytest.raises(RequestError, match="4 entries for 1 prompts"):
        llm.generate(["Hello"], params)


def test_conversations_take_vllms_options(llm):
    first, second = llm.chat([user("Hi"), "Bye"], greedy(), False)
    assert first.prompt == "<|turn|>user\nHi<|end|><|turn|>assistant\n" and "Bye" in second.prompt
    begun = [*user("Hi"), {"role": "assistant", "content": "Well"}]
    [continued] = llm.chat(begun, greedy(), add_generation_prompt=False, continue_final_message=True)
    assert continued.prompt == first.prompt + "Well"
    assert llm.chat("Hi", greedy(), chat_template="Q: {{ messages[0].content[0].text }}")[0].prompt == "Q: Hi"
    assert llm.chat("Hi", greedy())[0].prompt == first.prompt
    with pytest.raises(RequestError, match="lora_request: Adapters need --enable-lora"):
        llm.chat("Hi", lora_request=LoRARequest("a", 1, "folder"))
    with pytest.raises(RequestError, match="chat_template_content_format"):
        llm.chat("Hi", chat_template_content_format="parts")


def test_the_template_gets_the_content_in_the_form_that_is_asked_for(llm):
    def prompt(content, form, template):
        messages = [{"role": "user", "content": content}]
        return llm.chat(messages, greedy(1), chat_template=template, chat_template_content_format=form)[0].prompt

    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
    assert prompt(parts, "string", "Q: {{ messages[0].content }}") == "Q: One\nTwo"
    assert prompt("Hi", "openai", "Q: {{ messages[0].content | map(attribute='text') | join }}") == "Q: Hi"


def test_only_prompts_with_the_same_salt_share_a_prefix(llm):
    text = "A prompt that fills a few pages of the cache. " * 4

    def from_chat(salt):
        return llm.chat(text, greedy(1), cache_salt=salt)[0].num_cached_tokens

    def from_generate(salt):
        return llm.generate({"prompt": text, "cache_salt": salt}, greedy(1))[0].num_cached_tokens

    for cached in from_chat, from_generate:
        assert [cached(salt) > 0 for salt in ("a", "b", None, "a")] == [False, False, False, True]
        with pytest.raises(RequestError, match="cache_salt"):
            cached(0)


def test_n_gives_the_replies_of_successive_seeds(llm):
    params = SamplingParams(max_tokens=8, ignore_eos=True, seed=5, stop=None, stop_token_ids=None, logit_bias=None)
    alone = [generate_reply(llm, "Hello", replace(params, seed=seed)).token_ids for seed in (5, 6, 7)]
    params.n = 3
    [output] = llm.generate(["Hello"], params)
    assert [(each.index, each.token_ids) for each in output.outputs] == [*enumerate(alone)] and alone[0] != alone[1]


def test_a_faulty_prompt_is_named_before_any_work_or_takes_its_own_place(llama, monkeypatch):
    prompts = [*["Hello"] * 9, [10**6], "Bye"]
    with LLM(llama, max_num_seqs=2) as llm:
        outputs = llm.generate(prompts, greedy(), return_exceptions=True)
        assert [type(output) for output in outputs] == [*[RequestOutput] * 9, RequestError, RequestOutput]
        monkeypatch.setattr(llm._engine, "replies", None)
        with pytest.raises(RequestError, match=r"prompts\[9\]: prompt: token ids must be"):
            llm.generate(prompts, greedy())


def test_structured_outputs(llm):
    choice = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["Positive", "Negative"]))
    pattern = SamplingParams(structured_outputs=StructuredOutputsParams(regex=r"[0-9]{3}-x"))
    chosen, matched = (output.outputs[0].text for output in llm.generate(["Classify", "Count"], [choice, pattern]))
    assert chosen in ("Positive", "Negative") and re.fullmatch(r"[0-9]{3}-x", matched)


def test_a_reset_empties_the_prefix_cache(llama):
    with LLM(llama) as llm:
        hits = [generate_reply(llm, list(range(30, 70)), greedy(1)).usage.cached_tokens for _ in range(2)]
        assert llm.reset_prefix_cache()
        hits.append(generate_reply(llm, list(range(30, 70)), greedy(1)).usage.cached_tokens)
    assert hits == [0, 32, 0]
