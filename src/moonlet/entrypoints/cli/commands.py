"""The commands, with the flags of those other than `serve`. Nothing here is slow to import."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from moonlet.config import foreign_flags
from moonlet.config.flag import Flag, json_object, noticed
from moonlet.config.flags import FLAGS, amount
from moonlet.entrypoints.api.options import ServerOptions

# As their makers state them: bytes, and bytes a second.
GPUS = {"H100": (80e9, 3.35e12), "H200": (141e9, 4.8e12), "MI300X": (192e9, 5.3e12), "MI355X": (288e9, 8e12)}


class Devices(NamedTuple):
    number: int
    memory: int


def quantity(text: str) -> int:
    """Of bytes, or bytes a second. A bare number is in GB."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([MGT])(I?)B?)?(?:/S)?", text.strip().upper())) or not float(
        match[1]
    ):
        raise ValueError("it must be a size, such as 32GB or 1.5TiB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** (2 + "MGT".index(match[2] or "G")))


def devices(text: str) -> Devices:
    if not (match := re.fullmatch(r"(?:([1-9]\d{0,2}) *[X×*] *)?(.+)", text.strip().upper())):
        raise ValueError("it must be like 8x141GB or 8xH200")
    return Devices(int(match[1] or 1), int(GPUS[match[2]][0]) if match[2] in GPUS else quantity(match[2]))


def count(text: str) -> int:
    if (value := amount(text)) < 1:
        raise ValueError("it must be at least 1")
    return value


def rate(text: str) -> float:
    if not (value := float(text)) > 0:
        raise ValueError("it must be above 0")
    return value


def picture_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d{0,3})[x×]([1-9]\d{0,3})", text)):
        raise ValueError("it must be like 1024x768")
    return int(match[1]), int(match[2])


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    inputs: Sequence[str] = ()
    url: str | None = None
    api_key: str | None = None
    system: str | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    thinking: bool | None = None
    speak: str | None = None
    voice: str | None = None


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    devices: Devices | None = None
    memory: int | None = None
    bandwidth: int | None = None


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
    output_tokens: int = 128
    image: tuple[int, int] | None = None
    ignore_eos: bool = True
    request_rate: float = math.inf
    seed: int | None = None
    extra_body: Mapping[str, Any] | None = None
    json: bool = False
    save_result: bool = False
    result_dir: str = "."
    result_filename: str | None = None

    @staticmethod
    def of_vllm(given: Mapping[str, Any]) -> dict[str, Any]:
        """With the defaults of `vllm bench serve`, which sends all its requests at once."""
        requests = given.get("requests", 1000)
        return {"requests": requests, "concurrency": requests, "input_tokens": 1024, **given}


@dataclass(frozen=True, kw_only=True)
class DiskOptions:
    download_dir: str | None = None
    weight_cache_dir: str | None = None


@dataclass(frozen=True, kw_only=True)
class RemoveOptions(DiskOptions):
    model: str | None = None
    yes: bool = False


@dataclass(frozen=True, kw_only=True)
class BatchOptions(ServerOptions):
    input_file: str | None = None
    output_file: str | None = None
    overwrite: bool = False
    response_store_bytes: int = 0  # no line can know the id of another's response


@dataclass(frozen=True)
class Command:
    """The function `run` of the module of its name carries it out."""

    name: str
    summary: str
    arguments: str
    options: type | None
    flags: Mapping[str, Sequence[Flag]]
    takes_model: bool = False  # and with it the flags of the engine


