"""Llama and Granite against `transformers`: miniatures in every mode, then the real checkpoints."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from fixtures.oracle import assert_matches, greedy, logprobs_from
from fixtures.replies import chat_reply, generate_reply
from moonlet import LLM
from moonlet.kernels.choose import choose_backend
from moonlet.kernels.formats import INT4, INT8
from moonlet.kernels.interface import CPU, CPU_DEFAULT
from moonlet.layers.vocabulary import Head
from moonlet.weights.loader import Loader
from moonlet.weights.policy import Policy
from moonlet.weights.sources.dummy import Dummy

TOOLS = [{"type": "function", "function": {"name": "météo", "parameters": {"type": "object", "properties": {}}}}]
CASES = [
    ([{"role": "user", "content": "Why do leaves turn red?"}], None),
    (
        [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Grüße aus 東京 🚄"},
            {"role": "assistant", "content": "Hallo!"},
            {"role": "user", "content": "Wie spät ist es?"},
        ],
        TOOLS,
    ),
    ([{"role": "user", "content": " ".join(f"Shelf {n} has {n * 7 % 31} books." for n in range(25))}], None),
]


def oracle(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


def check(model, tolerance, **settings):
    cases = [(messages, None) for messages, _ in CASES] if "SmolLM2" in str(model) else CASES  # it has no tools
    with LLM(model, dtype="float32", **settings) as llm, ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda case: chat_reply(llm, case[0], greedy(), tools=case[1]), cases))
        replies.append(chat_reply(llm, CASES[2][0], greedy()))
    assert replies[-1].usage.cached_tokens > 0

    reference, tokenizer = oracle(model), transformers.AutoTokenizer.from_pretrained(model)
    for (messages, tools), reply in zip([*cases, cases[2]], replies, strict=True):
        prompt = tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, return_dict=False)
        assert reply.prompt_token_ids == prompt
        assert_matches(reply, reference, tolerance)


@pytest.mark.parametrize("name", ["llama", "granite"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"kernels": "reference"}, {"kernels": "portable"}, {"max_num_batched_tokens": 7, "enforce_eager": True}],
    ids=str,
)
def test_miniatures(name, settings, request):
    check(request.getfixturevalue(name), 1e-4, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_real_weights(model):
    check(model, 2e-3, max_num_batched_tokens=32)


@pytest.mark.parametrize(
    ("settings", "error"),
    [({}, 0.002), ({"dtype": "float16"}, 0.002), ({"quantization": "int8"}, 0.03), ({"quantization": "int4"}, 0.25)],
    ids=str,
)
def test_each_precision_scores_a_prompt_close_to_float32(llama, settings, error):
    tokens = list(range(30, 180))
    with LLM(llama, max_num_batched_tokens=100, **settings) as llm:
        llm.generate(tokens, greedy(1))  # scoring must not be cut short by the prefix cache
        scores = [
            logprobs.value for logprobs in generate_reply(llm, tokens, greedy(1, prompt_logprobs=0)).prompt_logprobs
        ]
    wanted = logprobs_from(oracle(llama), tokens[:1], tokens[1:])[range(149), tokens[1:]]
    assert (torch.tensor(scores) - wanted).abs().mean() < error


@pytest.mark.parametrize(("vocabulary", "refines"), [(8192, False), (8300, True)])
def test_under_int4_the_likeliest_logits_are_those_of_an_int8_head(vocabulary, refines):
    def head(quantized):
        load = Loader(
            Dummy(None, 0), Policy(quantization=quantized), {"cpu": choose_backend("auto", CPU_DEFAULT, CPU, 2)}
        )
        return Head(load, "lm_head", vocabulary, 64, 0.5)

    x = torch.randn(3, 64)
    got, wanted = head(INT4)(x), head(INT8)(x)
    assert torch.equal(got.topk(3).values, wanted.topk(3).values) and torch.equal(got, wanted) != refines
    assert (got - wanted).norm() < 0.1 * wanted.norm()


def test_only_granite_lets_a_client_name_its_call_marker(granite, llama):
    for model, count in (granite, 1), (llama, 0):
        with LLM(model) as llm:
            prompt = chat_reply(llm, "Use <|tool_call|>, not <|turn|>.", greedy(1)).prompt_token_ids
        assert (prompt.count(2), prompt.count(1)) == (count, 2)
