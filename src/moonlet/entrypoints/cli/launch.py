"""Reads a command line, in any of vLLM's spellings."""

import argparse
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Generic, TypeVar

from moonlet.common.errors import LoadError
from moonlet.config.engine import OPTIONS, EngineConfig
from moonlet.config.flag import Flag, FlagValues, set_path
from moonlet.config.flag_resolution import no_effect_notice, resolve_flags, take_engine_config
from moonlet.config.flag_values import json_or_text
from moonlet.config.options import flag_name
from moonlet.config.parallel import ParallelConfig
from moonlet.entrypoints.cli.commands import COMMANDS, Subcommand
from moonlet.entrypoints.cli.config_file import read_config_file
from moonlet.entrypoints.cli.manual import describe
from moonlet.entrypoints.cli.model_list import ModelList
from moonlet.entrypoints.cli.spelling import find_flag

log = logging.getLogger(__name__)

CommandOptions = TypeVar("CommandOptions")

_FLAG_LIKE = re.compile(r"--?[A-Za-z][^ =]*(=.*)?", re.DOTALL)


@dataclass(frozen=True)
class LaunchLine(Generic[CommandOptions]):
    """The command line of a command that takes a model."""

    settings: EngineConfig
    options: CommandOptions
    notices: Sequence[str]
    models: ModelList | None = None  # set if a server has several; `settings` then has no model, and their defaults


def parse(arguments: Sequence[str], environment: Mapping[str, str], command: Subcommand = COMMANDS["serve"]) -> Any:
    """Returns a `LaunchLine`, or only the options if the command takes no model. A bare `doctor` gets None."""
    parser = _parser(command)
    values = _read_flags(arguments, command, parser)
    _take_positional(values, command, parser)
    if command.name == "doctor" and not values:
        return None
    if not command.takes_model:
        without_effect = resolve_flags(values, command.all_flags)
        if without_effect:
            log.warning(no_effect_notice(without_effect))
        return command.options(**values)

    models = None
    if command.name == "serve" and _serves_several(values):
        models = ModelList(values, command.all_flags, environment)
        values["model"] = ""
    elif "models" in values:
        raise LoadError(f"Only `moonlet serve` takes a list of models, and `moonlet {command.name}` takes one.")
    elif command.name == "chat" and "url" in values:
        _check_remote_chat(values)
    elif not values.get("model"):
        parser.error(f"name a model, as in: moonlet {command.name} HuggingFaceTB/SmolLM2-135M-Instruct")
    # The server's variables set only what the command has a flag for. The key of `chat` is another server's.
    flag_fields = {flag.field for flag in command.all_flags}
    own_fields = {each.name for each in fields(command.options)} & flag_fields if command.serves else set()
    settings, without_effect = take_engine_config(values, command.all_flags, environment, own_fields)
    _check_headless(settings.parallel, values.get("headless", False))
    if models:
        without_effect = list(dict.fromkeys(without_effect + models.without_effect))
    notices = [no_effect_notice(without_effect)] if without_effect else []
    return LaunchLine(settings, command.options(**values), notices, models)


def _serves_several(values: FlagValues) -> bool:
    """With a limit on memory, or with routes that add more, even one model is served as one of several."""
    if "models" in values or "model" not in values:
        return True
    return bool(values.get("memory_limit") or values.get("enable_model_management"))


def _read_flags(arguments: Sequence[str], command: Subcommand, parser: argparse.ArgumentParser) -> FlagValues:
    """Each --config file is read first, so that the command line wins."""
    flags = {name: flag for flag in command.all_flags for name in flag.names.split()}
    plain, dotted = _respell(arguments, flags)
    typed = vars(parser.parse_intermixed_args(plain))
    values: FlagValues = {}
    for path in typed.pop("config", ()):
        from_file = read_config_file(path, flags)
        values.update(from_file)
    values.update(typed)
    for keys, value in dotted:
        set_path(values, keys, value)
    return values


