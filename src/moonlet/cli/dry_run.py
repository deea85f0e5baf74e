"""`moonlet serve --dry-run`."""

import sys

import torch

from moonlet.cli.launch import Launch
from moonlet.engine.hardware import Hardware, device_of, uses_gpu
from moonlet.engine.memory import DoesNotFit, size
from moonlet.engine.planner import Layout
from moonlet.engine.survey import Blueprint
from moonlet.errors import LoadError
from moonlet.kernels.interface import CPU
from moonlet.settings import flag


def dry_run(launch: Launch) -> None:
    settings, gpu = launch.settings, uses_gpu(launch.settings)
    here = Hardware.of(torch.device("cuda", 0) if gpu and torch.cuda.is_available() else CPU)
    layout = Layout(Blueprint.of(settings), here)
    ranks, length = layout.ranks, settings.max_model_len or layout.ranks[0].model_length
    for notice in settings.without_effect(gpu):
        print(notice, file=sys.stderr)

    print("Settings")
    values = vars(settings) | vars(launch.server)
    values |= {
        "api_key": ["(hidden)"] * len(launch.server.api_key),
        "chat_template": settings.chat_template and "(given)",
    }
    for name, value in values.items():
        if value not in (None, (), [], {}):
            print(f"  {flag(name):32}{' '.join(value) if isinstance(value, list | tuple) else value}")

    print(f"\nMemory\n  rank     weights  cache a token  for {length:,} tokens")
    for rank, needs in enumerate(ranks):
        cache = f"{needs.token_bytes / 1e3:.1f} kB"
        print(f"  {rank:4}  {size(needs.held_bytes):>10}  {cache:>13}  {size(needs.token_bytes * length)}")
    print(f"  {size(here.budget(settings))} is available on {'each GPU' if here.gpus else 'this machine'}\n")
    try:
        device_of(settings, 0, settings.ranks // settings.nnodes)
        print(f"It fits, with a context of {layout.memory().context_length:,} tokens.")
    except LoadError as error:
        print(
            f"It would not start on this machine. {layout.advised(error) if isinstance(error, DoesNotFit) else error}"
        )
