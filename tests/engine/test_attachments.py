import pytest

from tests.support.samples import image_part, picture, user
from tests.support.servers import serving_here

HI = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("settings", "flag"),
    [
        ({"language_model_only": True}, "--language-model-only"),
        ({"limit_mm_per_prompt": {"image": 1}}, "--limit-mm-per-prompt"),
    ],
)
def test_media_limits_name_their_flag(smolvlm, settings, flag):
    with serving_here(smolvlm, **settings) as server:
        response = server.chat(messages=user(*[image_part(picture(9, 9))] * 2))
        assert response.status_code == 400 and flag in response.text
        assert server.chat(messages=HI, max_tokens=1).status_code == 200
