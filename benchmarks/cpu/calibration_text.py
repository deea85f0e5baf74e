"""Prints the text that `moonlet quantize` has a model write, so that `llama-imatrix` can be given the same."""

import argparse

from tokenizers import Tokenizer

from benchmarks.cpu.perplexity import GRANITE
from moonlet.calibration.text import SEQUENCE_LENGTH, self_written
from moonlet.config.engine import EngineConfig
from moonlet.loading.progress import shown_progress
from moonlet.weights.opening import open_checkpoint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--tokens", type=int, default=16384)
    args = parser.parse_args()

    settings = EngineConfig.from_flags(model=args.model)
    tokenizer = Tokenizer.from_str(open_checkpoint(settings).text("tokenizer.json"))
    with shown_progress("Writing tokens", "{:,}".format) as progress:
        sequences = self_written(settings, args.tokens, SEQUENCE_LENGTH, progress)
    print("".join(tokenizer.decode_batch(sequences, skip_special_tokens=False)))


if __name__ == "__main__":
    main()
