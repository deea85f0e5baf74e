"""The flags and options of `moonlet bench`."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from moonlet.config.flag import Flag, set_path
from moonlet.config.flag_values import amount, count, json_object
from moonlet.config.foreign_flags import foreign_flags

_DATASETS = "random", "prefix_repetition", "sharegpt", "custom"


def dataset_name(text: str) -> str:
    if text not in _DATASETS:
        raise ValueError(f"it must be one of {', '.join(_DATASETS)}")
    return text


def output_length(text: str) -> int | None:
    """As in vLLM, -1 leaves the length to the data set."""
    return None if text == "-1" else count(text)


def objective(text: str) -> tuple[str, float]:
    latency, _, milliseconds = text.partition(":")
    if latency not in ("ttft", "tpot", "e2el") or not re.fullmatch(r"\d+(\.\d+)?", milliseconds):
        raise ValueError("it must be ttft, tpot or e2el with a limit in milliseconds, as in ttft:500")
    return latency, float(milliseconds)


def rate(text: str) -> float:
    value = float(text)
    if not value > 0:
        raise ValueError("it must be above 0")
    return value


def fraction(text: str) -> float:
    value = float(text)
    if not 0 <= value < 1:
        raise ValueError("it must be at least 0, and less than 1")
    return value


def picture_size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d{0,3})[x×]([1-9]\d{0,3})", text)
    if not match:
        raise ValueError("it must be like 1024x768")
    return int(match[1]), int(match[2])


def key_and_value(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise ValueError("it must be like KEY=VALUE")
    return key.strip(), value.strip()


@dataclass(frozen=True, kw_only=True)
class BenchOptions:
    url: str | None = None
    host: str = "127.0.0.1"
    port: int = 8000
    model: str | None = None
    served_model_name: str | None = None
    api_key: str | None = None
    requests: int | None = None
    concurrency: int = 1
    input_tokens: int = 128
    output_tokens: int | None = None
    dataset_name: str | None = None
    dataset_path: str | None = None
    disable_shuffle: bool = False
    oversample: bool = True
    num_prefixes: int | None = None
    suffix_tokens: int = 256
    goodput: Sequence[tuple[str, float]] = ()
    random_range_ratio: float = 0
    random_prefix_len: int = 0
    image: tuple[int, int] | None = None
    ignore_eos: bool = True
    request_rate: float = math.inf
    seed: int | None = None
    extra_body: Mapping[str, Any] | None = None
    json: bool = False
    save_result: bool = False
    append_result: bool = False
    result_dir: str = "."
    result_filename: str | None = None
    label: str | None = None
    metadata: Sequence[tuple[str, str]] = ()


def _body_field(name: str, read: Any) -> Flag:
    field = name.removeprefix("--").replace("-", "_")
    return Flag(
        name,
        read,
        "Send this field with each request, as `--extra-body` would. Otherwise replies are greedy.",
        "translated",
        translate=lambda value, values: set_path(values, ["extra_body", field], value),
    )


BENCH_FLAGS = [
    Flag("--url --base-url", str, "The server's address. It may also be the first argument."),
    Flag("--host", str, "The server's host, if no URL is given."),
    Flag("--port", int, "The server's port, if no URL is given."),
    Flag("--model", str, "The model to ask for. The default is the server's first that generates text."),
    Flag("--served-model-name", str, "The name to send, if it differs from `--model`."),
    Flag("--api-key", str, "The server's key. `OPENAI_API_KEY` does the same."),
    Flag(
        "--requests --num-prompts", count, "How many requests to send. The default is four for each stream or prefix."
    ),
    Flag("--concurrency --max-concurrency", count, "How many requests may be open at once."),
    Flag("--request-rate", rate, "How many requests arrive in a second, on average and at random times."),
    Flag("--input-tokens --input-len --random-input-len", count, "About how many tokens each random prompt has."),
    Flag(
        "--output-tokens --output-len --random-output-len --sharegpt-output-len --custom-output-len "
        "--prefix-repetition-output-len",
        output_length,
        "How many tokens each reply has. The default is 128 for random prompts, and otherwise what the data set says.",
    ),
    Flag("--dataset-path", str, "Take the prompts from this ShareGPT or JSONL file."),
    Flag(
        "--dataset-name",
        dataset_name,
        "`random`, `prefix_repetition` for random prompts that share prefixes, or `sharegpt` or `custom` for a file.",
    ),
    Flag("--disable-shuffle", None, "Send a file's requests in its order."),
    Flag("--oversample", None, "Repeat the requests of a file that has fewer than `--requests`."),
    Flag("--random-range-ratio", fraction, "Vary both lengths at random, by up to this share in either direction."),
    Flag(
        "--random-prefix-len --prefix-repetition-prefix-len",
        amount,
        "Start every prompt with a shared prefix of about this many tokens. `prefix_repetition` has 256.",
    ),
    Flag(
        "--num-prefixes --prefix-repetition-num-prefixes",
        count,
        "How many different prefixes the prompts take in turn. The default is 1, and 10 for `prefix_repetition`.",
    ),
    Flag(
        "--suffix-tokens --prefix-repetition-suffix-len",
        count,
        "About how many tokens follow the prefix, for `prefix_repetition`.",
    ),
    Flag(
        "--goodput",
        objective,
        "Also count the requests that meet all of these limits in milliseconds, as in `ttft:500 tpot:50 e2el:9000`.",
        many=True,
    ),
    Flag("--image", picture_size, "Add a random picture of this size to each prompt, as in `1024x768`."),
    Flag(
        "--ignore-eos",
        None,
        "Run each reply to its full length. Use `--no-ignore-eos` for a server that refuses this field.",
    ),
    Flag(
        "--seed", int, "The seed of the prompts. A server may have cached those of an earlier run with the same seed."
    ),
    Flag("--extra-body", json_object, "More fields to send with each request, as JSON."),
    _body_field("--temperature", float),
    _body_field("--top-p", float),
    _body_field("--top-k", int),
    _body_field("--min-p", float),
    _body_field("--frequency-penalty", float),
    _body_field("--presence-penalty", float),
    _body_field("--repetition-penalty", float),
    _body_field("--chat-template-kwargs", json_object),
    Flag("--json", None, "Print JSON instead of a table."),
    Flag("--save-result", None, "Also write the figures to a JSON file, under the names that vLLM gives them."),
    Flag("--append-result", None, "Add the figures to that file as a new line, and keep those that it holds."),
    Flag("--result-dir", str, "The folder for that file."),
    Flag(
        "--result-filename",
        str,
        "The name of that file. It may replace an earlier result, but no other kind of file. The default name has the "
        "time in it.",
    ),
    Flag("--label", str, "Record this label in that file."),
    Flag("--metadata", key_and_value, "Record these `KEY=VALUE` pairs in that file.", many=True),
    *foreign_flags("bench", "noticed"),
    *foreign_flags("bench", "refused"),
]
