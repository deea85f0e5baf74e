"""What every endpoint works with."""

from collections.abc import Sequence
from dataclasses import dataclass

from moonlet.api.errors import ApiError
from moonlet.engine.engine import Engine


@dataclass(frozen=True)
class Service:
    engine: Engine
    names: Sequence[str]  # that a request may use; replies carry the first

    def check_model(self, name: str | None) -> None:
        if name and name not in self.names:
            message = f"The model {name[:200]!r} does not exist; this server has {', '.join(self.names)}."
            raise ApiError(404, message, "model", "model_not_found")
