"""The commands, with the flags and options of those other than `serve`. Nothing here is slow to import."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from moonlet.config.engine import OPTIONS
from moonlet.config.flag import Flag, set_path
from moonlet.config.flag_values import amount, json_object
from moonlet.config.flags import FLAGS, SERVE_FLAGS
from moonlet.config.foreign_flags import foreign_flags
from moonlet.entrypoints.api.options import ServerOptions
from moonlet.entrypoints.cli.known_gpus import GPUS, GpuModel, gpu_named

_GPU_NAMES = ", ".join(gpu.name for gpu in GPUS)
_DATASETS = "random", "prefix_repetition", "sharegpt", "custom"


class Devices(NamedTuple):
    number: int
    memory: int
    model: GpuModel | None = None


def quantity(text: str) -> int:
    """Reads bytes, or bytes a second. A bare number is in GB."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([MGT])(I?)B?)?(?:/S)?", text.strip().upper())
    if not match or not float(match[1]):
        raise ValueError("it must be a size, such as 32GB or 1.5TiB")
    number, prefix, binary = match.groups()
    base = 1024 if binary else 1000
    power = {"M": 2, "G": 3, "T": 4}[prefix or "G"]
    return int(float(number) * base**power)


def devices(text: str) -> Devices:
    match = re.fullmatch(r"(?:([1-9]\d{0,2}) *[X×*] *)?(.+)", text.strip().upper())
    if not match:
        raise ValueError("it must be like 8x141GB or 8xH200")
    number, kind = match.groups()
    model = gpu_named(kind)
    is_card_name = not kind[0].isdigit() or re.fullmatch(r"\d0\d0", kind)  # A bare 3080 is no size.
    if is_card_name and not model:
        raise ValueError(f"it must be a size, as in 8x141GB, or one of {_GPU_NAMES}")
    return Devices(int(number or 1), int(model.memory) if model else quantity(kind), model)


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


def count(text: str) -> int:
    value = amount(text)
    if value < 1:
        raise ValueError("it must be at least 1")
    return value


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
class ChatCommandOptions:
    inputs: Sequence[str] = ()
    url: str | None = None
    api_key: str | None = None
    system: str | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    thinking: bool | None = None
    speak: str | None = None
    voice: str | None = None
    overwrite: bool = False


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    devices: Devices | None = None
    memory: int | None = None
    bandwidth: int | None = None


@dataclass(frozen=True, kw_only=True)
class DoctorOptions:
    """It has none of its own, and takes the engine's with a model."""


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


@dataclass(frozen=True, kw_only=True)
class DiskOptions:
    download_dir: str | None = None
    weight_cache_dir: str | None = None


@dataclass(frozen=True, kw_only=True)
class RemoveOptions(DiskOptions):
    model: str | None = None
    yes: bool = False


@dataclass(frozen=True, kw_only=True)
class PullOptions:
    """It has only the flags of a model."""


@dataclass(frozen=True, kw_only=True)
class PsOptions:
    url: str = "http://127.0.0.1:8000"
    api_key: str | None = None


@dataclass(frozen=True, kw_only=True)
class BatchOptions(ServerOptions):
    input_file: str | None = None
    output_file: str | None = None
    output_tmp_dir: str | None = None
    overwrite: bool = False
    response_store_bytes: int = 0  # no line can know the id of another line's response


@dataclass(frozen=True, kw_only=True)
class Subcommand:
    """A command is carried out by the function `run` in the module of its name."""

    name: str
    summary: str
    arguments: str = ""  # as the usage line shows them
    positional: str | None = None  # the field that the first argument sets
    options: type
    flags: Mapping[str, Sequence[Flag]]
    takes_model: bool = False  # it loads or plans a model, and so takes the engine's flags
    serves: bool = False  # its options are a server's

    @property
    def borrowed_flags(self) -> list[Flag]:
        """The flags of `serve` that it also takes."""
        if not self.takes_model or self.flags is FLAGS:
            return []
        return [flag for flag in SERVE_FLAGS if flag.field in OPTIONS or flag.treatment != "honoured"]

    @property
    def all_flags(self) -> list[Flag]:
        own = [flag for group in self.flags.values() for flag in group]
        return own + self.borrowed_flags


def _body_field(name: str, read: Any) -> Flag:
    field = name.removeprefix("--").replace("-", "_")
    return Flag(
        name,
        read,
        "Send this field with each request, as `--extra-body` would. Otherwise replies are greedy.",
        "translated",
        translate=lambda value, values: set_path(values, ["extra_body", field], value),
    )


