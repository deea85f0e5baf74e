"""How flags are described, in --help and in docs/flags.md."""

import json
from dataclasses import MISSING
from itertools import groupby

from moonlet.config.engine import OPTIONS
from moonlet.config.flag import Flag
from moonlet.config.flag_variables import HONOURED_VARIABLES, REFUSED_VARIABLES
from moonlet.config.options import flag_name
from moonlet.entrypoints.cli.commands import COMMANDS, Subcommand


def describe(flag: Flag, command: Subcommand) -> str:
    if flag.treatment == "noticed":
        return f"It has no effect. {flag.help}"
    if flag.treatment == "refused":
        return f"It is refused. {flag.help}"
    default = _default(flag, command)
    return f"{flag.help} The default is {default}." if default else flag.help


def manual() -> str:
    """Returns the generated part of docs/flags.md."""
    lines = []
    for command in COMMANDS.values():
        for title, flags in command.flags.items():
            lines += _heading(title, "Flag")
            # Neighbours with the same reason share a row.
            for meaning, alike in groupby(flags, lambda flag: _meaning(flag, command)):  # noqa: B023
                names = ", ".join(f"`{name}`" for flag in alike for name in flag.names.split())
                lines.append(f"| {names} | {meaning} |")
    lines += _heading("Variables from vLLM", "Variable")
    for name, honoured in HONOURED_VARIABLES.items():
        lines.append(f"| `{name}` | It sets `{flag_name(honoured.field)}`, unless that flag is given. |")
    for name, refused in REFUSED_VARIABLES.items():
        exception = f", unless it is `{refused.harmless[0]}`" if refused.harmless else ""
        lines.append(f"| `{name}` | It is refused{exception}. {refused.reason} |")
    return "\n".join(lines) + "\n"


def _heading(title: str, first_column: str) -> list[str]:
    return ["", f"## {title}", "", f"| {first_column} | Meaning |", "|---|---|"]


def _meaning(flag: Flag, command: Subcommand) -> str:
    meaning = describe(flag, command)
    if flag.choices:
        meaning += f" The choices are {', '.join(f'`{choice}`' for choice in flag.choices)}."
    return meaning


def _default(flag: Flag, command: Subcommand) -> str | None:
    """Returns None if the default is to do nothing, or if the help explains it."""
    engine_default = OPTIONS[flag.field].default if flag.field in OPTIONS else None
    default = getattr(command.options, flag.field, engine_default)
    if default is None or default is MISSING or default is False or default == ():
        return None
    if default is True:
        return "on"
    if isinstance(default, tuple):
        return f"`{json.dumps(default)}`"
    if isinstance(default, str):
        return f"`{default}`"
    if isinstance(default, int) and default > 99999:
        return f"{default:,}"
    return str(default)
