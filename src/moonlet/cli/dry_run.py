"""`moonlet serve --dry-run`."""

from moonlet.cli.launch import Launch
from moonlet.engine.loading import estimate
from moonlet.engine.machine import available_memory
from moonlet.engine.memory import plan_memory, size
from moonlet.errors import LoadError
from moonlet.models.registry import family_of
from moonlet.settings import flag
from moonlet.weights.checkpoint import Checkpoint


def dry_run(launch: Launch) -> None:
    settings = launch.settings
    checkpoint = Checkpoint(settings.model, settings.revision, settings.download_dir)
    needs, available = estimate(settings, checkpoint, family_of(checkpoint)), available_memory()

    print("Settings")
    values = vars(settings) | vars(launch.server)
    values |= {
        "api_key": ["(hidden)"] * len(launch.server.api_key),
        "chat_template": settings.chat_template and "(given)",
    }
    for name, value in values.items():
        if value not in (None, (), [], {}):
            print(f"  {flag(name):32}{' '.join(value) if isinstance(value, list | tuple) else value}")

    length, per_token = settings.max_model_len or needs.model_length, needs.token_bytes
    print("\nMemory")
    print(f"  weights  {size(needs.weight_bytes)} ({needs.weight_bytes / 1e9:.1f} GB)")
    print(f"  cache    {per_token / 1024:.1f} KiB a token, {size(per_token * length)} for {length:,} tokens")
    print(f"  free     {size(available)} on this machine\n")
    try:
        plan = plan_memory(settings, needs.weight_bytes, needs.token_bytes, needs.model_length, available)
        print(f"It fits, with a context of {plan.context_length:,} tokens.")
    except LoadError as error:
        print(f"It would not start on this machine. {error}")
