"""Lets a model's layers share their random weights, so that its full size runs in a few GiB and loads in seconds.

A step does the same arithmetic and reads as many bytes from memory: a copy comes round again only after several
times what a processor's caches hold. As a program, this is the `moonlet` command.
"""

from collections import Counter, defaultdict

from moonlet.weights.loader import Loader

_DISTINCT_BYTES = 96 * 2**20  # of each shape


def share_weights() -> None:
    pack, copies, uses = Loader.pack_together, defaultdict(list), Counter()

    def shared(load: Loader, stacks, gated, count: int):
        specs = tuple(map(load.spec_of, stacks, gated))
        kept = copies[key := (specs, count, load.prefix.split(".")[0], id(load.source) if load.surveying else 0)]
        if len(kept) * count * sum(spec.nbytes for spec in specs) < _DISTINCT_BYTES:
            kept.append(pack(load, stacks, gated, count))
        uses[key] += 1
        return kept[(uses[key] - 1) % len(kept)]

    Loader.pack_together = shared


if __name__ == "__main__":
    from moonlet.entrypoints.cli.main import program

    share_weights()
    program()
