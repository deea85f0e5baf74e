"""Reads a command line, in any of vLLM's spellings."""

import argparse
import difflib
import json
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from moonlet.common.errors import LoadError
from moonlet.config.engine import OPTIONS, EngineConfig
from moonlet.config.flag import Flag
from moonlet.config.flags import (
    API_KEY_VARIABLE,
    COMPRESSION_VARIABLE,
    COMPRESSIONS,
    FLAGS,
    NOTICED_VARIABLES,
    PROCESS_VARIABLE,
)
from moonlet.entrypoints.cli.commands import COMMANDS, BenchOptions, Command
from moonlet.entrypoints.cli.config_file import with_config
from moonlet.entrypoints.cli.manual import describe

log = logging.getLogger(__name__)

Options = TypeVar("Options")

_OTHERS = "docs/flags.md also lists the flags that have no effect or are refused, each with its reason."
_SETTINGS = list(OPTIONS)


@dataclass(frozen=True)
class Launch(Generic[Options]):
    """The line of a command that takes a model."""

    settings: EngineConfig
    options: Options
    notices: Sequence[str]


def parse(arguments: Sequence[str], environment: Mapping[str, str], command: Command = COMMANDS["serve"]) -> Any:
    """A `Launch`, or the options alone for a command without a model."""
    parser, flags = _parser(command)
    given: dict[str, Any] = {}
    for line in with_config(arguments, flags):
        plain, dotted = _respelled(line, flags)
        given |= vars(parser.parse_intermixed_args(plain))
        for flag, path, value in dotted:
            _set(given, [flag.field, *path], value)
        _take_words(given, command, parser)
    if not (command.takes_model and command.options):
        for notice in _take(given, flags.values()):
            log.warning(notice)
        return command.options and command.options(**given)
    if "model" not in given:
        parser.error(f"name a model, as in: moonlet {command.name} HuggingFaceTB/SmolLM2-135M-Instruct")

    notices = [*take_others(given, command.flags), *_take_variables(given, environment, command)]
    settings = EngineConfig.from_flags(**{name: given.pop(name) for name in _SETTINGS if name in given})
    if given.get("headless") and not (
        settings.parallel.local_engines if settings.parallel.data_parallel_size > 1 else settings.parallel.node_rank
    ):
        raise LoadError("--headless is for a machine with a --node-rank above 0, or with some data-parallel ranks.")
    if settings.parallel.data_parallel_start_rank and not (given.get("headless") or settings.parallel.node_rank):
        raise LoadError("--data-parallel-start-rank needs --headless: only the first machine serves.")
    return Launch(settings, command.options(**given), notices)


def _take_words(given: dict[str, Any], command: Command, parser: argparse.ArgumentParser) -> None:
    """The arguments that are not flags."""
    words = given.pop("words", [])
    if command.name == "chat":
        if "url" in given:
            given.setdefault("model", "")
        elif words and "model" not in given:
            given["model"] = words.pop(0)
        given["inputs"] = words
        return
    if command.name == "bench" and words[:1] == ["serve"]:
        words.pop(0)
        given |= BenchOptions.of_vllm(given)
    if words and (command.takes_model or command.name in ("bench", "remove")):
        given["url" if command.name == "bench" else "model"] = words.pop(0)
    if words:
        parser.error(f"unexpected argument {words[-1]!r}")


