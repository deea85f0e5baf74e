import asyncio

import pytest

from moonlet import LLM, AsyncEngineArgs, AsyncLLM, RequestError, SamplingParams
from moonlet.sampling_params import RequestOutputKind

ENDLESS = SamplingParams(ignore_eos=True)


@pytest.fixture(scope="module")
def engine(llama):
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=llama, enforce_eager=True))
    yield engine
    engine.shutdown()


async def collected(outputs):
    return [output async for output in outputs]


def test_each_kind_of_output_adds_up_to_what_llm_gives(engine, llama):
    asked = {"n": 2, "max_tokens": 100, "ignore_eos": True, "seed": 1, "logprobs": 1, "prompt_logprobs": 0}
    with LLM(llama) as llm:
        [wanted] = llm.generate(["Hello"], SamplingParams(**asked))
    for reply in wanted.outputs:
        reply.cumulative_logprob = pytest.approx(reply.cumulative_logprob)

    async def run():
        params = [SamplingParams(**asked, output_kind=kind) for kind in RequestOutputKind]
        return await asyncio.gather(*(collected(engine.generate("Hello", p, p.output_kind.name)) for p in params))

    cumulative, deltas, [final] = asyncio.run(run())
    assert cumulative[-1].outputs == final.outputs == wanted.outputs
    assert (final.request_id, final.prompt, final.prompt_logprobs) == ("FINAL_ONLY", "Hello", wanted.prompt_logprobs)
    for outputs in cumulative, deltas:
        assert len(outputs) > 1 and [o.finished for o in outputs] == [False] * (len(outputs) - 1) + [True]
    assert len(cumulative[0].outputs[0].token_ids) < 100
    for reply in wanted.outputs:
        pieces = [piece for output in deltas for piece in output.outputs if piece.index == reply.index]
        assert "".join(piece.text for piece in pieces) == reply.text
        assert [each for piece in pieces for each in piece.logprobs] == reply.logprobs
        assert [piece.finish_reason for piece in pieces if piece.finished()] == ["length"]


def test_aborting_or_leaving_cancels_and_frees_the_id(engine):
    async def run():
        await anext(outputs := engine.generate("Hello", ENDLESS, "a"))
        with pytest.raises(RequestError, match="'a' is still running"):
            await anext(engine.generate("Hello", ENDLESS, "a"))
        await engine.abort("a")
        last = (await collected(outputs))[-1]
        assert last.finished and last.outputs[0].finish_reason == "abort"

        await anext(outputs := engine.generate("Hello", ENDLESS, "a"))
        await outputs.aclose()
        assert not engine._engine.outputs._completions
        with pytest.raises(RequestError, match="token ids must be"):
            await anext(engine.generate({"prompt_token_ids": [10**6]}, ENDLESS, "a"))
        assert (await engine.get_tokenizer()).encode("Hi") == engine.get_tokenizer().encode("Hi")

    asyncio.run(run())
