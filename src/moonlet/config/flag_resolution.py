"""Reduces what a user has given to the honoured flags. The command line and the Python API both come through here."""

from collections.abc import Iterable, Mapping, Sequence

from moonlet.common.errors import LoadError
from moonlet.config.engine import OPTIONS, EngineConfig
from moonlet.config.flag import Flag, FlagValues
from moonlet.config.flag_variables import apply_variables


def resolve_flags(values: FlagValues, flags: Iterable[Flag]) -> list[str]:
    """Removes the flags that are not honoured from `values`. Returns the names of those that have no effect."""
    without_effect = []
    for flag in flags:
        if flag.treatment == "honoured" or flag.field not in values:
            continue
        value = values.pop(flag.field)
        if flag.translate:
            flag.translate(value, values)
        elif flag.treatment == "translated" or flag.is_harmless(value):
            continue
        elif flag.treatment == "noticed":
            without_effect.append(_as_given(flag, value))
        else:
            raise LoadError(f"{_as_given(flag, value)} is not supported. {flag.help}")
    return without_effect


def take_engine_config(
    values: FlagValues, flags: Sequence[Flag], environment: Mapping[str, str], other_fields: Iterable[str] = ()
) -> tuple[EngineConfig, list[str]]:
    """Returns the config, and the names of the flags and variables without effect.

    What stays in `values` is for the caller. Variables may also set its `other_fields`.
    """
    without_effect = resolve_flags(values, flags)
    without_effect += apply_variables(values, environment, {*OPTIONS, *other_fields})
    config = EngineConfig.from_flags(**{name: values.pop(name) for name in OPTIONS if name in values})
    return config, without_effect


def no_effect_notice(names: Sequence[str]) -> str:
    return f"These have no effect here, and docs/flags.md says why: {', '.join(names)}."


def _as_given(flag: Flag, value: object) -> str:
    if value is False and not flag.read:
        return "--no-" + flag.name.removeprefix("--")
    return flag.name
