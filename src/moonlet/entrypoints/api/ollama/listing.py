"""Ollama's /api/tags, /api/show and /api/ps."""

import asyncio
import time

from moonlet.entrypoints.api.description import ModelSummary
from moonlet.entrypoints.api.dialects.base import Harmless
from moonlet.entrypoints.api.ollama.fields import OllamaModelRequest, timestamp
from moonlet.entrypoints.api.ollama.generation import read_modelfile
from moonlet.entrypoints.api.served_models import ServedModels
from moonlet.entrypoints.api.transport import Json, to_json

_NEVER = 100 * 365 * 24 * 3600  # Ollama's clients show a time this far ahead as "forever"


class OllamaShowRequest(OllamaModelRequest):
    verbose: Harmless = None  # it would add the whole vocabulary to `model_info`


async def tags(models: ServedModels) -> Json:
    listed = []
    for name, description in (await models.descriptions()).items():
        summary = await description.last_summary()
        listed.append(_entry(name, summary) | {"modified_at": timestamp(summary.modified), "size": summary.size})
    return {"models": listed}


async def running(models: ServedModels) -> Json:
    listed = []
    for model in models.loaded_models():
        service = model.service
        residency = service.residency
        stays = residency.keep_alive is None or residency.pinned or not models.unloads
        seconds_left = _NEVER if stays else max(0, (residency.keep_alive or 0) - model.idle_seconds)
        on_gpu = model.footprint["gpu"]
        state = {
            "size": on_gpu or model.footprint["ram"],
            "size_vram": on_gpu,
            "context_length": service.engine.memory.context_length,
            "expires_at": timestamp(time.time() + seconds_left),
        }
        listed.append(_entry(service.names[0], await model.description.last_summary()) | state)
    return {"models": listed}


async def show(models: ServedModels, request: OllamaShowRequest) -> Json:
    """Clients read the context's length from here and fill it, so it is the one that is served, not the model's."""
    name = await request.offered_name(models)
    card = await models.card(name or "")
    description = await models.description(name)
    summary = await description.summary()
    abilities = await description.abilities()
    modelfile = await asyncio.to_thread(read_modelfile, description.settings.model.model)
    return {
        "modified_at": timestamp(summary.modified),
        "modelfile": f"FROM {card['root']}\n",
        "template": abilities.template,
        "system": modelfile.system,
        "parameters": "\n".join(_parameter_lines(modelfile.options)),
        "details": _details(summary),
        "model_info": {
            "general.architecture": summary.family,
            "general.basename": card["id"],
            "general.parameter_count": summary.parameters,
            f"{summary.family}.context_length": card["max_model_len"],
            f"{summary.family}.embedding_length": summary.hidden_size,
        },
        "capabilities": _capabilities(summary, card["capabilities"]),
    }


def _entry(name: str, summary: ModelSummary) -> Json:
    return {"name": name, "model": name, "digest": summary.version, "details": _details(summary)}


def _details(summary: ModelSummary) -> Json:
    count = summary.parameters
    return {
        "parent_model": "",
        "format": "gguf" if summary.is_gguf else "safetensors",
        "family": summary.family,
        "families": [summary.family],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
        "quantization_level": summary.quantization,
    }


def _capabilities(summary: ModelSummary, capabilities: Json) -> list[str]:
    generates = "generate" in summary.tasks
    has = {
        "completion": generates,
        "embedding": "embed" in summary.tasks,
        "vision": "image" in capabilities["inputs"],
        "tools": generates and capabilities["tools"],
        "thinking": generates and capabilities["reasoning"],
    }
    return [name for name, is_able in has.items() if is_able]


def _parameter_lines(options: Json) -> list[str]:
    """A list, such as `stop`, has a line for each of its values."""
    lines = []
    for name, value in options.items():
        for each in value if isinstance(value, list) else [value]:
            lines.append(f"{name} {to_json(each)}")
    return lines
