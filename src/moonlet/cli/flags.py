"""The flags and variables of `moonlet serve`: one table, from which the parser, --help and the docs come."""

import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from moonlet.settings import CHOICES
from moonlet.text import decoded


def amount(text: str) -> int:
    """32k is 32,000 and 32K is 32,768; likewise m and g."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG]?)", text)):
        raise ValueError("it must be a number, such as 4096 or 32k")
    base = 1024 if match[2].isupper() else 1000
    return int(float(match[1]) * base ** " kmg".index(match[2].lower() or " "))


def length(text: str) -> int | None:
    return None if text in ("-1", "auto") else amount(text)


def dtype(text: str) -> str:
    return {"half": "float16", "float": "float32"}.get(text, text)


def cache_dtype(text: str) -> str:
    return "fp8" if text.startswith("fp8") else "auto" if text in ("bfloat16", "float16") else text


def device(text: str) -> str:
    return "cuda" if text in ("gpu", "rocm") else text


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(os.fsencode(text)), dict):
        raise ValueError("it must be a JSON object")
    return value


def json_list(text: str) -> list[str]:
    if not isinstance(value := json.loads(os.fsencode(text)), list):
        raise ValueError('it must be a JSON list, such as ["*"]')
    return value


def speculation(text: str) -> dict[str, Any]:
    return {"method": text} if text.isalpha() else json_object(text)


def template(text: str) -> str:
    if "{" in text:
        return text
    if not (source := decoded(Path(text).expanduser().read_bytes())):
        raise ValueError("the file is empty, or is not text")
    return source


def compilation(text: str) -> object:
    return int(text) if text.isdigit() else json_object(text)


@dataclass(frozen=True)
class Flag:
    """`read` parses the value; a flag without one is a switch, and has a `--no-` form.

    An honoured flag sets the field of its name in `Settings` or `ServerOptions`. A noticed one has no effect.
    A refused one stops the launch. Those two treat a value that is `harmless` as if it were honoured.
    """

    names: str
    read: Callable[[str], Any] | None
    help: str
    treatment: Literal["honoured", "noticed", "refused"] = "honoured"
    many: bool = False
    harmless: Callable[[Any], bool] = lambda value: False

    @property
    def name(self) -> str:
        return self.names.split()[0]

    @property
    def field(self) -> str:
        return self.name.removeprefix("--").replace("-", "_")

    @property
    def choices(self) -> Sequence[str] | None:
        return CHOICES.get(self.field)


def _always(names: str, read: Callable[[str], Any] | None, help: str) -> Flag:
    return Flag(names, read, help, "noticed", harmless=bool)


def _noticed(names: str, read: Callable[[str], Any] | None, help: str, *harmless: object) -> Flag:
    return Flag(names, read, help, "noticed", harmless=lambda value: value in harmless)


def _replicas(names: str, read: Callable[[str], Any] | None, *harmless: object) -> Flag:
    help = "run several servers behind a router instead"
    return Flag(names, read, help, "refused", harmless=lambda value: value in harmless)


_OWN_KERNELS = "moonlet has one set of kernels, chosen for the hardware"
_NO_COMPILER = "moonlet has no graph compiler"

FLAGS: dict[str, list[Flag]] = {
    "Model": [
        Flag(
            "--model --model-path", str, "A name on the Hugging Face Hub or a folder; or give it as the first argument"
        ),
        Flag("--revision", str, "The Hub branch, tag or commit"),
        Flag("--download-dir", str, "Where Hub files are kept, instead of the Hugging Face cache"),
        Flag("--mmproj", str, "The GGUF file with the towers, by path or name. By default the one beside the model"),
        Flag("--load-format", str, "`dummy` makes up seeded random weights from config.json, for benchmarks"),
        Flag("--dtype", dtype, "Type of unquantized weights. `float32` also turns off every lossy shortcut"),
        Flag("--quantization -q", str, "`int8` and `int4` quantize while loading; a stored format's name is checked"),
        Flag("--quantize-towers", None, "Keep the vision and audio towers in int8: faster, and slightly less exact"),
        Flag(
            "--weight-cache",
            None,
            "Keep repacked weights on disk for a quick next start: quantized ones, and others of 1 to 4 GiB",
        ),
        Flag("--weight-cache-dir", str, "Where; by default `~/.cache/moonlet`. It is safe to delete"),
        Flag("--language-model-only", None, "Load no towers, and refuse media"),
        Flag("--speech", None, "`--no-speech` leaves Qwen3-Omni's talker unloaded"),
        Flag("--dry-run", None, "Print the settings, notices and memory plan from config.json alone, and exit"),
    ],
    "Server": [
        Flag("--host", str, "The address to listen on"),
        Flag("--port", int, "The port to listen on; 0 takes a free one"),
        Flag("--served-model-name", str, "Names that requests may use; replies carry the first", many=True),
        Flag(
            "--api-key", str, "Keys that open every route but health and the playground; also `VLLM_API_KEY`", many=True
        ),
        Flag("--allowed-origins", json_list, "Origins that browsers may call from (CORS)"),
        Flag("--allowed-methods", json_list, "Methods that browsers may use"),
        Flag("--allowed-headers", json_list, "Headers that browsers may send"),
        Flag("--allow-credentials", None, "Let browsers send credentials"),
        Flag("--shutdown-timeout", int, "Seconds that running requests get to finish after SIGTERM"),
        Flag("--sse-keep-alive-interval", float, "Seconds between comments on a silent stream; 0 for none"),
    ],
    "Engine": [
        Flag("--max-model-len", length, "Prompt plus reply. `32k` is 32,000, `32K` is 32,768; `auto` takes what fits"),
        Flag("--max-num-seqs", int, "Most requests in a step"),
        Flag(
            "--max-num-batched-tokens",
            amount,
            "Most tokens in a step, by default 8,192 on a GPU and 1,024 on a CPU; longer prompts are read in chunks",
        ),
        Flag("--gpu-memory-utilization", float, "The share of each GPU's memory to fill"),
        Flag("--kv-cache-dtype", cache_dtype, "`fp8` halves a GPU's cache, as unscaled E4M3"),
        Flag(
            "--kv-cache-memory-bytes",
            amount,
            "Size of each rank's cache. On a CPU the default is 4 GiB, or one full context if that is more",
        ),
        Flag("--enable-prefix-caching", None, "Reuse the cache of a prompt's start"),
        Flag("--enforce-eager", None, "Do not replay decode steps, as CUDA graphs or as recordings"),
        Flag(
            "--batch-invariant",
            None,
            "On a CPU, keep Kimi's long prompts bit-exact in any batch too, at some cost in speed",
        ),
        Flag(
            "--engine-process",
            None,
            "Run the model in a process of its own: the default on a GPU; also `VLLM_ENABLE_V1_MULTIPROCESSING`",
        ),
        Flag(
            "--speculative-config -sc",
            speculation,
            "vLLM's JSON, with the method `ngram` or `eagle3`; or `none`. By default a CPU drafts n-grams",
        ),
        Flag("--device", device, "`auto` takes a GPU if there is one. `cuda` stands for AMD's too"),
        Flag("--kernels", str, "A CPU's instruction set, the GPU's kernels, or the plain-torch reference"),
        Flag("--threads", int, "For each rank. By default its share of the physical cores, within any CPU quota"),
    ],
    "Several devices": [
        Flag(
            "--tensor-parallel-size -tp --tp",
            int,
            "Ranks that split each layer. A rank is a GPU, or a process on a CPU",
        ),
        Flag("--pipeline-parallel-size -pp", int, "Stages of consecutive layers, each with that many ranks"),
        Flag("--enable-expert-parallel -ep", None, "Give each rank whole experts instead of a slice of each"),
        Flag(
            "--all-reduce-quantization",
            str,
            "Compress the large sums of prompts; also `VLLM_ROCM_QUICK_REDUCE_QUANTIZATION`",
        ),
        Flag("--nnodes", int, "Machines, which get equally many ranks"),
        Flag("--node-rank", int, "Which of them this is. The first serves"),
        Flag("--master-addr", str, "The first machine's address, as the others reach it"),
        Flag("--master-port", int, "Where the ranks meet there"),
        Flag("--headless", None, "Serve no API, as every machine but the first does anyway"),
    ],
    "Replies": [
        Flag("--seed", int, "Seeds requests that bring no seed, and dummy weights"),
        Flag("--generation-config", str, "`auto` takes sampling defaults from the checkpoint; `vllm` does not"),
        Flag("--max-logprobs", int, "Most alternatives reported for a token"),
        Flag("--chat-template", template, "A Jinja template, or a file that holds one"),
        Flag("--default-chat-template-kwargs", json_object, "Template variables that a request may override"),
        Flag("--reasoning-parser", str, "How reasoning is marked; by default the model's own way"),
        Flag("--tool-call-parser", str, "How tool calls are marked; by default the model's own way"),
        Flag(
            "--tool-strict-level", str, "What automatic calls are held to: nothing, their names, or their schemas too"
        ),
    ],
    "Media": [
        Flag(
            "--limit-mm-per-prompt", json_object, 'Items of each kind in a prompt, as in `{"image": 4}`; otherwise 999'
        ),
        Flag("--mm-processor-kwargs", json_object, "Defaults for the request field of that name"),
        Flag("--media-io-kwargs", json_object, "Defaults for the request field of that name"),
        Flag("--mm-processor-cache-gb", float, "GiB of decoded and resized media to keep; 0 for none"),
        Flag(
            "--max-video-tokens", amount, "A video is sampled more sparsely to stay within this, and 3/4 of the context"
        ),
        Flag("--allowed-local-media-path", str, "The folder that `file:` URLs may read"),
        Flag(
            "--allowed-media-domains",
            str,
            "The only hosts to fetch from. Private addresses must be named here",
            many=True,
        ),
    ],
    "Limits": [
        Flag(
            "--request-memory-bytes",
            amount,
            "RAM for all requests' bodies, media and responses: 3 GiB, or beside a GPU a quarter of what is free",
        ),
        Flag("--client-timeout", float, "Seconds in which a client must send or take each MiB"),
        Flag("--max-body-bytes", amount, "Largest request body"),
        Flag("--max-json-depth", int, "Deepest nesting in a request"),
        Flag("--max-open-requests", int, "Most requests running or queued; further ones get a 503 with Retry-After"),
        Flag("--max-n", int, "Most replies to one prompt"),
        Flag(
            "--max-prompt-chars",
            amount,
            "Longest text to tokenize. By default 16 for each token of the context, or 1m if that is more",
        ),
        Flag("--max-schema-bytes", amount, "Largest output format, or all tools together"),
        Flag("--max-media-bytes", amount, "Largest file fetched from a URL"),
        Flag("--media-fetch-timeout", float, "Seconds to fetch one URL, redirects included"),
        Flag("--max-image-pixels", amount, "Most pixels in an image or a video frame"),
        Flag("--max-video-frames", amount, "Most frames in a video file, sampled or not"),
        Flag("--max-audio-seconds", int, "Longest sound"),
        Flag("--max-pdf-pages", int, "Most pages in a PDF"),
    ],
    "Accepted from vLLM": [
        _always("--enable-auto-tool-choice", None, "it is always on"),
        _always("--enable-prompt-tokens-details", None, "it is always on"),
        _always("--trust-request-mm-kwargs", None, "it is always on"),
        _always("--enable-chunked-prefill", None, "it is always on"),
        _noticed("--trust-remote-code", None, "no code from a checkpoint is ever run"),
        _noticed("--tokenizer", str, "the model's own is used, which a GGUF file holds too"),
        _noticed("--hf-config-path", str, "the model's own is used, which a GGUF file holds too"),
        _noticed("--block-size", int, "a page holds 16 tokens", 16),
        _noticed("--decode-context-parallel-size -dcp", int, "a request's cache is not split", 1),
        _noticed("--mm-encoder-tp-mode", str, "encoders are whole on each rank, which share out the items", "data"),
        _noticed("--mm-processor-cache-type", str, "one process prepares all media"),
        _noticed("--moe-backend", str, _OWN_KERNELS),
        _noticed("--attention-backend", str, _OWN_KERNELS),
        _noticed("--attention-config -ac", json_object, _OWN_KERNELS),
        _noticed("--all2all-backend", str, _OWN_KERNELS),
        _noticed("--compilation-config -cc", compilation, _NO_COMPILER),
        _noticed("--max-cudagraph-capture-size", int, "every batch size has a graph"),
        _noticed("--async-scheduling", None, "on a GPU it is always on", True),
        _noticed("--disable-hybrid-kv-cache-manager", None, "all layers share one cache layout"),
        _noticed("--disable-log-requests", None, "requests are never logged"),
        _noticed("--disable-log-stats", None, "statistics are only at /metrics"),
        _noticed("--swap-space", float, "preempted requests are computed again"),
    ],
    "Refused": [
        Flag("--kv-transfer-config", json_object, "caches are not shared between servers, nor offloaded", "refused"),
        _replicas("--data-parallel-size -dp", int, 1),
        _replicas("--data-parallel-rank", int),
        _replicas("--data-parallel-address", str),
        _replicas("--data-parallel-rpc-port", int),
        _replicas("--data-parallel-hybrid-lb", None, False),
    ],
}

# Variables that start so tune vLLM's kernels and connectors, and get one notice between them.
NOTICED_VARIABLES = ("VLLM_", "AITER_")
API_KEY_VARIABLE = "VLLM_API_KEY"
PROCESS_VARIABLE = "VLLM_ENABLE_V1_MULTIPROCESSING"
COMPRESSION_VARIABLE = "VLLM_ROCM_QUICK_REDUCE_QUANTIZATION"
COMPRESSIONS = {"INT4": "int4", "INT6": "int8", "INT8": "int8", "FP": None, "NONE": None}  # never coarser than asked
