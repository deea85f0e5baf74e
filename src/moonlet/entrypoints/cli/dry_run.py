"""`moonlet serve --dry-run`."""

import sys
from dataclasses import replace

from moonlet.common.errors import LoadError
from moonlet.config.engine import EngineConfig
from moonlet.config.options import flag_name
from moonlet.entrypoints.api.options import ServerOptions
from moonlet.entrypoints.cli.launch import Launch
from moonlet.entrypoints.cli.table import table
from moonlet.loading.draft import open_draft
from moonlet.loading.hardware import Hardware, device_of, uses_gpu
from moonlet.loading.model_spec import ModelSpec
from moonlet.loading.planner import Layout
from moonlet.weights.units import size


def dry_run(launch: Launch[ServerOptions]) -> None:
    settings, gpu = launch.settings, uses_gpu(launch.settings)
    here = Hardware.here(settings)
    spec, drafts = _with_draft(ModelSpec.of(settings.with_flags(speculative_config=None), update=False), settings, gpu)
    layout = Layout(spec, here)
    ranks, length = layout.ranks, settings.scheduler.max_model_len or layout.ranks[0].model_length
    for notice in settings.without_effect(gpu):
        print(notice, file=sys.stderr)

    print("Settings")
    values = settings.flags() | vars(launch.options)
    values |= {
        "api_key": ["(hidden)"] * len(launch.options.api_key),
        "chat_template": settings.chat.chat_template and "(given)",
    }
    for name, value in values.items():
        if value not in (None, (), [], {}):
            print(f"  {flag_name(name):32}{' '.join(value) if isinstance(value, list | tuple) else value}")

    rows = [["Rank", "Weights", "Cache a token", f"For {length:,} tokens"]]
    for rank, needs in enumerate(ranks):
        rows.append(
            [str(rank), size(needs.held_bytes), f"{needs.token_bytes / 1e3:.1f} kB", size(needs.token_bytes * length)]
        )
    print(f"\n{table(rows)}\n\n{drafts}")
    print(f"{size(here.budget(settings))} is available on {'each GPU' if here.gpus else 'this machine'}.")
    try:
        device_of(settings, 0, settings.parallel.local_ranks)
        context = layout.check().context_length
        if notice := layout.notice(layout.placed):
            print(notice)
        print(f"It {'fits' if layout.fits else 'runs'}, with a context of {context:,} tokens.")
    except LoadError as error:
        print(f"It would not start on this machine. {error}")


def _with_draft(spec: ModelSpec, settings: EngineConfig, gpu: bool) -> tuple[ModelSpec, str]:
    """Also a line about it. A launch line can be checked where the draft cannot be had."""
    spec = replace(spec, settings=settings)
    if not (asked := settings.speculative.speculation(gpu)):
        return spec, "No tokens are drafted."
    line = f"Up to {asked.tokens} tokens are drafted by {asked.method}" + f" with {asked.model}" * bool(asked.model)
    try:
        return replace(spec, draft=open_draft(settings, update=False)), f"{line}."
    except LoadError as error:
        return spec, f"{line}, whose memory is not counted. {error}"
