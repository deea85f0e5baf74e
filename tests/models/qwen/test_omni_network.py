import json

import pytest
import transformers
from safetensors.torch import load_file, save_file

from fixtures import kimi, qwen
from fixtures.miniatures import edited
from fixtures.oracle import greedy
from fixtures.qwen import check, images, sound, video
from fixtures.replies import chat_reply
from fixtures.samples import image_part, media_part, picture, prompt_text, sound_file, tone, user, video_file
from moonlet import LLM


def test_text(model, oracle, omni):
    messages = [{"role": "user", "content": "Cafe\u0301 at 10:45,  it's\n\n東京"}]
    reply = chat_reply(model, messages, greedy())
    text = transformers.AutoTokenizer.from_pretrained(omni).apply_chat_template(
        messages, chat_template=qwen.TEMPLATE, return_dict=False
    )
    assert reply.prompt_token_ids == text
    check(reply, oracle)


@pytest.mark.parametrize("sizes", [[(101, 70)], [(9, 20), (700, 300)]], ids=str)
def test_images(model, oracle, sizes):
    pictures = [picture(*size) for size in sizes]
    check(chat_reply(model, user("See", *map(image_part, pictures), "?"), greedy()), oracle, **images(*pictures))


@pytest.mark.parametrize("seconds", [0.37, 1.0, 2.33, 8.2, 62])
def test_audio_of_any_length(model, oracle, seconds):
    reply = chat_reply(model, user(media_part("audio", sound_file(tone(seconds))), "?"), greedy())
    frames = round(seconds * 100)
    assert reply.prompt_token_ids.count(qwen.IDS["<|audio_pad|>"]) == 13 * (frames // 100) + -(-(frames % 100) // 8)
    check(reply, oracle, **sound(tone(seconds)))


@pytest.mark.parametrize(("fps", "with_sound"), [(2, False), (4, False), (2, True), (4, True)])
def test_video_on_whole_and_fractional_positions_with_and_without_its_sound(model, oracle, fps, with_sound):
    frames = [picture(90, 70, n) for n in range(24)]
    options = {"fps": fps, "use_audio_in_video": with_sound, "min_pixels": 3136}
    reply = chat_reply(
        model, user(media_part("video", video_file(frames, 8, tone(3))), "?"), greedy(), mm_processor_kwargs=options
    )
    heard = sound(tone(3)) | {"use_audio_in_video": True} if with_sound else {}
    check(reply, oracle, **video(frames[:: 8 // fps], 2 / fps), **heard)
    if (fps, with_sound) == (2, True):
        second = "<|video_pad|>" * 6 + "<|audio_pad|>" * 13
        assert f"<|vision_start|><|audio_start|>{second * 3}<|audio_end|><|vision_end|>" in prompt_text(model, reply)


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
            chat_reply(llm, user(image_part(picture(70, 70))), greedy(), voice="ethan") for llm in (newer, published)
        )
    assert (first.logprobs, first.audio) == (second.logprobs, second.audio)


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
            scores.append([logprobs.value for logprobs in chat_reply(llm, "Hello", greedy()).logprobs])
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_dummy_weights_see_hear_and_speak(omni, quantization):
    messages = user(image_part(picture(64, 64)), media_part("audio", sound_file(tone(1))))
    with LLM(omni, load_format="dummy", quantization=quantization, quantize_towers=bool(quantization)) as llm:
        assert chat_reply(llm, messages, greedy(allowed_token_ids=range(400)), voice="ethan").audio.pcm
