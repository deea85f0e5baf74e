"""Which LoRA adapters are served beside the model, and the limits on them."""

import json
from dataclasses import dataclass

from moonlet.common.errors import LoadError
from moonlet.config.options import Options, option

# A slot costs a few bytes for each weight until an adapter fills it, so this need not be a flag's concern.
_DEFAULT_SLOTS = 256


@dataclass(frozen=True, kw_only=True)
class LoraConfig(Options):
    enable_lora: bool = False
    lora_modules: tuple[str, ...] = ()
    max_loras: int | None = option(None, minimum=1)
    max_lora_rank: int | None = option(None, minimum=1)
    max_cpu_loras: int | None = option(None, minimum=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_cpu_loras and self.max_cpu_loras < (self.max_loras or 1):
            raise LoadError(f"--max-cpu-loras is {self.max_cpu_loras}, and must be at least --max-loras.")
        names = [name for name, _ in map(_parse_module, self.lora_modules)]
        for name in names:
            if names.count(name) > 1:
                raise LoadError(f"--lora-modules has two adapters that are named {name}.")

    @property
    def enabled(self) -> bool:
        return self.enable_lora or bool(self.lora_modules)

    @property
    def modules(self) -> dict[str, str]:
        """The folder or Hub name of each adapter in --lora-modules, by the name that requests use."""
        return dict(map(_parse_module, self.lora_modules))

    @property
    def slots(self) -> int:
        """The most adapters that running requests may use at once."""
        return self.max_loras or self.max_cpu_loras or _DEFAULT_SLOTS

    def notices(self) -> list[str]:
        if self.enabled or not (self.max_loras or self.max_lora_rank or self.max_cpu_loras):
            return []
        return ["--max-loras, --max-lora-rank and --max-cpu-loras have no effect without --enable-lora."]


def _parse_module(text: object) -> tuple[str, str]:
    name: object = None
    path: object = None
    if isinstance(text, str) and text.lstrip().startswith("{"):
        try:
            fields = json.loads(text)
        except ValueError as error:
            raise LoadError(f"--lora-modules has an entry that is not valid JSON ({error}).") from None
        name = fields.get("name")
        path = fields.get("path")
    elif isinstance(text, str):
        name, _, path = text.partition("=")
    if not (isinstance(name, str) and isinstance(path, str) and name and path):
        shown = str(text)[:80]
        raise LoadError(f'--lora-modules takes NAME=PATH or {{"name": NAME, "path": PATH}}, and not {shown!r}.')
    return name, path
