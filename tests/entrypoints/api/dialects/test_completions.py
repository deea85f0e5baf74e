import pytest
import torch
import transformers

from fixtures.oracle import logprobs_from

# The SDK marks its method for this route as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def test_echo_scores_a_prompt_without_generating(server, smolvlm):
    prompts = [[40, 50, 60, 70], [99, 98]]
    reply = server.client.completions.create(model="m", prompt=prompts, echo=True, logprobs=1, max_tokens=0)
    oracle = transformers.AutoModelForImageTextToText.from_pretrained(smolvlm, dtype=torch.float32)
    for tokens, choice in zip(prompts, reply.choices, strict=True):
        rows, (first, *scores) = logprobs_from(oracle, tokens[:1], tokens[1:]), choice.logprobs.token_logprobs
        assert first is None and scores == pytest.approx(rows[range(len(rows)), tokens[1:]].tolist(), abs=1e-4)
        assert [max(top.values()) for top in choice.logprobs.top_logprobs[1:]] == pytest.approx(
            rows.amax(1).tolist(), abs=1e-4
        )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (6, 0)


def test_completions_stream_as_they_add_up(server):
    request = {"model": "m", "prompt": "The name", "seed": 1, "echo": True, "extra_body": {"ignore_eos": True}}
    whole = server.client.completions.create(**request)
    chunks = list(
        server.client.completions.create(
            **request, stream=True, stream_options={"include_usage": True, "continuous_usage_stats": True}
        )
    )
    assert "".join(chunk.choices[0].text for chunk in chunks[:-1]) == whole.choices[0].text
    assert whole.choices[0].text.startswith("The name")
    assert [chunk.usage.completion_tokens for chunk in chunks] == [*range(1, 17), 16]
