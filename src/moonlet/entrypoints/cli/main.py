"""The `moonlet` command."""

import argparse
import contextlib
import gc
import importlib
import logging
import os
import signal
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from moonlet.common.errors import MoonletError
from moonlet.entrypoints.cli.commands import COMMANDS
from moonlet.entrypoints.cli.interrupts import INTERRUPTED, leaving_on_interrupt
from moonlet.entrypoints.cli.launch import parse


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:
        arguments = sys.argv[1:]
    first, *rest = arguments or ["--help"]
    if first == "--version":
        from importlib.metadata import version  # every other start is spared this import

        print(version("moonlet"))
        return 0
    command = COMMANDS[_parser().parse_args([first]).command]

    logging.basicConfig(format="%(message)s")
    try:
        parsed = parse(rest, os.environ, command)
        if command.takes_model and parsed:
            for notice in parsed.notices:
                print(notice, file=sys.stderr)
        return _import_command(command.name).run(parsed) or 0
    except MoonletError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # the reader has had enough, as `head` does
        return 128 + signal.SIGPIPE


def program() -> NoReturn:
    """Exits without Python's clean-up, during which a thread that is stuck in a step would crash or hang."""
    status = main()
    for file in sys.stdout, sys.stderr:
        with contextlib.suppress(OSError):
            file.flush()
    os._exit(status)


def _parser() -> argparse.ArgumentParser:
    summaries = "\n".join(f"  {command.name:11}{command.summary}" for command in COMMANDS.values())
    parser = argparse.ArgumentParser(
        "moonlet",
        "moonlet COMMAND ...",
        f"Run multimodal mixture-of-experts models.\n\n{summaries}",
        "Each command has a --help of its own.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, help=argparse.SUPPRESS)
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    return parser


def _import_command(command: str) -> ModuleType:
    """A command is imported only once its line has been read, because importing torch takes seconds.

    The garbage collector is off meanwhile, since it would add a fifth to that time.
    """
    gc.disable()
    try:
        with leaving_on_interrupt():
            return importlib.import_module("moonlet.entrypoints.cli." + command.replace("-", "_"))
    finally:
        gc.freeze()
        gc.enable()
