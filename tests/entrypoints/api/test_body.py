import pytest
from pydantic import ValidationError

from moonlet.entrypoints.api.dialects.completions import CompletionRequest


@pytest.mark.parametrize(
    "fields",
    [{"prompt": [1.5] * 99}, {"prompt": [[1.5] * 99]}, {"stop": [1] * 99}, {"logit_bias": dict.fromkeys(range(99))}],
)
def test_validation_stops_at_the_first_wrong_item(fields):
    with pytest.raises(ValidationError) as caught:
        CompletionRequest.model_validate({"prompt": "a"} | fields)
    assert caught.value.error_count() <= 4  # one for each member of a union
