"""How flags are described, in --help and in docs/flags.md."""

import json
from functools import partial
from itertools import groupby

from moonlet.cli.commands import COMMANDS, Command
from moonlet.cli.flag import Flag
from moonlet.settings import Settings


def describe(flag: Flag, command: Command) -> str:
    if flag.treatment in ("noticed", "refused"):
        return f"{'No effect' if flag.treatment == 'noticed' else 'Refused'}: {flag.help}"
    default = getattr(command.options, flag.field, getattr(Settings, flag.field, None))
    if default is None or default is False or default == ():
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
