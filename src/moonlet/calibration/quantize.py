"""Makes a calibrated int4 copy of a checkpoint."""

import gc
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from moonlet.calibration.checks import check_flags, check_memory, check_model
from moonlet.calibration.folder import FolderWriter, new_folder
from moonlet.calibration.hessians import MIN_TOKENS
from moonlet.calibration.layers import LayerRunner
from moonlet.calibration.modules import ModuleRounder
from moonlet.calibration.text import SEQUENCE_LENGTH, read_text, self_written, sequences_of
from moonlet.common.errors import LoadError
from moonlet.config.engine import EngineConfig
from moonlet.distributed.process_rank import ProcessRank
from moonlet.inputs.media.reader import MediaReader
from moonlet.kernels.choose import choose_backend
from moonlet.kernels.formats import INT4
from moonlet.kernels.interface import CPU
from moonlet.loading.load import claim_processors
from moonlet.loading.model_spec import ModelSpec
from moonlet.loading.progress import shown_progress
from moonlet.weights.hugging_face import find_quantization
from moonlet.weights.policy import Policy
from moonlet.weights.quantization.calibrated import CALIBRATED, VERSION
from moonlet.weights.readers.calibrated import stored_tensors
from moonlet.weights.source import FileSource

# The result is always for a CPU's int4, whatever machine makes it.
_POLICY = Policy(quantization=INT4)


class Summary(NamedTuple):
    num_tokens: int
    num_calibrated: int  # of matrices
    num_rare: int  # of matrices that too few tokens reached


def quantize(settings: EngineConfig, destination: Path, text_files: Sequence[Path], num_tokens: int) -> Summary:
    """Without `text_files`, the model writes its own text. What can be refused is refused before any download."""
    if num_tokens < MIN_TOKENS:
        raise LoadError(f"--calibration-tokens must be at least {MIN_TOKENS}.")
    check_flags(settings, writes_text=not text_files)
    # Only the writing of text is split over ranks, or drafted.
    spec = ModelSpec.of(
        settings.with_flags(
            tensor_parallel_size=1, pipeline_parallel_size=1, enable_expert_parallel=False, speculative_config=None
        )
    )
    check_model(spec)
    needs = spec.estimate(_POLICY)
    length = min(SEQUENCE_LENGTH, num_tokens, needs.model_length)
    sequences = _from_files(spec, text_files, num_tokens, length) if text_files else None
    check_memory(spec.estimate(Policy()), needs, sum(map(len, sequences)) if sequences else num_tokens)
    result_bytes = needs.weight_bytes + needs.table_bytes

    with new_folder(destination) as folder:
        folder.check_room(result_bytes)
        source = spec.source()
        assert isinstance(source, FileSource)
        spec.survey(source, _POLICY)
        folder.copy_small_files(spec.checkpoint)
        if sequences is None:
            with shown_progress("Writing calibration tokens", "{:,}".format) as progress:
                sequences = self_written(settings, num_tokens, length, progress)
        folder.check_room(result_bytes)  # The download and the weight cache may have taken some.
        summary = _write_weights(spec, source, sequences, folder)

        config = spec.checkpoint.config
        original = find_quantization(config)
        quantization = {
            "quant_method": CALIBRATED,
            "version": VERSION,
            "calibration": {"text": "files" if text_files else "self-written", "tokens": summary.num_tokens},
            "original": original[1] if original else None,
        }
        folder.finish(config | {"quantization_config": quantization})
    return summary


def _from_files(spec: ModelSpec, paths: Sequence[Path], num_tokens: int, length: int) -> list[list[int]]:
    tokenizer = spec.prompter(MediaReader(spec.settings.media, trusted=False)).tokenizer
    sequences = sequences_of(read_text(paths), tokenizer, num_tokens, length)
    found = sum(map(len, sequences))
    if found < MIN_TOKENS:
        raise LoadError(
            f"The text has {found} tokens, which is too few. Give more, or none so that the model writes it."
        )
    return sequences


@torch.inference_mode()
def _write_weights(
    spec: ModelSpec, source: FileSource, sequences: Sequence[Sequence[int]], folder: FolderWriter
) -> Summary:
    threads = claim_processors(spec.settings, ProcessRank(), _POLICY.platform)
    ops = choose_backend("auto", _POLICY.precision, CPU, threads)
    runner = LayerRunner(spec, source, _POLICY, ops, sequences)
    rounder = ModuleRounder(ops, source)
    rounded_modules = set()
    with shown_progress("Quantizing layers", str) as progress:
        progress(0, runner.num_layers)
        for layer in range(runner.num_layers):
            products = runner.run(layer)
            gc.collect()  # A worker has cycles, which would hold on to the layer's weights.
            for module, shape, matrix in rounder.round_layer(products):
                rounded_modules.add(source.key(module))
                folder.add(stored_tensors(source.key(module), shape, matrix))
            del products
            progress(layer + 1, runner.num_layers)

    for key, tensor in source.entries.items():
        module, _, kind = key.rpartition(".")
        if module not in rounded_modules or kind == "bias":
            folder.add({key: tensor.read()})
    return Summary(sum(map(len, sequences)), rounder.num_calibrated, rounder.num_rare)
