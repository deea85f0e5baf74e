import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from moonlet import LLM, Audio, Finish, RequestError, SamplingParams, Token
from moonlet.chat.conversation import Conversation
from moonlet.chat.messages import read_messages
from tests.support import kimi, qwen
from tests.support.miniatures import edited
from tests.support.oracle import assert_matches, greedy
from tests.support.samples import image_part, media_part, picture, prompt_text, sound_file, tone, user, video_file

TOLERANCE = 5e-4


@pytest.fixture(scope="module")
def oracle(omni):
    return qwen.oracle(omni)


@pytest.fixture(scope="module", params=[1024, 7], ids=["whole", "chunked"])
def model(omni, request):
    with LLM(omni, dtype="float32", max_num_batched_tokens=request.param) as llm:
        yield llm


def images(*pictures, low=3136, high=40 * 32 * 32):
    sizes = {"patch_size": 16, "size": {"shortest_edge": low, "longest_edge": high}}
    processor = Qwen2VLImageProcessorPil(image_mean=[0.5] * 3, image_std=[0.5] * 3, **sizes)
    return dict(processor(list(pictures), return_tensors="pt"))


def video(frames, seconds_per_pair):
    """The image processor repeats each frame; a pair takes one copy from each of two."""
    each = images(*frames, low=3136, high=786432)
    values = each["pixel_values"].view(len(frames) // 2, 2, -1, 3, 2, 256)[..., 0, :].permute(0, 2, 3, 1, 4)
    grid = torch.tensor([[len(frames) // 2, *each["image_grid_thw"][0, 1:]]])
    return {
        "pixel_values_videos": values.reshape(-1, 1536),
        "video_grid_thw": grid,
        "video_second_per_grid": torch.tensor([seconds_per_pair]),
    }


def sound(samples):
    extract = transformers.WhisperFeatureExtractor(feature_size=128)
    features = extract(samples / 32768, sampling_rate=16000, padding="longest", truncation=False, return_tensors="pt")[
        "input_features"
    ]
    return {"input_features": features, "feature_attention_mask": torch.ones(1, features.shape[2], dtype=torch.long)}


def check(reply, oracle, **inputs):
    mask = torch.ones(1, len(reply.prompt_token_ids) + len(reply.token_ids) - 1, dtype=torch.long)
    oracle.thinker.model.rope_deltas = oracle.thinker.rope_deltas = None
    assert_matches(reply, oracle.thinker, TOLERANCE, attention_mask=mask, **inputs)


def test_text(model, oracle, omni):
    messages = [{"role": "user", "content": "Cafe\u0301 at 10:45,  it's\n\n東京"}]
    reply = model.chat(messages, greedy())
    text = transformers.AutoTokenizer.from_pretrained(omni).apply_chat_template(
        messages, chat_template=qwen.TEMPLATE, return_dict=False
    )
    assert reply.prompt_token_ids == text
    check(reply, oracle)


@pytest.mark.parametrize("sizes", [[(101, 70)], [(9, 20), (700, 300)]], ids=str)
def test_images(model, oracle, sizes):
    pictures = [picture(*size) for size in sizes]
    check(model.chat(user("See", *map(image_part, pictures), "?"), greedy()), oracle, **images(*pictures))


@pytest.mark.parametrize("seconds", [0.37, 1.0, 2.33, 8.2, 62])
def test_audio_of_any_length(model, oracle, seconds):
    reply = model.chat(user(media_part("audio", sound_file(tone(seconds))), "?"), greedy())
    frames = round(seconds * 100)
    assert reply.prompt_token_ids.count(qwen.IDS["<|audio_pad|>"]) == 13 * (frames // 100) + -(-(frames % 100) // 8)
    check(reply, oracle, **sound(tone(seconds)))


@pytest.mark.parametrize(("fps", "with_sound"), [(2, False), (4, False), (2, True), (4, True)])
def test_video_on_whole_and_fractional_positions_with_and_without_its_sound(model, oracle, fps, with_sound):
    frames = [picture(90, 70, n) for n in range(24)]
    options = {"fps": fps, "use_audio_in_video": with_sound, "min_pixels": 3136}
    reply = model.chat(
        user(media_part("video", video_file(frames, 8, tone(3))), "?"), greedy(), mm_processor_kwargs=options
    )
    heard = sound(tone(3)) | {"use_audio_in_video": True} if with_sound else {}
    check(reply, oracle, **video(frames[:: 8 // fps], 2 / fps), **heard)
    if (fps, with_sound) == (2, True):
        second = "<|video_pad|>" * 6 + "<|audio_pad|>" * 13
        assert f"<|vision_start|><|audio_start|>{second * 3}<|audio_end|><|vision_end|>" in prompt_text(model, reply)


def test_a_long_video_gets_smaller_frames_and_then_fewer(omni):
    part = media_part("video", video_file([picture(1024, 768)] * 12, 1, format="mp4", codec="h264", pixels="yuv420p"))
    for budget, tokens in (1500, 6 * 13 * 18), (300, 2 * 10 * 13):
        with LLM(omni, max_video_tokens=budget) as llm:
            prompt = llm._engine.prompt(Conversation(read_messages(user(part))))
        assert prompt.tokens.count(qwen.IDS["<|video_pad|>"]) == tokens


def test_the_published_config_spelling_gives_the_same_answer(omni, tmp_path):
    config = json.loads((omni / "config.json").read_text())
    for text in config["thinker_config"]["text_config"], config["talker_config"]["text_config"]:
        rope = text.pop("rope_parameters")
        text |= {
            "rope_theta": rope.pop("rope_theta"),
            "rope_scaling": rope,
            "num_experts": text.pop("num_local_experts", 5),
        }
    config["thinker_config"]["vision_config"] |= {"image_size": 80, "num_position_embeddings": None}
    with LLM(omni) as newer, LLM(edited(omni, tmp_path, **config)) as published:
        first, second = (
            llm.chat(user(image_part(picture(70, 70))), greedy(), voice="ethan") for llm in (newer, published)
        )
    assert (first.logprobs, first.audio) == (second.logprobs, second.audio)


def test_reasoning_and_calls(omni, script):
    tools = [
        {"type": "function", "function": {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}}
    ]
    call = '<tool_call>\n{"name": "add", "arguments": {"a": %d}}\n</tool_call>'
    with LLM(omni) as llm:
        script(llm._engine, f"<think>\nHm.\n</think>\n\nOn it.\n{call % 1}\n{call % 2}<|im_end|>")
        reply = llm.chat("Add", SamplingParams(max_tokens=200), tools=tools)
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Hm.", "On it.", "tool_calls")
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("add", '{"a": 1}'), ("add", '{"a": 2}')]


def wave(audio):
    return np.frombuffer(audio.pcm, "<i2") / 32767


@pytest.mark.parametrize("media", [False, True])
def test_speech_equals_the_one_piece_decode_also_after_a_prefix_hit(model, oracle, media):
    image, samples = picture(70, 70, 5), tone(1.2)
    parts = [image_part(image), media_part("audio", sound_file(samples))] if media else []
    messages = [
        {"role": "system", "content": "Be kind."},
        *user("Hi"),
        {"role": "assistant", "content": "Yes?"},
        *user(*parts, "Say it"),
    ]
    unspoken = model.chat(messages, greedy(9))
    events = list(model.stream(messages, greedy(8), voice="Chelsie"))
    assert events[0].cached_tokens > 0

    # The oracle never passes its last token on, so it writes one more.
    ids = torch.tensor([unspoken.prompt_token_ids])
    text, [wanted] = oracle.generate(
        ids,
        speaker="chelsie",
        attention_mask=torch.ones_like(ids),
        thinker_max_new_tokens=9,
        thinker_eos_token_id=None,
        talker_max_new_tokens=qwen.FRAMES + 1,
        talker_do_sample=False,
        **(images(image) | sound(samples) if media else {}),
    )
    assert text[0, ids.shape[1] :].tolist() == unspoken.token_ids
    pieces = [wave(event) for event in events if isinstance(event, Audio)]
    assert len(pieces) > 2 and len(pieces[0]) <= 4 * 240 and isinstance(events[-1], Finish)
    assert 0.01 < wanted.abs().max() < 1
    np.testing.assert_allclose(np.concatenate(pieces), wanted.flatten().numpy(), atol=2e-4)


def test_speech_starts_before_the_text_ends(model):
    kinds = [type(event) for event in model.stream("Hello", greedy(40, allowed_token_ids=range(400)), voice="ethan")]
    assert Token in kinds[kinds.index(Audio) :]


def test_batching_and_preemption_do_not_change_speech(omni):
    def speak(llm, n):
        params = SamplingParams(max_tokens=5 + 3 * n, seed=n, allowed_token_ids=range(400))
        return wave(llm.chat("word " * (3 * n + 1), params, voice="ethan").audio)

    with LLM(omni) as llm, ThreadPoolExecutor(6) as pool:
        alone = [speak(llm, n) for n in range(6)]
        talker = llm._engine.client.core.talker.scheduler
        talker.pool.claim(talker.pool.count - 9)
        together = list(pool.map(lambda n: speak(llm, n), range(6)))
        assert talker.preemptions > 0 and talker.pool.available == 9
    for got, wanted in zip(together, alone, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4)


def test_only_the_answer_is_spoken(model, script):
    script(model._engine, "one two <|im_end|>")
    wanted = model.chat("Hi", SamplingParams(temperature=0), voice="ethan")
    script(model._engine, "<think>Hm.</think>one two STOP three")
    reply = model.chat("Hi", SamplingParams(temperature=0, stop="STOP"), voice="ethan")
    assert reply.text == wanted.text and reply.audio == wanted.audio
    script(model._engine, "<|im_end|>")
    assert model.chat("Hi", voice="ethan").audio is None


def test_speech_that_cannot_be_given_is_refused(omni, model, llm):
    with pytest.raises(RequestError, match="this model has ethan, chelsie"):
        model.chat("Hi", voice="alloy")
    with pytest.raises(RequestError, match="cannot speak"):
        llm.chat("Hi", voice="ethan")
    with LLM(omni, speech=False) as silent, pytest.raises(RequestError, match="--no-speech"):
        assert silent._engine.memory.weight_bytes < model._engine.memory.weight_bytes
        silent.chat("Hi", voice="ethan")


def test_an_int4_copy_equals_the_same_values_stored_as_floats(omni, tmp_path):
    packed, floats = load_file(omni / "model.safetensors"), load_file(omni / "model.safetensors")
    for name in [name for name in packed if name.startswith("thinker.model.layers") and name.endswith("_proj.weight")]:
        stored, floats[name] = kimi.pack(packed.pop(name), 4, 32)
        packed |= {name.removesuffix("weight") + key: value.contiguous() for key, value in stored.items()}
    scores = []
    for tensors, changes in (packed, {"quantization_config": kimi.compressed()}), (floats, {}):
        folder = edited(omni, tmp_path / str(len(scores)), **changes)
        save_file(tensors, folder / "model.safetensors")
        with LLM(folder, dtype="float32") as llm:
            scores.append([logprobs.value for logprobs in llm.chat("Hello", greedy()).logprobs])
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_dummy_weights_see_hear_and_speak(omni, quantization):
    messages = user(image_part(picture(64, 64)), media_part("audio", sound_file(tone(1))))
    with LLM(omni, load_format="dummy", quantization=quantization, quantize_towers=bool(quantization)) as llm:
        assert llm.chat(messages, greedy(allowed_token_ids=range(400)), voice="ethan").audio.pcm
