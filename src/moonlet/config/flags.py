"""The flags and variables of `moonlet serve`: one table, from which the parser, --help and the docs come."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from moonlet.common.text import decoded
from moonlet.config.flag import Flag, json_object
from moonlet.config.foreign_flags import NOTICED, REFUSED


def amount(text: str) -> int:
    """32k is 32,000 and 32K is 32,768; likewise m and g."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG]?)", text)):
        raise ValueError("it must be a number, such as 4096 or 32k")
    base = 1024 if match[2].isupper() else 1000
    return int(float(match[1]) * base ** " kmg".index(match[2].lower() or " "))


def space(text: str) -> int:
    """Of bytes: 256MiB, 8GB, or an `amount`."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) *([KMGT])(I?)B", text.upper())):
        if (count := amount(text)) < 10**6:
            raise ValueError("it must be a size, such as 256MiB or 8GB")
        return count
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2]))


def length(text: str) -> int | None:
    return None if text in ("-1", "auto") else amount(text)


def dtype(text: str) -> str:
    return {"half": "float16", "float": "float32"}.get(text, text)


def cache_dtype(text: str) -> str:
    return "fp8" if text.startswith("fp8") else "auto" if text in ("bfloat16", "float16") else text


def device(text: str) -> str:
    return "cuda" if text in ("gpu", "rocm") else text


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


def _log_in(token: str | bool | None) -> dict[str, Any]:
    """The Hub's client reads the variable, in every rank. Settings are printed and sent to other machines."""
    if isinstance(token, str) and token.lower() not in ("true", "false"):
        os.environ["HF_TOKEN"] = token
    return {}


def _same_as(names: str, read: Callable[[str], Any] | None, help: str, means: Callable[[Any], dict[str, Any]]) -> Flag:
    return Flag(names, read, f"The same as {help}", "translated", means=means)


def _draft_key(name: str, read: Callable[[str], Any], key: str) -> Flag:
    return _same_as(name, read, f"`--speculative-config.{key}`", lambda value: {f"speculative_config.{key}": value})


