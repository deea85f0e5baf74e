"""Forced tool calls at a high temperature: how many finish, how many of those are valid, and what the grammar costs."""

import argparse
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice

import jsonschema

from fixtures.grammars import TOOL_SCHEMAS, record, text, whole
from fixtures.replies import chat_reply
from moonlet import LLM, SamplingParams

TOOLS = [
    {"type": "function", "function": {"name": name} | ({"parameters": schema} if schema else {})}
    for name, schema in TOOL_SCHEMAS.items()
]
NO_THINKING = {"thinking": False}


def validity(llm: LLM, count: int) -> None:
    def call(seed, tool):
        params = SamplingParams(temperature=1.3, seed=seed, max_tokens=1024)
        choice = tool if seed // len(TOOLS) % 2 else "required"
        return chat_reply(
            llm, "Call the tool.", params, tools=[tool], tool_choice=choice, chat_template_kwargs=NO_THINKING
        )

    with ThreadPoolExecutor(32) as pool:
        replies = list(pool.map(call, range(count), islice(cycle(TOOLS), count)))
    finished = [reply for reply in replies if reply.finish_reason == "tool_calls"]
    calls = [call for reply in finished for call in reply.tool_calls]
    valid = sum(
        jsonschema.Draft202012Validator(TOOL_SCHEMAS[call.name] or {"maxProperties": 0}).is_valid(
            json.loads(call.arguments)
        )
        for call in calls
    )
    print(f"{len(finished)} of {count} replies finished; {valid} of their {len(calls)} calls are valid")


def cost(llm: LLM, rounds: int) -> None:
    """The same prompt with and without a call that is too long to finish, taking turns."""
    point = record(label=text(40), x=whole(0, 999))
    schema = record(points={"type": "array", "items": point, "minItems": 400, "maxItems": 500})
    tools = [{"type": "function", "function": {"name": "plot", "parameters": schema}}]
    free = chat_reply(llm, "Plot it.", SamplingParams(max_tokens=1), tools=tools, chat_template_kwargs=NO_THINKING)
    params = SamplingParams(temperature=1.3, max_tokens=128, ignore_eos=True)
    rates = {"free": [], "constrained": []}
    for _ in range(rounds):
        start = time.perf_counter()
        llm.generate(free.prompt_token_ids, params)
        middle = time.perf_counter()
        llm.chat("Plot it.", params, tools=tools, tool_choice="required", chat_template_kwargs=NO_THINKING)
        rates["free"].append(128 / (middle - start))
        rates["constrained"].append(128 / (time.perf_counter() - middle))
    free_rate, constrained = (statistics.median(values) for values in rates.values())
    print(f"decode: {free_rate:.1f} tok/s free, {constrained:.1f} constrained ({constrained / free_rate - 1:+.1%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--quantization", choices=["int8", "int4"])
    parser.add_argument("--calls", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=7, help="of timing; 0 to skip it")
    args = parser.parse_args()
    with LLM(args.model, quantization=args.quantization) as llm:
        validity(llm, args.calls)
        if args.rounds:
            cost(llm, args.rounds)


if __name__ == "__main__":
    main()
