import pytest
import torch
import transformers
from PIL import Image
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil
from transformers.models.smolvlm.processing_smolvlm import DEFAULT_VIDEO_INTRO, get_image_prompt_string

from fixtures.oracle import assert_matches, greedy
from fixtures.replies import chat_reply
from fixtures.samples import image_part, media_part, picture, prompt_text, user, video_file
from moonlet import LLM, SamplingParams


class Oracle:
    def __init__(self, model):
        self.model = transformers.SmolVLMForConditionalGeneration.from_pretrained(model, dtype=torch.float32)
        self.processor = SmolVLMImageProcessorPil.from_pretrained(model)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    def check(self, reply, images, question, tolerance=1e-4, **options):
        config = self.model.config
        per_tile = (config.vision_config.image_size // config.vision_config.patch_size // config.scale_factor) ** 2
        inputs = self.processor([images], return_row_col_info=True, return_tensors="pt", **options)
        messages = user(*[{"type": "image"}] * len(images), question)
        text, *rest = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False).split(
            "<image>"
        )
        names = "<fake_token_around_image>", "<image>", "<global-img>"
        for rows, columns, after in zip(inputs["rows"][0], inputs["cols"][0], rest, strict=True):
            text += get_image_prompt_string(rows, columns, per_tile, *names) + after
        assert reply.prompt_token_ids == self.tokenizer.encode(text, add_special_tokens=False)
        assert_matches(reply, self.model, tolerance, pixel_values=inputs["pixel_values"])


@pytest.fixture(scope="module")
def oracle(smolvlm):
    return Oracle(smolvlm)


@pytest.mark.parametrize("size", [(96, 96), (301, 200), (37, 111), (500, 3), (1, 1), (65, 64)])
@pytest.mark.parametrize("options", [{}, {"size": {"longest_edge": 50}}, {"do_image_splitting": False}], ids=str)
def test_tiling(llm, oracle, size, options):
    image = picture(*size)
    reply = chat_reply(llm, user(image_part(image), "What?"), greedy(), mm_processor_kwargs=options)
    oracle.check(reply, [image], "What?", **options)


def test_low_detail_is_one_tile(llm, oracle):
    image = picture(301, 200)
    reply = chat_reply(llm, user(image_part(image, detail="low"), "What?"), greedy())
    oracle.check(reply, [image], "What?", size={"longest_edge": 32})


@pytest.mark.parametrize("settings", [{"max_num_batched_tokens": 5}, {"kernels": "reference"}], ids=str)
def test_several_images_and_one_of_them_twice(smolvlm, oracle, settings):
    images = [picture(90, 50, 1), picture(30, 30, 2), picture(90, 50, 1)]
    with LLM(smolvlm, dtype="float32", **settings) as llm:
        oracle.check(chat_reply(llm, user(*map(image_part, images), "Which?"), greedy()), images, "Which?")


@pytest.mark.slow
def test_real_weights():
    model, image, options = (
        "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
        picture(700, 260),
        {"size": {"longest_edge": 1024}},
    )
    with LLM(model, dtype="float32", max_num_batched_tokens=32) as llm:
        reply = chat_reply(llm, user(image_part(image), "Describe it."), greedy(), mm_processor_kwargs=options)
    Oracle(model).check(reply, [image], "Describe it.", 2e-3, **options)


@pytest.mark.slow
def test_the_real_model_follows_a_video():
    frames = [Image.new("RGB", (64, 48), colour) for colour in ["red"] * 5 + ["blue"] * 5]
    with LLM("HuggingFaceTB/SmolVLM2-256M-Video-Instruct") as llm:
        video = media_part("video", video_file(frames, 5, format="mp4", codec="h264", pixels="yuv420p"))
        reply = chat_reply(
            llm, user(video, "Which colors appear in this video?"), SamplingParams(temperature=0, max_tokens=40)
        )
        opening = DEFAULT_VIDEO_INTRO.format(frame_count="two", video_duration="0:00:02")
        tile = get_image_prompt_string(0, 0, 64, "<fake_token_around_image>", "<image>", "<global-img>")
        assert f"User: {opening}\nFrame from 00:00:{tile}\nFrame from 00:01:{tile}\n\nWhich" in prompt_text(llm, reply)
    assert "red" in reply.text.lower() and "blue" in reply.text.lower()