FLAGS: dict[str, list[Flag]] = {
    "Model": [
        Flag(
            "--model --model-path", str, "A name on the Hugging Face Hub or a folder; or give it as the first argument"
        ),
        Flag("--config", str, "A YAML file of flags. Those on the command line win", "translated"),
        Flag(
            "--hf-token", str, "For gated and private models; also `HF_TOKEN`", "translated", means=_log_in, bare=True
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
            "Keep repacked weights on disk for a quick next start: quantized ones, and others of 0.25 to 4 GiB",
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
        Flag("--ssl-certfile", str, "Serve HTTPS with this certificate chain, in PEM"),
        Flag("--ssl-keyfile", str, "Its private key, if that is in another file"),
        Flag("--ssl-ca-certs", str, "The authorities that sign clients' certificates"),
        Flag("--ssl-cert-reqs", int, "A client's certificate is not asked for (0), optional (1) or required (2)"),
        Flag("--ssl-ciphers", str, "OpenSSL's list of ciphers, for TLS 1.2"),
        Flag("--root-path", str, "A proxy's prefix. Routes answer with it and without it"),
        Flag("--allowed-origins", json_list, "Origins that browsers may call from (CORS)"),
        Flag("--allowed-methods", json_list, "Methods that browsers may use"),
        Flag("--allowed-headers", json_list, "Headers that browsers may send"),
        Flag("--allow-credentials", None, "Let browsers send credentials"),
        Flag("--shutdown-timeout", int, "Seconds that running requests get to finish after SIGTERM"),
        Flag("--sse-keep-alive-interval", float, "Seconds between comments on a silent stream; 0 for none"),
    ],
    "Logs and traces": [
        Flag("--log-format", str, "`text`, or `json` for an object on each line"),
        Flag("--uvicorn-log-level --log-level", str.lower, "From `warning` up, requests get no line"),
        Flag("--disable-uvicorn-access-log", None, "Requests get no line"),
        Flag("--disable-access-log-for-endpoints", str, "Paths that get no line"),
        Flag(
            "--enable-log-requests", None, "Add the sampling parameters to the line, and write it despite those above"
        ),
        Flag("--max-log-len", int, "With that, also add this many characters of the prompt"),
        Flag("--disable-log-requests", None, "An older way to ask for the default", "translated"),
        Flag("--otlp-traces-endpoint", str, "An OpenTelemetry collector. Needs `moonlet[otel]`"),
    ],
    "Engine": [
        Flag(
            "--max-model-len --context-length",
            length,
            "Prompt plus reply. `32k` is 32,000, `32K` is 32,768; `auto` takes what fits",
        ),
        Flag("--max-num-seqs --max-running-requests", int, "Most requests in a step of each engine"),
        Flag("--scheduling-policy", str, "With `priority`, a request whose `priority` is lower starts sooner"),
        Flag(
            "--max-num-batched-tokens",
            amount,
            "Most tokens in a step, by default 8,192 on a GPU and 1,024 on a CPU; longer prompts are read in chunks",
        ),
        Flag(
            "--gpu-memory-utilization --device-memory-utilization --mem-fraction-static",
            float,
            "The share of each GPU's memory to fill",
        ),
        Flag(
            "--kv-cache-dtype",
            cache_dtype,
            "`fp8` halves the cache, as unscaled E4M3. On a CPU, it and `int8` give scaled int8 where that suits",
        ),
        Flag(
            "--kv-cache-memory-bytes",
            amount,
            "Size of each rank's cache. On a CPU the default is 4 GiB, or one full context if that is more",
        ),
        Flag("--enable-prefix-caching", None, "Reuse the cache of a prompt's start"),
        Flag("--prefix-cache-dir", str, "Also keep it in this folder, which is safe to delete and to share"),
        Flag("--prefix-cache-size", space, "The most that the folder holds, for all who share it"),
        Flag("--kv-offloading-size", float, "GiB of RAM that also keep a GPU's, for all ranks of an engine together"),
        Flag(
            "--enforce-eager --disable-cuda-graph", None, "Do not replay decode steps, as CUDA graphs or as recordings"
        ),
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
    "Models larger than memory": [
        Flag("--cpu-moe -cmoe", None, "Beside a GPU, keep all routed experts in RAM and multiply them on the CPU"),
        Flag("--n-cpu-moe -ncmoe", int, "The same for those of each rank's first so many layers"),
        Flag("--cpu-offload-gb", float, "The same for as many layers as take this many GiB off each GPU"),
        Flag("--expert-cache", space, "Keep this much of each rank's experts in RAM, and read the rest from disk"),
    ],
    "Several devices": [
        Flag(
            "--tensor-parallel-size -tp --tp --tp-size",
            int,
            "Ranks that split each layer. A rank is a GPU, or a process on a CPU",
        ),
        Flag("--pipeline-parallel-size -pp --pp-size", int, "Stages of consecutive layers, each with that many ranks"),
        Flag(
            "--data-parallel-size -dp --dp --dp-size",
            int,
            "Engines behind one address, each with its own requests, cache, and tensor and pipeline ranks",
        ),
        Flag(
            "--enable-expert-parallel -ep",
            None,
            "Give each rank whole experts instead of a slice of each. Several engines then share one set of them",
        ),
        Flag(
            "--enable-dp-attention",
            None,
            "SGLang's way to ask for that: `--dp-size` engines divide the `--tp-size` ranks between them",
            "translated",
        ),
        Flag(
            "--all-reduce-quantization",
            str,
            "Compress the large sums of prompts; also `VLLM_ROCM_QUICK_REDUCE_QUANTIZATION`",
        ),
        Flag("--nnodes -n", int, "Machines, which get equally many ranks"),
        Flag("--node-rank -r", int, "Which of them this is. The first serves"),
        Flag("--master-addr", str, "The first machine's address, as the others reach it"),
        Flag("--master-port", int, "Where the ranks meet there"),
        Flag(
            "--data-parallel-size-local -dpl", int, "Engines on this machine, which may be none; by default its share"
        ),
        Flag("--data-parallel-start-rank -dpr", int, "The first of them, on a headless machine"),
        Flag("--data-parallel-address -dpa", str, "The serving machine's address; by default `--master-addr`"),
        Flag("--data-parallel-rpc-port -dpp", int, "Where the other machines' engines call it"),
        Flag("--headless", None, "Serve no API, as every machine but the first does anyway"),
    ],
    "Replies": [
        Flag("--seed", int, "Seeds requests that bring no seed, and dummy weights"),
        Flag("--generation-config", str, "`auto` takes sampling defaults from the checkpoint; `vllm` does not"),
        Flag(
            "--override-generation-config",
            json_object,
            "Sampling defaults that come before the checkpoint's. Its `max_new_tokens` bounds every reply",
        ),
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
        Flag("--max-realtime-sessions", int, "Most open WebSockets of /v1/realtime; further ones get a 503"),
        Flag("--realtime-idle-timeout", float, "Seconds without an event or a reply after which one is closed"),
        Flag("--response-store-bytes", amount, "RAM for the stored responses of /v1/responses; 0 for none"),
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
    "Other spellings": [
        _draft_key("--spec-method", str, "method"),
        _draft_key("--spec-model", str, "model"),
        _draft_key("--spec-tokens", int, "num_speculative_tokens"),
        _same_as(
            "--disable-radix-cache",
            None,
            "`--no-enable-prefix-caching`",
            lambda off: {"enable_prefix_caching": not off},
        ),
        _same_as(
            "--disable-mm-preprocessor-cache",
            None,
            "`--mm-processor-cache-gb 0`",
            lambda value: {"mm_processor_cache_gb": 0} if value else {},
        ),
    ],
    "Accepted from vLLM": NOTICED,
    "Refused": REFUSED,
}

# Variables that start so tune vLLM's kernels and connectors, and get one notice between them.
NOTICED_VARIABLES = ("VLLM_", "AITER_")
API_KEY_VARIABLE = "VLLM_API_KEY"
PROCESS_VARIABLE = "VLLM_ENABLE_V1_MULTIPROCESSING"
COMPRESSION_VARIABLE = "VLLM_ROCM_QUICK_REDUCE_QUANTIZATION"
COMPRESSIONS = {"INT4": "int4", "INT6": "int8", "INT8": "int8", "FP": None, "NONE": None}  # never coarser than asked
