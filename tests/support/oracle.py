"""Holds replies against `transformers` in float32."""

import numpy as np
import torch

from moonlet import SamplingParams


def greedy(tokens=6, **options):
    return SamplingParams(
        max_tokens=tokens, temperature=0, repetition_penalty=1, ignore_eos=True, logprobs=0, **options
    )


def logprobs_from(model, prompt, continuation, **inputs):
    """The oracle's distribution before each token of the continuation."""
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([[*prompt, *continuation[:-1]]]), **inputs).logits
    return logits[0, len(prompt) - 1 :].log_softmax(-1)


def assert_matches(reply, model, tolerance=1e-3, **inputs):
    """Each token is the oracle's best, or ties with it, and has the oracle's log-probability."""
    rows = logprobs_from(model, reply.prompt_token_ids, reply.token_ids, **inputs)
    ours = [logprobs.value for logprobs in reply.logprobs]
    np.testing.assert_allclose(ours, rows[range(len(rows)), reply.token_ids].tolist(), rtol=0, atol=tolerance)
    np.testing.assert_allclose(ours, rows.max(-1).values.tolist(), rtol=0, atol=2 * tolerance)
