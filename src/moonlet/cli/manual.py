"""How flags are described, in --help and in docs/flags.md."""

import json

from moonlet.cli.commands import COMMANDS, Command
from moonlet.cli.flags import Flag
from moonlet.settings import Settings


def describe(flag: Flag, command: Command) -> str:
    if flag.treatment != "honoured":
        return f"{'No effect' if flag.treatment == 'noticed' else 'Refused'}: {flag.help}"
    default = getattr(command.options, flag.field, getattr(Settings, flag.field, None))
    if default is None or default is False or default == ():
        return flag.help
    if isinstance(default, bool | tuple):
        return f"{flag.help} (default: {'on' if default is True else json.dumps(default)})"
    return f"{flag.help} (default: {f'{default:,}' if isinstance(default, int) and default > 99999 else default})"


def manual() -> str:
    """The tables of docs/flags.md."""
    lines = []
    for command in COMMANDS.values():
        for title, flags in command.flags.items():
            lines += ["", f"## {title}", "", "| Flag | Meaning |", "|---|---|"]
            for flag in flags:
                names = ", ".join(f"`{name}`" for name in flag.names.split())
                choices = f". One of {', '.join(flag.choices)}" if flag.choices else ""
                lines.append(f"| {names} | {describe(flag, command)}{choices} |")
    return "\n".join(lines) + "\n"
