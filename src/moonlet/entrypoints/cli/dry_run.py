"""`moonlet serve --dry-run`."""

import sys
from dataclasses import replace

from moonlet.common.errors import LoadError
from moonlet.config.engine import EngineConfig
from moonlet.config.options import flag_name
from moonlet.entrypoints.api.options import ServerOptions
from moonlet.entrypoints.cli.launch import LaunchLine
from moonlet.entrypoints.cli.table import table
from moonlet.loading.draft import open_draft
from moonlet.loading.hardware import Hardware, device_of, uses_gpu
from moonlet.loading.model_spec import ModelSpec
from moonlet.loading.planner import Layout
from moonlet.weights.units import size


def dry_run(launch: LaunchLine[ServerOptions]) -> None:
    settings = launch.settings
    gpu = uses_gpu(settings)
    hardware = Hardware.here(settings)
    spec, draft_error = _spec_with_draft(settings)
    layout = Layout(spec, hardware)
    rank_table = _rank_table(layout)  # a model that cannot be split so raises here, before anything is printed
    for notice in settings.without_effect(gpu):
        print(notice, file=sys.stderr)

    _print_settings(launch)
    print(f"\n{rank_table}\n")
    print(f"The weights are held as {layout.whole.weight_formats}.")
    if not layout.spec.pooling:
        print(_describe_drafts(settings, gpu, layout.ranks[0].has_mtp_head, draft_error))
    print(f"{size(hardware.budget(settings))} is available on {'each GPU' if hardware.gpus else 'this machine'}.")
    try:
        device_of(settings, 0, settings.parallel.local_ranks)
        context = layout.check().context_length
    except LoadError as error:
        print(f"It would not start on this machine. {error}")
        return
    offloading = layout.notice(layout.placed)
    if offloading:
        print(offloading)
    print(f"It {'fits' if layout.fits else 'runs'}, with a context of {context:,} tokens.")


def _print_settings(launch: LaunchLine[ServerOptions]) -> None:
    values = launch.settings.flags() | vars(launch.options)
    values["api_key"] = ["(hidden)"] * len(launch.options.api_key)
    if values["chat_template"]:
        values["chat_template"] = "(given)"
    print("Settings")
    for name, value in values.items():
        if value in (None, (), [], {}):
            continue
        text = " ".join(value) if isinstance(value, list | tuple) else value
        print(f"  {flag_name(name):35} {text}")


def _rank_table(layout: Layout) -> str:
    length = layout.spec.settings.scheduler.max_model_len or layout.ranks[0].model_length
    rows = [["Rank", "Weights", "Cache a token", f"For {length:,} tokens"]]
    for rank, needs in enumerate(layout.ranks):
        per_token = f"{needs.token_bytes / 1e3:.1f} kB"
        rows.append([str(rank), size(needs.resident_bytes), per_token, size(needs.sequence_bytes(length))])
    return table(rows)


def _spec_with_draft(settings: EngineConfig) -> tuple[ModelSpec, LoadError | None]:
    """A launch line can be checked even where its draft model cannot be had, so that error is only returned."""
    without_draft = ModelSpec.of(settings.with_flags(speculative_config=None), update=False)
    spec = replace(without_draft, settings=settings)
    try:
        return replace(spec, draft=open_draft(settings, update=False)), None
    except LoadError as error:
        return spec, error


def _describe_drafts(settings: EngineConfig, gpu: bool, has_mtp_head: bool, error: LoadError | None) -> str:
    speculation = settings.speculative.speculation(gpu, has_mtp_head)
    if not speculation:
        return "No tokens are drafted."
    line = f"Up to {speculation.tokens} tokens are drafted by {speculation.method}"
    if speculation.model_tokens:
        line += " and ngram"
    if speculation.model:
        line += f" with {speculation.model}"
    return f"{line}, whose memory is not counted. {error}" if error else f"{line}."