def _parser(command: Command) -> tuple[argparse.ArgumentParser, dict[str, Flag]]:
    """Also its flags by each of their names."""
    borrows = command.takes_model and command.flags is not FLAGS
    parser = argparse.ArgumentParser(
        f"moonlet {command.name}",
        f"moonlet {command.name} {command.arguments} [flags]",
        f"{command.summary}.",
        "It also takes the model's and the engine's flags from `moonlet serve --help`." if borrows else _OTHERS,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    shared = [
        flag for group in FLAGS.values() for flag in group if flag.field in _SETTINGS or flag.treatment != "honoured"
    ]
    by_name: dict[str, Flag] = {}
    for title, flags in {**command.flags, "": shared * borrows}.items():
        group = parser.add_argument_group(title or None)
        for flag in flags:
            options: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
            if flag.read:
                options = {"type": partial(_read, flag), "choices": flag.choices}
                options["nargs"] = "+" if flag.many else "?" if flag.bare else None
                options["metavar"] = None if flag.choices else "X"
            shown = title and flag.treatment in ("honoured", "translated")
            help = describe(flag, command) if shown else argparse.SUPPRESS
            (group if shown else parser).add_argument(*flag.names.split(), help=help, **options)
            by_name |= dict.fromkeys(flag.names.split(), flag)
    return parser, by_name


def _read(flag: Flag, text: str) -> object:
    assert flag.read
    try:
        return flag.read(text)
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {text[:80]!r}: {error}") from None


def _respelled(
    arguments: Sequence[str], flags: Mapping[str, Flag]
) -> tuple[list[str], list[tuple[Flag, list[str], object]]]:
    """The arguments with dashes for underscores, and apart from them those that set a path inside a JSON flag."""
    plain, dotted, rest = [], [], iter(arguments)
    for argument in rest:
        spelled, equals, value = re.sub(r"^-O(?=\d)", "-O=", argument).partition("=")
        if not spelled.lstrip("-")[:1].isalpha() or spelled[0] != "-" or " " in spelled or spelled in ("-h", "--help"):
            plain.append(argument)
            continue
        name, *path = spelled.split(".")
        name = name.replace("_", "-")
        flag = flags.get(name) or flags.get(name.replace("--no-", "--", 1))
        if flag is None:
            [nearest] = difflib.get_close_matches(name, [*flags, "--help"], n=1, cutoff=0)
            raise LoadError(f"There is no flag {name}; did you mean {nearest}?")
        if path:
            dotted.append((flag, path, _json_or_text(value if equals else next(rest, ""))))
        else:
            plain.append(name + equals + value)
    return plain, dotted


def _json_or_text(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _set(target: dict[str, Any], path: Sequence[str], value: object) -> None:
    for key in path[:-1]:
        if not isinstance(target.get(key), dict):
            target[key] = {}
        target = target[key]
    target[path[-1]] = value


def take_others(given: dict[str, Any], own: Mapping[str, Sequence[Flag]] = FLAGS) -> Iterator[str]:
    """Remove the flags that are not honoured, with a translation, a notice or an error for each."""
    if given.get("enable_dp_attention") and (engines := given.get("data_parallel_size", 1)) > 1:
        if (ranks := given.get("tensor_parallel_size", 1)) % engines:
            raise LoadError(f"With --enable-dp-attention, --dp-size {engines} must divide --tp-size {ranks}.")
        given |= {"tensor_parallel_size": ranks // engines, "enable_expert_parallel": True}
    return _take(given, [flag for group in {**FLAGS, **own}.values() for flag in group])


def _take(given: dict[str, Any], flags: Iterable[Flag]) -> Iterator[str]:
    for flag in flags:
        if flag.treatment == "honoured" or flag.field not in given or flag.harmless(value := given.pop(flag.field)):
            continue
        if isinstance(value, dict) and "Offload" in str(value.get("kv_connector")):  # it wires up no other server
            given.setdefault("kv_offloading_size", _offloading_size(value, given))
        elif flag.treatment == "translated":
            for path, meant in flag.means(value).items():
                _set(given, path.split("."), meant)
        elif flag.treatment == "noticed":
            yield f"{flag.name} has no effect: {flag.help}."
        else:
            raise LoadError(f"{flag.name} is not supported: {flag.help}.")


def _offloading_size(connector: Mapping[str, Any], given: Mapping[str, Any]) -> float:
    """In GiB. The default is that of vLLM's SimpleCPUOffloadConnector."""
    sizes = connector.get("kv_connector_extra_config") or {}
    ranks = given.get("tensor_parallel_size", 1) * given.get("pipeline_parallel_size", 1)
    try:
        each = float(sizes.get("cpu_bytes_to_use_per_rank", 0))
        return (each * ranks or float(sizes.get("cpu_bytes_to_use", 8 * 2**30))) / 2**30
    except (AttributeError, TypeError, ValueError):
        raise LoadError("--kv-transfer-config needs a number of bytes for cpu_bytes_to_use.") from None


def _take_variables(given: dict[str, Any], environment: Mapping[str, str], command: Command) -> Iterator[str]:
    """Flags win over variables. Those without effect get one notice between them."""
    honoured = {API_KEY_VARIABLE}
    if (key := environment.get(API_KEY_VARIABLE)) and command.name == "serve":
        given.setdefault("api_key", [key])
    if (level := environment.get(COMPRESSION_VARIABLE, "").upper()) in COMPRESSIONS:
        given.setdefault("all_reduce_quantization", COMPRESSIONS[level])
        honoured.add(COMPRESSION_VARIABLE)
    if (own := environment.get(PROCESS_VARIABLE)) in ("0", "1"):
        given.setdefault("engine_process", own == "1")
        honoured.add(PROCESS_VARIABLE)
    if idle := sorted(name for name in environment.keys() - honoured if name.startswith(NOTICED_VARIABLES)):
        yield f"These variables have no effect: {', '.join(idle)}."