_CHAT = [
    Flag("--url", str, "Talk to this running server, and load nothing. `--model` then chooses among its models"),
    Flag("--api-key", str, "That server's; also `OPENAI_API_KEY`"),
    Flag("--system --system-prompt", str, "The system prompt"),
    Flag("--max-tokens", count, "Most tokens in a reply"),
    Flag("--temperature", float, "0 for the likeliest token; by default the checkpoint's advice"),
    Flag("--thinking", None, "Switch reasoning on or off"),
    Flag("--speak", str, "Save the spoken answer to this .wav, .mp3, .flac or .opus file; later ones are numbered"),
    Flag("--voice", str, "In which voice"),
]
_PLAN = [
    Flag("--devices", devices, f"GPUs, as in `8x141GB`, or by name: {', '.join(GPUS)}. By default this machine"),
    Flag("--memory", quantity, "The free RAM, as in `32GB`: of a CPU alone, or beside `--devices`"),
    Flag("--bandwidth", quantity, "Of one device's memory, as in `200GB/s`, for the ceiling on speed"),
]
_BENCH = [
    Flag("--url --base-url", str, "The server; or give it as the first argument"),
    Flag("--host", str, "The server's address, if there is no URL"),
    Flag("--port", int, "Its port"),
    Flag("--model", str, "By default the first that the server lists"),
    Flag("--served-model-name", str, "The name to send, where `--model` names the checkpoint"),
    Flag("--api-key", str, "Also `OPENAI_API_KEY`"),
    Flag("--requests --num-prompts", count, "How many in all; by default four for each stream"),
    Flag("--concurrency --max-concurrency", count, "How many at once"),
    Flag("--request-rate", rate, "How many arrive in a second, at random times"),
    Flag("--input-tokens --input-len --random-input-len", count, "About how long each random prompt is"),
    Flag("--output-tokens --output-len --random-output-len", count, "How long each reply is"),
    Flag("--image", picture_size, "Add a random picture of this size to each prompt, as in `1024x768`"),
    Flag("--ignore-eos", None, "Run each reply to its full length; `--no-ignore-eos` for a server that refuses this"),
    Flag("--seed", int, "Repeats a run's prompts, which the server may then have cached"),
    Flag("--extra-body", json_object, "More fields for each request"),
    Flag("--json", None, "Print JSON instead of a table"),
    Flag("--save-result", None, "Also write a JSON file, with vLLM's names for the figures"),
    Flag("--result-dir", str, "In which folder"),
    Flag("--result-filename", str, "Under which name; by default one with the time"),
    *foreign_flags.BENCH,
]
_AS_SERVED = ("served_model_name", "request_memory_bytes", "max_body_bytes", "max_json_depth", "max_n")
_BATCH = [
    Flag("--input-file -i", str, "The requests, as in OpenAI's batch files: a path, a URL, or `-` for standard input"),
    Flag("--output-file -o", str, "The results: a path, a URL to PUT them to, or `-`. A file is continued"),
    Flag("--overwrite", None, "Start again, whatever the output file holds"),
    *(flag for group in FLAGS.values() for flag in group if flag.field in _AS_SERVED),
    *noticed("results for a URL wait in `TMPDIR`", "--output-tmp-dir="),
    *noticed("a batch opens no port, and reports its progress on standard error", "--enable-metrics --url= --port="),
]
_DISK = [
    Flag("--download-dir", str, "Where Hub files are kept, if not in the Hugging Face cache"),
    Flag("--weight-cache-dir", str, "Where packed weights are kept, if not in `~/.cache/moonlet`"),
]
_REMOVE = [*_DISK, Flag("--yes -y", None, "Do not ask first")]

COMMANDS = {
    command.name: command
    for command in (
        Command("serve", "Start an OpenAI-compatible server and a playground", "MODEL", ServerOptions, FLAGS, True),
        Command(
            "chat",
            "Talk to a model in the terminal",
            "MODEL [PROMPT] [FILE...]",
            ChatOptions,
            {"moonlet chat": _CHAT},
            True,
        ),
        Command(
            "run-batch",
            "Answer a file of requests",
            "MODEL -i IN -o OUT",
            BatchOptions,
            {"moonlet run-batch": _BATCH},
            True,
        ),
        Command("plan", "See what fits, before any download", "MODEL", PlanOptions, {"moonlet plan": _PLAN}, True),
        Command("list", "Show the models on this disk", "", DiskOptions, {"moonlet list": _DISK}),
        Command("remove", "Delete a model from this disk", "MODEL", RemoveOptions, {"moonlet remove": _REMOVE}),
        Command(
            "bench", "Measure any OpenAI-compatible server", "[serve] [URL]", BenchOptions, {"moonlet bench": _BENCH}
        ),
        Command("doctor", "Test this installation, and describe it for a bug report", "", None, {}),
    )
}
