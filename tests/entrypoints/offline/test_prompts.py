"""The model cards' offline examples on miniatures, against the server. `get_tokenizer` acts as their processor."""

import base64

import numpy as np
import pytest
import torch

from fixtures.oracle import greedy
from fixtures.replies import chat_reply, generate_reply
from fixtures.samples import encoded, image_part, media_part, picture, sound_file, tone, user, video_file
from fixtures.servers import serving_here
from moonlet import LLM, RequestError, SamplingParams

FRAMES, SOUND, VOICE = [picture(64, 64, n) for n in range(4)], tone(2), tone(0.5)[::-1].copy()


def served(model, messages, **fields):
    with serving_here(model, speech=False) as server:
        body = server.chat(messages=messages, return_token_ids=True, logprobs=True, **fields).json()
    [choice] = body["choices"]
    return body["prompt_token_ids"], choice["token_ids"], [each["logprob"] for each in choice["logprobs"]["content"]]


def written(output):
    [reply] = output.outputs
    return (
        output.prompt_token_ids,
        reply.token_ids,
        [at[id].logprob for id, at in zip(reply.token_ids, reply.logprobs, strict=True)],
    )


@pytest.fixture(scope="module")
def qwen(omni):
    arguments = {"tensor_parallel_size": torch.cuda.device_count(), "max_num_seqs": 8, "seed": 1234, "speech": False}
    limits = {"image": 3, "video": 3, "audio": 3}
    with LLM(
        model=omni, trust_remote_code=True, gpu_memory_utilization=0.95, limit_mm_per_prompt=limits, **arguments
    ) as llm:
        yield llm


def templated(llm, *kinds):
    messages = user(*({"type": kind} for kind in kinds), "What?")
    return llm.get_tokenizer().apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


def test_kimi_vls_card(kimi_vl):
    image, sampling = picture(70, 50), {"max_tokens": 12, "temperature": 0.8, "seed": 3}
    with LLM(kimi_vl, trust_remote_code=True, max_num_seqs=8, limit_mm_per_prompt={"image": 256}) as llm:
        inputs = {"prompt": templated(llm, "image"), "multi_modal_data": {"image": image}}
        outputs = llm.generate([inputs], sampling_params=SamplingParams(**sampling, logprobs=0))
    assert written(outputs[0]) == served(kimi_vl, user(image_part(image), "What?"), **sampling)


@pytest.mark.parametrize("heard", [False, True])
def test_qwen3_omnis_card(omni, qwen, heard):
    """Its tools give frames as floats with the channels first, and a video's sound among the other sounds."""
    sampling = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "max_tokens": 8, "seed": 3}
    options, video = {"use_audio_in_video": heard}, torch.tensor(np.stack(FRAMES)).permute(0, 3, 1, 2).float()
    data = {"image": [FRAMES[1]], "video": [video], "audio": [SOUND / 32768] * heard + [VOICE / 32768]}
    inputs = {
        "prompt": templated(qwen, "video", "audio", "image"),
        "multi_modal_data": data,
        "mm_processor_kwargs": options,
    }
    outputs = qwen.generate([inputs], sampling_params=SamplingParams(**sampling, logprobs=0))
    parts = media_part("video", video_file(FRAMES, 2, SOUND)), media_part("audio", sound_file(VOICE))
    assert written(outputs[0]) == served(
        omni, user(*parts, image_part(FRAMES[1]), "What?"), mm_processor_kwargs=options, **sampling
    )


def test_every_way_to_give_frames_gives_the_same_answer(qwen):
    def answer(video, **options):
        inputs = {"prompt": templated(qwen, "video"), "multi_modal_data": {"video": video}}
        return generate_reply(qwen, inputs | {"mm_processor_kwargs": options}, greedy(2)).logprobs

    array, file = np.stack(FRAMES), video_file(FRAMES, 2)
    assert (
        answer(file) == answer(array) == answer(FRAMES) == answer([FRAMES]) == answer([*array]) == answer(array[None])
    )
    assert answer(file) == chat_reply(qwen, user({"type": "video", "video": FRAMES}, "What?"), greedy(2)).logprobs

    url = "data:video/jpeg;base64," + ",".join(base64.b64encode(encoded(frame)).decode() for frame in FRAMES)
    slow = chat_reply(qwen, user({"type": "video", "video": url}, "What?"), greedy(2)).logprobs  # a frame a second
    about = {"fps": 5.0, "frames_indices": torch.arange(0, 20, 5), "total_num_frames": 20.0, "video_backend": "x"}
    assert slow == answer((array, about)) == answer([array], fps=[1.0], do_sample_frames=False) != answer(file)


def test_every_way_to_give_a_picture_gives_the_same_answer(kimi_k2):
    image = FRAMES[0]
    with LLM(kimi_k2) as llm:
        wanted = llm.chat(user({"type": "image_pil", "image_pil": image}, "What?"), greedy())
        text = wanted[0].prompt.replace("<|media_pad|>" * wanted[0].prompt.count("<|media_pad|>"), "<|media_pad|>")
        prompts = [
            {"prompt": text, "multi_modal_data": {"image": np.array(image), "video": None}},
            {"prompt": text, "multi_modal_data": {"vision_chunk": {"type": "image", "image": image}}},
            {"prompt_token_ids": llm.get_tokenizer().encode(text), "multi_modal_data": {"image": [image]}},
        ]
        assert [written(output) for output in llm.generate(prompts, greedy())] == [written(wanted[0])] * 3


@pytest.mark.parametrize(
    ("kinds", "fields", "complaint"),
    [
        ([], {"multi_modal_data": {"image": FRAMES[0]}}, r"has 1 image, .* places for nothing; .*<\|image_pad\|> for"),
        (
            ["image"] * 2,
            {"multi_modal_data": {"image": FRAMES[0]}},
            "has 1 image, and the prompt has places for 2 image",
        ),
        (
            ["image"] * 2,
            {"multi_modal_data": {"image": [FRAMES[0], b"junk"]}},
            r"data.image\[1\]: this is not an image",
        ),
        (["image"] * 4, {"multi_modal_data": {"image": FRAMES}}, "--limit-mm-per-prompt"),
        (["image"], {"multi_modal_data": {"image": FRAMES[0]}, "mm_processor_kwargs": {"colour": 1}}, "'colour'"),
        ([], {"prompt_embeds": torch.zeros(3)}, "prompt_embeds: is not supported"),
    ],
)
def test_faults_are_named(qwen, kinds, fields, complaint):
    with pytest.raises(RequestError, match=complaint):
        qwen.generate({"prompt": templated(qwen, *kinds), **fields})