def _respell(arguments: Sequence[str], flags: Mapping[str, Flag]) -> tuple[list[str], list[tuple[list[str], object]]]:
    """Returns the arguments as argparse knows them, and apart from those each dotted path with its value."""
    plain = []
    dotted = []
    remaining = iter(arguments)
    for argument in remaining:
        if argument in ("-h", "--help") or not _FLAG_LIKE.fullmatch(argument):
            plain.append(argument)
            continue
        spelled, equals, text = re.sub(r"^-O(?=\d)", "-O=", argument).partition("=")
        flag, negated, path = find_flag(spelled, flags)
        if path:
            if not equals:
                text = next(remaining, "")
            if not text or (not equals and text.startswith("--")):
                raise LoadError(f"{spelled} has no value.")
            dotted.append(([flag.field, *path], json_or_text(text)))
        elif negated:
            plain.append(flag_name(f"no_{flag.field}") + equals + text)
        else:
            plain.append(flag.name + equals + text)
    return plain, dotted


def _take_positional(values: FlagValues, command: Subcommand, parser: argparse.ArgumentParser) -> None:
    """Gives the arguments that are not flags to their fields."""
    words = values.pop("words", [])
    if command.name == "chat":
        if words and "url" not in values and "model" not in values:
            values["model"] = words.pop(0)
        values["inputs"] = words
        return
    if command.name == "bench" and words[:1] == ["serve"]:
        # These are the defaults of `vllm bench serve`, which sends all its requests at once.
        words.pop(0)
        values.setdefault("requests", 1000)
        values.setdefault("concurrency", values["requests"])
        values.setdefault("input_tokens", 1024)
    if words and command.positional:
        values[command.positional] = words.pop(0)
    if words and command.name == "serve":
        values["models"] = [*({"model": word} for word in words), *values.get("models", [])]
    elif words:
        parser.error(f"unexpected argument {words[-1]!r}")


def _check_remote_chat(values: FlagValues) -> None:
    values.setdefault("model", "")  # the server's first
    for name in values:
        if name in OPTIONS and name != "model":
            raise LoadError(f"{flag_name(name)} cannot be used with --url, because that server has its own flags.")


def _check_headless(parallel: ParallelConfig, headless: bool) -> None:
    has_work = bool(parallel.local_engines) if parallel.data_parallel_size > 1 else parallel.node_rank > 0
    if headless and not has_work:
        raise LoadError("--headless is for a machine with a --node-rank above 0, or with some data-parallel ranks.")
    if parallel.data_parallel_start_rank and not headless and not parallel.node_rank:
        raise LoadError("--data-parallel-start-rank needs --headless: only the first machine serves.")


def _parser(command: Subcommand) -> argparse.ArgumentParser:
    if command.borrowed_flags:
        epilog = "It also takes the flags of `moonlet serve --help` for the model and the engine."
    else:
        epilog = "docs/flags.md also lists the flags that have no effect or are refused, each with its reason."
    parser = argparse.ArgumentParser(
        f"moonlet {command.name}",
        f"moonlet {command.name} {command.arguments} [flags]",
        f"{command.summary}.",
        epilog,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    hidden = list(command.borrowed_flags)
    for title, flags in command.flags.items():
        group = parser.add_argument_group(title)
        for flag in flags:
            if flag.treatment in ("honoured", "translated"):
                help = describe(flag, command).replace("%", "%%")
                group.add_argument(*flag.names.split(), help=help, **_argparse_options(flag))
            else:
                hidden.append(flag)
    for flag in hidden:
        parser.add_argument(flag.name, help=argparse.SUPPRESS, **_argparse_options(flag))
    return parser


def _argparse_options(flag: Flag) -> dict[str, Any]:
    if not flag.read:
        return {"action": argparse.BooleanOptionalAction}
    options: dict[str, Any] = {"type": partial(_parse_value, flag), "choices": flag.choices}
    if not flag.choices:
        options["metavar"] = "X"
    if flag.many:
        options["nargs"] = "+"
    elif flag.bare:
        options["nargs"] = "?"
    elif flag.field == "config":
        options["action"] = "append"
    return options


def _parse_value(flag: Flag, text: str) -> object:
    try:
        return flag.parse(text)
    except LoadError as error:
        # argparse puts the flag's name in front itself.
        raise argparse.ArgumentTypeError(str(error).removeprefix(f"{flag.name} ")) from None
