"""The requests that `moonlet bench` sends: random ones, or those of a data set."""

import json
import math
import random
import re
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

from moonlet.common.errors import MoonletError
from moonlet.entrypoints.cli.bench_flags import BenchOptions
from moonlet.entrypoints.cli.load import Client, Json

# No tokenizer is asked, so that every server gets the same requests from a file.
_BYTES_PER_TOKEN = 4
# vLLM's benchmark keeps the ShareGPT conversations within these lengths.
_MIN_TOKENS = 4
_MAX_PROMPT_TOKENS = 1024
_MAX_TOTAL_TOKENS = 2048
_RANDOM_OUTPUT_TOKENS = 128
_CUSTOM_OUTPUT_TOKENS = 256
_REPEATED_PREFIX_TOKENS = 256
_REPEATED_PREFIXES = 10
_SHAREGPT_ROLES = {"system": "system", "human": "user", "user": "user"}  # Every other name is an assistant's.


class BenchRequest(NamedTuple):
    messages: list[Json]
    output_tokens: int


def workload(client: Client, options: BenchOptions) -> list[BenchRequest]:
    repeats_prefixes = options.dataset_name == "prefix_repetition"
    prefix_tokens = options.random_prefix_len or (_REPEATED_PREFIX_TOKENS if repeats_prefixes else 0)
    num_prefixes = options.num_prefixes or (_REPEATED_PREFIXES if repeats_prefixes else 1)
    count = options.requests or 4 * max(options.concurrency, num_prefixes)
    if options.num_prefixes and not prefix_tokens:
        raise MoonletError("--num-prefixes needs their length, as --random-prefix-len.")
    if num_prefixes > count:
        raise MoonletError(f"{count} requests cannot share {num_prefixes} prefixes; lower --num-prefixes.")

    generator = random.Random(options.seed)
    if options.dataset_path:
        requests = _from_file(options)
        if not options.disable_shuffle:
            generator.shuffle(requests)
        requests = list(islice(cycle(requests), count)) if options.oversample else requests[:count]
    elif options.dataset_name in ("sharegpt", "custom"):
        raise MoonletError(f"--dataset-name {options.dataset_name} needs the file, as --dataset-path.")
    else:
        input_tokens = options.suffix_tokens if repeats_prefixes else options.input_tokens
        requests = _random_requests(client, options, count, input_tokens, generator)
    if not prefix_tokens:
        return requests
    prefixes = [client.words("system", prefix_tokens)["content"] for _ in range(num_prefixes)]
    return [_with_prefix(request, prefix) for request, prefix in zip(requests, cycle(prefixes))]


def _random_requests(
    client: Client, options: BenchOptions, count: int, input_tokens: int, generator: random.Random
) -> list[BenchRequest]:
    def varied(tokens: int) -> int:
        spread = int(tokens * options.random_range_ratio)
        return generator.randint(tokens - spread, tokens + spread)

    output_tokens = options.output_tokens or _RANDOM_OUTPUT_TOKENS
    prompts = [client.prompt(varied(input_tokens), options.image) for _ in range(count)]
    return [BenchRequest(messages, varied(output_tokens)) for messages in prompts]


def _with_prefix(request: BenchRequest, prefix: str) -> BenchRequest:
    first, *rest = request.messages
    if first["role"] == "system" and isinstance(first.get("content"), str):
        return request._replace(messages=[first | {"content": f"{prefix} {first['content']}"}, *rest])
    return request._replace(messages=[{"role": "system", "content": prefix}, first, *rest])


def _from_file(options: BenchOptions) -> list[BenchRequest]:
    if options.dataset_name in ("random", "prefix_repetition"):
        raise MoonletError(f"--dataset-name {options.dataset_name} makes its own prompts; leave out --dataset-path.")
    if options.image or options.random_range_ratio:
        raise MoonletError("--image and --random-range-ratio are for random prompts, not for --dataset-path.")
    path = Path(str(options.dataset_path)).expanduser()
    requests = []
    for place, record in _records(path):
        try:
            request = _request_of(record, options.output_tokens)
        except (TypeError, ValueError, LookupError, AttributeError) as error:
            cause = error if type(error) is ValueError else "its fields do not have the expected shapes"
            raise MoonletError(f"{place} of {path} is not a request: {cause}.") from None
        if request:
            requests.append(request)
    if not requests:
        raise MoonletError(f"{path} holds no request that can be used.")
    return requests


def _records(path: Path) -> Iterator[tuple[str, Any]]:
    """The file is one JSON list, or has a JSON object on each line."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise MoonletError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise MoonletError(f"{path} is not UTF-8 text; save it as UTF-8.") from None
    if text.lstrip().startswith("["):
        yield from ((f"Entry {number}", record) for number, record in enumerate(_parsed(text, str(path)), 1))
        return
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if line.strip():
            yield f"Line {number}", _parsed(line, f"Line {number} of {path}")


def _parsed(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise MoonletError(f"{place} is not JSON ({error}).") from None


def _request_of(record: Json, output_tokens: int | None) -> BenchRequest | None:
    if "conversations" in record:
        if record.get("image") or record.get("video"):
            raise ValueError("the pictures and videos of a ShareGPT file are not read")
        return _first_exchange(record["conversations"], output_tokens)
    length = output_tokens or _output_length(record.get("output_tokens"))
    if isinstance(record.get("prompt"), str):
        return BenchRequest([{"role": "user", "content": record["prompt"]}], length)
    if record.get("messages") and all(message["role"] for message in record["messages"]):
        return BenchRequest(record["messages"], length)
    raise ValueError("it needs a text as `prompt`, or a list of `messages` or `conversations`")


def _output_length(value: object) -> int:
    """A table that is saved as JSON may have its whole numbers as floats, or as text."""
    if value is None:
        return _CUSTOM_OUTPUT_TOKENS
    match = re.fullmatch(r"([1-9]\d*)(\.0)?", str(value))
    if not match:
        raise ValueError("output_tokens must be a whole number above 0")
    return int(match[1])


def _first_exchange(turns: list[Json], output_tokens: int | None) -> BenchRequest | None:
    """The prompt is what comes before the first answer, and the reply is as long as that answer."""
    messages = []
    for turn in turns:
        speaker, text = (turn["from"], turn["value"]) if "from" in turn else (turn["role"], turn["content"])
        if speaker in _SHAREGPT_ROLES:
            messages.append({"role": _SHAREGPT_ROLES[speaker], "content": text})
        elif messages and messages[-1]["role"] == "user":
            prompt_tokens = sum(_tokens_in(message["content"]) for message in messages)
            length = output_tokens or _tokens_in(text)
            is_too_short = prompt_tokens < _MIN_TOKENS or (length < _MIN_TOKENS and not output_tokens)
            is_too_long = prompt_tokens > _MAX_PROMPT_TOKENS or prompt_tokens + length > _MAX_TOTAL_TOKENS
            return None if is_too_short or is_too_long else BenchRequest(messages, length)
    return None


def _tokens_in(text: str) -> int:
    return math.ceil(len(text.encode(errors="replace")) / _BYTES_PER_TOKEN)
