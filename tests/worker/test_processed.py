import math

import numpy as np
import pytest
import torch
import transformers

from fixtures.adapters import base_model
from moonlet import LLM, SamplingParams
from moonlet.worker.processed import _kept_on_device, processed_logits
from moonlet.worker.sample import SamplingRow, sample_on_host


@pytest.mark.parametrize(
    ("min_p", "top_k", "top_p"), [(0, 7, 1), (0, math.inf, 0.6), (0.05, 20, 0.9), (0, math.inf, 1)]
)
def test_the_scores_are_those_that_transformers_samples_from(min_p, top_k, top_p):
    scores = torch.randn(5, 300) * 2
    rows = [SamplingRow(0.7, min_p, top_k, top_p, 0.999)] * len(scores)
    wanted = scores
    for warper in (
        transformers.TemperatureLogitsWarper(0.7),
        transformers.MinPLogitsWarper(min_p),
        transformers.TopKLogitsWarper(int(min(top_k, 300))),
        transformers.TopPLogitsWarper(top_p),
    ):
        wanted = warper(None, wanted)
    torch.testing.assert_close(processed_logits(scores, rows, torch.tensor(sample_on_host(scores, rows))), wanted)
    assert _kept_on_device(scores / 0.7, torch.from_numpy(np.array(rows))).equal(wanted.isfinite())


@pytest.mark.parametrize("mode", ["raw_logits", "processed_logits"])
def test_logits_are_reported_as_the_model_or_the_sampler_has_them(llama, mode):
    prompt = list(range(30, 40))
    with torch.no_grad():
        wanted = base_model(llama)(torch.tensor([prompt])).logits[0, -1]
    best = wanted.topk(2).indices.tolist()
    params = SamplingParams(temperature=0.5, top_k=2, logit_bias={best[0]: 3}, max_tokens=1, logprobs=3, seed=0)
    with LLM(llama, dtype="float32", logprobs_mode=mode) as llm:
        [reported] = llm.generate(prompt, params)[0].outputs[0].reply.logprobs
    if mode == "processed_logits":
        wanted[best[0]] += 3
        wanted = (wanted / 0.5).masked_fill(wanted < wanted[best[1]], -math.inf)
    tokens, values = zip(*reported.top, strict=True)
    assert list(tokens[:2]) == best
    torch.testing.assert_close(torch.tensor(values), wanted.topk(3).values, rtol=0, atol=1e-4)
