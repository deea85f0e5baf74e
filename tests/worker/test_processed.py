import math

import numpy as np
import pytest
import torch
import transformers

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