_CHAT = [
    Flag(
        "--url",
        str,
        "Talk to the server at this address instead of loading a model. `--model` then chooses among its models.",
    ),
    Flag("--api-key", str, "The key of the server at `--url`. `OPENAI_API_KEY` does the same."),
    Flag("--system --system-prompt", str, "Start the conversation with this system message."),
    Flag("--max-tokens", count, "The most tokens in a reply."),
    Flag(
        "--temperature",
        float,
        "The sampling temperature. With 0, the likeliest token is always taken. The default is the checkpoint's.",
    ),
    Flag("--thinking", None, "Switch the model's reasoning on, or with `--no-thinking` off."),
    Flag(
        "--speak",
        str,
        "Save the spoken answer to this .wav, .mp3, .flac or .opus file. Later answers go to numbered files.",
    ),
    Flag("--voice", str, "The voice in which `--speak` speaks."),
    Flag("--overwrite", None, "Let `--speak` replace a file that exists."),
]
_PLAN = [
    Flag(
        "--devices",
        devices,
        f"Plan for these GPUs instead of this machine, as in `8x141GB` or `8xH200`. The known names are {_GPU_NAMES}.",
    ),
    Flag(
        "--memory", quantity, "Plan for this much free RAM, as in `32GB`. Without `--devices`, the plan is for a CPU."
    ),
    Flag(
        "--bandwidth",
        quantity,
        "The memory bandwidth of one device, as in `200GB/s`. The ceiling on speed follows from it.",
    ),
]
_BENCH = [
    Flag("--url --base-url", str, "The server's address. It may also be the first argument."),
    Flag("--host", str, "The server's host, if no URL is given."),
    Flag("--port", int, "The server's port, if no URL is given."),
    Flag("--model", str, "The model to ask for. The default is the first that the server lists."),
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
_SERVER_FIELDS_OF_A_BATCH = ("served_model_name", "request_memory_bytes", "max_body_bytes", "max_json_depth", "max_n")
_BATCH = [
    Flag(
        "--input-file -i",
        str,
        "The requests, as an OpenAI batch file. This is a path, a URL, or `-` for standard input.",
    ),
    Flag(
        "--output-file -o",
        str,
        "Where the results go: a path, a URL to PUT them to, or `-` for standard output. A file with earlier results "
        "of the same job is continued.",
    ),
    Flag("--output-tmp-dir", str, "The folder in which results wait to be sent to a URL. The default is `TMPDIR`."),
    Flag(
        "--overwrite",
        None,
        "Start again, whatever the output file holds. It is replaced once a request has been answered.",
    ),
    *(flag for flag in SERVE_FLAGS if flag.field in _SERVER_FIELDS_OF_A_BATCH),
    *foreign_flags("run-batch", "noticed"),
]
_DISK = [
    Flag("--download-dir", str, "The folder with the downloads, if it is not the Hugging Face cache."),
    Flag("--weight-cache-dir", str, "The folder with the repacked weights, if it is not `~/.cache/moonlet`."),
]
_REMOVE = [*_DISK, Flag("--yes -y", None, "Remove the model without asking first.")]
_PS = [
    Flag("--url", str, "The server's address. It may also be the first argument."),
    Flag("--api-key", str, "The server's key. `OPENAI_API_KEY` does the same."),
]

_COMMANDS = [
    Subcommand(
        name="serve",
        summary="Start an OpenAI-compatible server and a playground",
        arguments="[MODEL...]",
        positional="model",
        options=ServerOptions,
        flags=FLAGS,
        takes_model=True,
        serves=True,
    ),
    Subcommand(
        name="chat",
        summary="Talk to a model in the terminal",
        arguments="MODEL [PROMPT] [FILE...]",
        options=ChatCommandOptions,
        flags={"moonlet chat": _CHAT},
        takes_model=True,
    ),
    Subcommand(
        name="run-batch",
        summary="Answer a file of requests",
        arguments="MODEL -i IN -o OUT",
        positional="model",
        options=BatchOptions,
        flags={"moonlet run-batch": _BATCH},
        takes_model=True,
        serves=True,
    ),
    Subcommand(
        name="plan",
        summary="See what fits, before any download",
        arguments="MODEL",
        positional="model",
        options=PlanOptions,
        flags={"moonlet plan": _PLAN},
        takes_model=True,
    ),
    Subcommand(
        name="pull",
        summary="Download a model",
        arguments="MODEL",
        positional="model",
        options=PullOptions,
        flags={},
        takes_model=True,
    ),
    Subcommand(
        name="ps",
        summary="Show the models that a server has loaded",
        arguments="[URL]",
        positional="url",
        options=PsOptions,
        flags={"moonlet ps": _PS},
    ),
    Subcommand(name="list", summary="Show the models on this disk", options=DiskOptions, flags={"moonlet list": _DISK}),
    Subcommand(
        name="remove",
        summary="Delete a model from this disk",
        arguments="MODEL",
        positional="model",
        options=RemoveOptions,
        flags={"moonlet remove": _REMOVE},
    ),
    Subcommand(
        name="bench",
        summary="Measure any OpenAI-compatible server",
        arguments="[serve] [URL]",
        positional="url",
        options=BenchOptions,
        flags={"moonlet bench": _BENCH},
    ),
    Subcommand(
        name="doctor",
        summary="Test this installation, and describe it for a bug report",
        arguments="[MODEL]",
        positional="model",
        options=DoctorOptions,
        flags={},
        takes_model=True,
    ),
]
COMMANDS = {command.name: command for command in _COMMANDS}
