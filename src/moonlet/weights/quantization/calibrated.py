"""The config of a folder that `moonlet quantize` has written. `readers/calibrated.py` describes its tensors."""

from typing import Any

from moonlet.common.errors import LoadError
from moonlet.weights.config_schema import JsonConfig, PositiveInt

CALIBRATED = "moonlet"  # its `quant_method`
VERSION = 1


class CalibratedConfig(JsonConfig):
    version: PositiveInt
    original: Any = None  # the original's quantization config, which describes the tensors that were only copied

    def __post_init__(self) -> None:
        if self.version > VERSION:
            raise LoadError(
                f"This checkpoint is in version {self.version} of moonlet's format, and this moonlet reads only up to "
                f"version {VERSION}; upgrade moonlet."
            )
