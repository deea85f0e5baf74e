import asyncio

import numpy as np
import pytest

from moonlet import EngineError
from moonlet.engine.messages import Abort, EngineCoreOutputs, PrefillResult
from moonlet.engine.pooling.jobs import PoolingJob, PoolingProcessor, PoolingRequest
from moonlet.inputs.pooling_prompt import PoolingPrompt
from moonlet.inputs.prompt import Prompt


def started(count, engines=1):
    processor = PoolingProcessor(engines)
    sent = []
    processor.send = sent.append
    prompts = [PoolingPrompt(Prompt([token])) for token in range(count)]
    job = PoolingJob(PoolingRequest(prompts, lambda results: [r.data.item() for r in results], "", 0, ""), processor)
    job.start()
    return processor, job, sent


def answer(processor, id, value):
    processor.deliver(EngineCoreOutputs(pooled={id: np.array([value])}, prefilled={id: PrefillResult(0, (), 0)}))


def test_engines_share_a_job_and_its_results_keep_their_order():
    processor, job, sent = started(5, engines=2)
    assert [len(command.ids) for command in sent] == [3, 2]
    for command in reversed(sent):
        for id, each in zip(command.ids, command.prompts, strict=True):
            answer(processor, id, each.prompt.tokens[0])
    assert job.result() == [0, 1, 2, 3, 4]


def test_one_failure_ends_the_job_and_aborts_what_is_left():
    processor, job, sent = started(3)
    first, second, third = sent[0].ids
    answer(processor, first, 0)
    processor.deliver(EngineCoreOutputs(failures={second: EngineError("It broke.")}))
    with pytest.raises(EngineError, match="It broke"):
        job.result()
    assert sent[-1] == Abort([third])


def test_a_client_that_leaves_aborts_its_prompts_and_a_dead_engine_fails_them():
    _, job, sent = started(2)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(job.wait(), 0.01))
    assert sent[-1] == Abort(list(sent[0].ids))

    processor, job, _ = started(2)
    processor.stop(EngineError("It died."))
    with pytest.raises(EngineError, match="It died"):
        job.result()
