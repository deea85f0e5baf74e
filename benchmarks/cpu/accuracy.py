"""What each precision costs: the KL divergence from float32, and perplexity.

Chunks of 512 tokens come in turn from Python's help topics and from its library's source. All but the first 32
tokens of each are scored. A precision is float32, 16-bit, int8 or int4, or else a GGUF file or a
calibrated folder of the same model.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import Tensor

from benchmarks.cpu.perplexity import GRANITE, PRECISIONS
from moonlet.config.engine import EngineConfig
from moonlet.distributed.process_rank import ProcessRank
from moonlet.inputs.chat.tokenizer import JsonTokenizer
from moonlet.kernels.interface import PAGE_SIZE
from moonlet.loading.load import load
from moonlet.loading.model_spec import ModelSpec
from moonlet.weights.opening import open_checkpoint
from moonlet.worker.model_input import ModelInput

CHUNK, UNSCORED = 512, 32
LIKELIEST = 256  # the divergence takes this many of float32's tokens singly, and all the others as one


def chunks_of_text(model: str, count: int) -> Tensor:
    """`[count, CHUNK + 1]`, spread evenly over each source."""
    tokenizer = JsonTokenizer.from_json(open_checkpoint(EngineConfig.from_flags(model=model)).text("tokenizer.json"))
    modules = sorted(Path(argparse.__file__).parent.glob("[a-z]*.py"))
    code = "".join(module.read_text(encoding="utf-8")[2000:6000] for module in modules)
    sources = [torch.tensor(tokenizer.encode_text(text)) for text in ("\n".join(topics.values()), code)]
    chunks = [tokens.unfold(0, CHUNK + 1, max(CHUNK, 2 * (len(tokens) - CHUNK) // count)) for tokens in sources]
    return torch.stack([chunks[index % 2][index // 2] for index in range(count)])


def logprobs(settings: EngineConfig, chunks: Tensor) -> Iterator[Tensor]:
    """`[scored tokens, vocabulary]` for each chunk."""
    loaded = load(ModelSpec.of(settings), lambda done, total: None, ProcessRank())
    print(f"{loaded.memory.weight_bytes / 1e6:.0f} MB in memory", file=sys.stderr)
    pages = [(0, page, page) for page in range(CHUNK // PAGE_SIZE)]
    positions = np.arange(CHUNK, dtype=np.float32)[:, None]
    worker = loaded.workers.worker
    for chunk in chunks:
        scored = range(UNSCORED, CHUNK)
        worker.execute(ModelInput([0], [0], [CHUNK], [0], pages, positions, chunk[:-1].tolist(), scored_rows=scored))
        worker.finish()
        yield worker.exact_logits(list(range(len(scored)))).log_softmax(-1)


def with_rest(likeliest: Tensor) -> Tensor:
    rest = 1 - likeliest.double().exp().sum(1, keepdim=True)
    return torch.cat((likeliest, rest.clamp(min=1e-7).log()), dim=1)


def mean_and_error(by_chunk: list[Tensor]) -> tuple[float, float]:
    values = torch.stack(by_chunk)
    return values.mean().item(), values.std().item() / len(values) ** 0.5


def compare(settings: EngineConfig, chunks: Tensor, reference: list) -> tuple[list[Tensor], list[Tensor]]:
    """Each chunk's mean loss beyond float32's, and its mean divergence."""
    losses, divergences = [], []
    for rows, chunk, (mean, values, tokens) in zip(logprobs(settings, chunks), chunks, reference, strict=True):
        losses.append(mean - rows.gather(1, chunk[UNSCORED + 1 :, None]).mean())
        exact, rounded = with_rest(values), with_rest(rows.gather(1, tokens))
        divergences.append((exact.exp() * (exact - rounded)).sum(1).mean())
    return losses, divergences


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("precisions", nargs="*", default=["16-bit", "int8", "int4"])
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--chunks", type=int, default=106)
    parser.add_argument("--every", type=int, default=1, help="score only every nth chunk, for a quick look")
    parser.add_argument("--reference", type=Path, help="a file that keeps float32's results for this model and text")
    args = parser.parse_args()

    chunks = chunks_of_text(args.model, args.chunks)
    targets = chunks[:, UNSCORED + 1 :, None]
    if args.reference and args.reference.exists():
        reference = torch.load(args.reference)
    else:
        exact = zip(logprobs(EngineConfig.from_flags(model=args.model, dtype="float32"), chunks), targets, strict=True)
        reference = [(rows.gather(1, wanted).mean(), *rows.topk(LIKELIEST)) for rows, wanted in exact]
        if args.reference:
            torch.save(reference, args.reference)
    chunks, targets, reference = chunks[:: args.every], targets[:: args.every], reference[:: args.every]
    print(f"{targets.numel():,} tokens; float32's perplexity is {np.exp(-np.mean([r[0] for r in reference])):.3f}")

    for name in args.precisions:
        settings = (
            EngineConfig.from_flags(model=args.model, **PRECISIONS[name])
            if name in PRECISIONS
            else EngineConfig.from_flags(model=name)
        )
        losses, divergences = compare(settings, chunks, reference)
        (loss, loss_error), (divergence, error) = mean_and_error(losses), mean_and_error(divergences)
        print(f"{name}: KL {divergence:.5f} ± {error:.5f}, perplexity {np.expm1(loss):+.2%} ± {loss_error:.2%}")


if __name__ == "__main__":
    main()
