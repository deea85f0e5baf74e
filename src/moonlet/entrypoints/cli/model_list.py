"""Reads the several models of `moonlet serve`. Each has the server's flags, and its own on top of them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from moonlet.common.errors import LoadError
from moonlet.config.engine import OPTIONS
from moonlet.config.flag import Flag, FlagValues
from moonlet.config.flag_resolution import take_engine_config
from moonlet.config.options import flag_name
from moonlet.entrypoints.api.options import ModelEntry
from moonlet.entrypoints.cli.config_file import read_model_object

# These say something of one model's files or name, so they cannot hold for all.
_OF_ONE_MODEL = ("served_model_name", "revision", "tokenizer", "tokenizer_revision", "mmproj", "lora_modules")
_OF_THE_SERVER = ("hf_token", "config")  # though they are not honoured as options


class ModelList:
    def __init__(self, values: FlagValues, flags: Sequence[Flag], environment: Mapping[str, str]) -> None:
        """Takes `model` and `models` out of the values that the user has given, and copies the other models' flags."""
        self._flags = flags
        self._environment = environment
        self.without_effect: list[str] = []
        self._model_fields = {
            flag.field
            for flag in flags
            if (flag.field in (*OPTIONS, *_OF_ONE_MODEL) or flag.treatment != "honoured")
            and flag.field not in _OF_THE_SERVER
        }

        own_values = [{"model": values.pop("model")}] if "model" in values else []
        own_values += values.pop("models", [])
        if not all(each["model"] for each in own_values):
            raise LoadError("The name of a model is empty.")
        for field in _OF_ONE_MODEL:
            if field in values and len(own_values) != 1:
                raise LoadError(f"{flag_name(field)} is for one model; give it under `models:` in a --config file.")
            if field in values:
                own_values[0].setdefault(field, values.pop(field))
        self._shared = {field: value for field, value in values.items() if field in self._model_fields}

        self.entries = [self._entry(each) for each in own_values]
        for name, count in Counter(name for entry in self.entries for name in entry.offered_names).items():
            if count > 1:
                raise LoadError(f"Two models or adapters have the name {name}; served-model-name renames a model.")

    def read_entry(self, fields: Mapping[str, Any]) -> ModelEntry:
        """Reads a JSON object as though it stood in a config file's `models`."""
        flags_by_name = {name: flag for flag in self._flags for name in flag.names.split()}
        return self._entry(read_model_object(fields, flags_by_name))

    def _entry(self, own: FlagValues) -> ModelEntry:
        for field in own.keys() - self._model_fields:
            raise LoadError(f"{flag_name(field)} is for the whole server, so it cannot be set for {own['model']}.")
        values = self._shared | own
        max_length = None if "max_model_len" in own else values.pop("max_model_len", None)
        settings, without_effect = take_engine_config(values, self._flags, self._environment)
        self.without_effect += [name for name in without_effect if name not in self.without_effect]
        if settings.device.engine_process is False:
            raise LoadError("--no-engine-process is for a single model; each of several has a process of its own.")
        parallel = settings.parallel
        if parallel.nnodes > 1 or len(parallel.local_engines) < parallel.data_parallel_size:
            raise LoadError("A model that is split over several machines needs a server of its own.")
        return ModelEntry(settings, values.get("served_model_name") or [settings.model.model], max_length)
