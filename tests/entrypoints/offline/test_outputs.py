import pytest
import transformers

from fixtures.oracle import logprobs_from
from moonlet import LLM, SamplingParams


def test_logprobs_are_in_vllms_shape_and_match_the_oracle(llama):
    params = SamplingParams(max_tokens=4, ignore_eos=True, seed=1, temperature=2, logprobs=2, prompt_logprobs=1)
    with LLM(llama, dtype="float32") as llm:
        output, plain = llm.generate([[40, 41, 42]] * 2, [params, SamplingParams(max_tokens=2, detokenize=False)])
        decode = llm.get_tokenizer().decode
    [reply], oracle = output.outputs, transformers.AutoModelForCausalLM.from_pretrained(llama, dtype="float32")
    tokens = [41, 42, *reply.token_ids]
    rows, (first, *scored) = logprobs_from(oracle, [40], tokens), [*output.prompt_logprobs, *reply.logprobs]
    assert first is None
    for token, position, row, others in zip(tokens, scored, rows, [1, 1, 2, 2, 2, 2], strict=True):
        order = row.argsort(descending=True).tolist()
        assert [*position] == [*dict.fromkeys([token, *order[:others]])]
        for id, score in position.items():
            assert score.logprob == pytest.approx(row[id].item(), abs=1e-3)
            assert (score.rank, score.decoded_token) == (order.index(id) + 1, decode(id))
    assert reply.cumulative_logprob == pytest.approx(rows[range(2, 6), reply.token_ids].sum().item(), abs=1e-2)
    [reply] = plain.outputs
    assert plain.prompt_logprobs is reply.logprobs is reply.cumulative_logprob is None and reply.text == ""


def test_a_chats_text_is_as_written_and_its_reply_is_parsed(kimi_vl, script):
    with LLM(kimi_vl) as llm:
        script(llm._engine, "◁think▷Well.◁/think▷Yes, and no.<|im_end|>")
        stops = [{}, {"stop": ", a"}, {"stop": ", a", "include_stop_str_in_output": True}]
        outputs = [llm.chat("Hi", SamplingParams(max_tokens=99, **stop))[0].outputs[0] for stop in stops]
    assert [o.text for o in outputs] == [f"◁think▷Well.◁/think▷Yes{end}" for end in (", and no.", "", ", a")]
    assert (outputs[0].reply.reasoning, outputs[0].reply.text) == ("Well.", "Yes, and no.")
    assert [(o.finish_reason, o.stop_reason) for o in outputs[:2]] == [("stop", None), ("stop", ", a")]
