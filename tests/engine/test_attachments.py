import pytest

from fixtures.samples import image_part, media_part, picture, user, video_file
from fixtures.servers import serving_here

HI = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("settings", "flag"),
    [
        ({"language_model_only": True}, "--language-model-only"),
        ({"limit_mm_per_prompt": {"image": 1}}, "--limit-mm-per-prompt"),
        ({"limit_mm_per_prompt": {"vision_chunk": 1}}, "--limit-mm-per-prompt"),
    ],
)
def test_media_limits_name_their_flag(smolvlm, settings, flag):
    with serving_here(smolvlm, **settings) as server:
        response = server.chat(messages=user(*[image_part(picture(9, 9))] * 2))
        assert response.status_code == 400 and flag in response.text
        assert server.chat(messages=HI, max_tokens=1).status_code == 200


@pytest.fixture(scope="module")
def tokenize_video(smolvlm):
    video = media_part("video", video_file([picture(16, 16)] * 20, 10))  # SmolVLM takes a frame a second
    with serving_here(smolvlm) as server:
        yield lambda options: server.http.post(
            "/tokenize", json={"messages": user(video), "return_token_strs": True, **options}
        )


@pytest.mark.parametrize(
    ("options", "frames"),
    [
        ({}, 2),
        ({"mm_processor_kwargs": {"num_frames": 6}}, 6),
        ({"mm_processor_kwargs": {"num_frames": 6, "fps": 2}}, 4),
        ({"mm_processor_kwargs": {"fps": 5, "do_sample_frames": True}}, 10),
        ({"media_io_kwargs": {"video": {"num_frames": 6}}}, 2),
        ({"media_io_kwargs": {"video": {"num_frames": 6, "fps": 5}}}, 6),
    ],
)
def test_options_set_the_number_of_frames(tokenize_video, options, frames):
    assert tokenize_video(options).json()["token_strs"].count("<global-img>") == frames


@pytest.mark.parametrize(
    "option",
    [{"frames_indices": [0]}, {"total_num_frames": 9}, {"duration": 9}, {"do_sample_frames": False}, {"num_frames": 0}],
)
def test_an_option_that_cannot_apply_to_a_video_file_is_refused(tokenize_video, option):
    refusal = tokenize_video({"media_io_kwargs": {"video": option}})
    assert refusal.status_code == 400
    assert refusal.json()["error"]["param"] == f"media_io_kwargs.video.{next(iter(option))}"
