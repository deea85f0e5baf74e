"""The flags of `moonlet serve`, under vLLM's names."""

import argparse
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, get_args

from moonlet.settings import Dtype, Kernels, Quantization, Settings


@dataclass(frozen=True)
class Launch:
    settings: Settings
    host: str = "127.0.0.1"
    port: int = 8000
    served_model_name: Sequence[str] = ()


def amount(text: str) -> int:
    """32k is 32,000 and 32K is 32,768; likewise m and g."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG]?)", text)):
        raise ValueError(text)
    base = 1024 if match[2].isupper() else 1000
    return int(float(match[1]) * base ** " kmg".index(match[2].lower() or " "))


def length(text: str) -> int | None:
    return None if text in ("-1", "auto") else amount(text)


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError(text)
    return value


def parse(arguments: Sequence[str]) -> Launch:
    parser = argparse.ArgumentParser("moonlet serve", argument_default=argparse.SUPPRESS, allow_abbrev=False)
    add = parser.add_argument
    add("model", help="a name on the Hugging Face Hub, or a folder")
    add("--host")
    add("--port", type=int)
    add("--served-model-name", nargs="+")
    add("--revision")
    add("--download-dir")
    add("--load-format", choices=["auto", "safetensors", "dummy"])
    add("--batch-invariant", action="store_true")
    add("--max-video-tokens", type=amount)
    add("--dtype", choices=get_args(Dtype))
    add("--quantization", choices=get_args(Quantization))
    add("--kernels", choices=get_args(Kernels))
    add("--threads", type=int)
    add("--enforce-eager", action="store_true")
    add("--max-model-len", type=length)
    add("--max-num-seqs", type=int)
    add("--max-num-batched-tokens", type=amount)
    add("--kv-cache-memory-bytes", type=amount)
    add("--enable-prefix-caching", action=argparse.BooleanOptionalAction)
    add("--seed", type=int)
    add("--generation-config", choices=["auto", "vllm"])
    add("--max-logprobs", type=int)
    add("--mm-processor-kwargs", type=json_object)
    add("--allowed-local-media-path")
    add("--allowed-media-domains", nargs="+")
    given = vars(parser.parse_args(arguments))
    settings = Settings(**{field.name: given.pop(field.name) for field in fields(Settings) if field.name in given})
    return Launch(settings, **given)
