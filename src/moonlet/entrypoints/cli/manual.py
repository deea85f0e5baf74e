"""How flags are described, in --help and in docs/flags.md."""

import json
from dataclasses import MISSING
from functools import partial
from itertools import groupby

from moonlet.config.engine import OPTIONS
from moonlet.config.flag import Flag
from moonlet.entrypoints.cli.commands import COMMANDS, Command


def describe(flag: Flag, command: Command) -> str:
    if flag.treatment in ("noticed", "refused"):
        return f"{'No effect' if flag.treatment == 'noticed' else 'Refused'}: {flag.help}"
    engine_default = OPTIONS[flag.field].default if flag.field in OPTIONS else None
    default = getattr(command.options, flag.field, engine_default)
    if default is None or default is MISSING or default is False or default == ():
        return flag.help
    if isinstance(default, bool | tuple):
        return f"{flag.help} (default: {'on' if default is True else json.dumps(default)})"
    return f"{flag.help} (default: {f'{default:,}' if isinstance(default, int) and default > 99999 else default})"


def _meaning(command: Command, flag: Flag) -> str:
    return describe(flag, command) + (f". One of {', '.join(flag.choices)}" if flag.choices else "")


def manual() -> str:
    """The tables of docs/flags.md."""
    lines = []
    for command in COMMANDS.values():
        for title, flags in command.flags.items():
            lines += ["", f"## {title}", "", "| Flag | Meaning |", "|---|---|"]
            for meaning, alike in groupby(flags, partial(_meaning, command)):
                names = ", ".join(f"`{name}`" for flag in alike for name in flag.names.split())
                lines.append(f"| {names} | {meaning} |")
    return "\n".join(lines) + "\n"
