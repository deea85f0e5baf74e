"""Reads a launch line, in any of vLLM's spellings."""

import argparse
import difflib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from functools import partial
from typing import Any

from moonlet.api.options import ServerOptions
from moonlet.cli.flags import API_KEY_VARIABLE, COMPRESSION_VARIABLE, COMPRESSIONS, FLAGS, NOTICED_VARIABLES, Flag
from moonlet.errors import LoadError
from moonlet.settings import Settings

_BY_NAME = {name: flag for group in FLAGS.values() for flag in group for name in flag.names.split()}


@dataclass(frozen=True)
class Launch:
    settings: Settings
    server: ServerOptions
    notices: Sequence[str]
    dry_run: bool = False
    headless: bool = False


_FIELDS = (*fields(Settings), *fields(ServerOptions), *fields(Launch))


def parse(arguments: Sequence[str], environment: Mapping[str, str]) -> Launch:
    parser, (plain, dotted) = _parser(), _respelled(arguments)
    given = vars(parser.parse_args(plain))
    if "first" in given:
        given["model"] = given.pop("first")
    if "model" not in given:
        parser.error("name a model, as in: moonlet serve HuggingFaceTB/SmolLM2-135M-Instruct")
    for flag, path, value in dotted:
        _set(given, [flag.field, *path], value)

    notices = list(_take_others(given))
    honoured = {API_KEY_VARIABLE}
    if (level := environment.get(COMPRESSION_VARIABLE, "").upper()) in COMPRESSIONS:
        given.setdefault("all_reduce_quantization", COMPRESSIONS[level])
        honoured.add(COMPRESSION_VARIABLE)
    if idle := sorted(name for name in environment.keys() - honoured if name.startswith(NOTICED_VARIABLES)):
        notices.append(f"These variables have no effect: {', '.join(idle)}.")
    if key := environment.get(API_KEY_VARIABLE):
        given.setdefault("api_key", [key])
    settings = Settings(**{field.name: given.pop(field.name) for field in fields(Settings) if field.name in given})
    modes = {name: given.pop(name, False) for name in ("dry_run", "headless")}
    if modes["headless"] and settings.node_rank == 0:
        raise LoadError("--headless is for the machines after the first; give it a --node-rank above 0.")
    return Launch(settings, ServerOptions(**given), notices, **modes)


def describe(flag: Flag) -> str:
    """The flag's line in --help and in the docs."""
    if flag.treatment != "honoured":
        return f"{'No effect' if flag.treatment == 'noticed' else 'Refused'}: {flag.help}"
    default = next(field.default for field in _FIELDS if field.name == flag.field)
    if default is MISSING or default is None or default is False or default == ():
        return flag.help
    if isinstance(default, bool | tuple):
        return f"{flag.help} (default: {'on' if default is True else json.dumps(default)})"
    shown = f"{default:,}" if isinstance(default, int) and default > 99999 else default
    return f"{flag.help} (default: {shown})"


def manual() -> str:
    """The tables of docs/flags.md."""

    def row(flag: Flag) -> str:
        names = ", ".join(f"`{name}`" for name in flag.names.split())
        return f"| {names} | {describe(flag)}{'. One of ' + ', '.join(flag.choices) if flag.choices else ''} |\n"

    head = "\n## {}\n\n| Flag | Meaning |\n|---|---|\n"
    return "".join(head.format(title) + "".join(map(row, flags)) for title, flags in FLAGS.items())


def _parser() -> argparse.ArgumentParser:
    usage = "moonlet serve MODEL [flags]"
    parser = argparse.ArgumentParser("moonlet serve", usage, argument_default=argparse.SUPPRESS, allow_abbrev=False)
    parser.add_argument("first", nargs="?", help=argparse.SUPPRESS)
    for title, flags in FLAGS.items():
        group = parser.add_argument_group(title)
        for flag in flags:
            options: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
            if flag.read:
                options = {"type": partial(_read, flag), "choices": flag.choices, "nargs": "+" if flag.many else None}
                options["metavar"] = None if flag.choices else "X"
            group.add_argument(*flag.names.split(), help=describe(flag), **options)
    return parser


def _read(flag: Flag, text: str) -> object:
    assert flag.read
    try:
        return flag.read(text)
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {text[:80]!r}: {error}") from None


def _respelled(arguments: Sequence[str]) -> tuple[list[str], list[tuple[Flag, list[str], object]]]:
    """The arguments with dashes for underscores, and apart from them those that set a path inside a JSON flag."""
    plain, dotted, rest = [], [], iter(arguments)
    for argument in rest:
        if not argument.lstrip("-")[:1].isalpha() or not argument.startswith("-") or argument in ("-h", "--help"):
            plain.append(argument)
            continue
        spelled, equals, value = argument.partition("=")
        name, *path = spelled.split(".")
        name = name.replace("_", "-")
        flag = _BY_NAME.get(name) or _BY_NAME.get(name.replace("--no-", "--", 1))
        if flag is None:
            [nearest] = difflib.get_close_matches(name, _BY_NAME, n=1, cutoff=0)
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


def _take_others(given: dict[str, Any]) -> Iterator[str]:
    """Remove the flags that are not honoured, with a notice for each or an error."""
    for flag in (flag for group in FLAGS.values() for flag in group if flag.treatment != "honoured"):
        if flag.field not in given or flag.harmless(value := given.pop(flag.field)):
            continue
        offloading = isinstance(value, dict) and "Offload" in str(value.get("kv_connector"))  # wires up no other server
        if flag.treatment == "noticed" or offloading:
            yield f"{flag.name} has no effect: {flag.help}."
        else:
            raise LoadError(f"{flag.name} is not supported: {flag.help}.")
