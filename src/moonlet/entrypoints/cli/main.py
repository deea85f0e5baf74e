"""The `moonlet` command."""

import argparse
import contextlib
import gc
import importlib
import logging
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from moonlet.common.errors import MoonletError
from moonlet.entrypoints.cli.commands import COMMANDS
from moonlet.entrypoints.cli.interrupts import INTERRUPTED, leaving_on_interrupt
from moonlet.entrypoints.cli.launch import parse


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "moonlet",
        "moonlet COMMAND ...",
        "Run multimodal mixture-of-experts models.\n\n"
        + "\n".join(f"  {c.name:11}{c.summary}" for c in COMMANDS.values()),
        "Each command has a --help of its own.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, help=argparse.SUPPRESS)
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    first, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if first == "--version":
        print(importlib.import_module("importlib.metadata").version("moonlet"))
        return 0
    command = COMMANDS[parser.parse_args([first]).command]

    logging.basicConfig(format="%(message)s")
    try:
        line = parse(rest, os.environ, command)
        for notice in line.notices if command.takes_model else ():
            print(notice, file=sys.stderr)
        return _imported(command.name).run(line) or 0
    except MoonletError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # the reader has had enough, as `head` does
        return 141


def program() -> NoReturn:
    """Leaves without Python's clean-up, in which a thread that is stuck in a step would crash or hang."""
    status = main()
    for file in sys.stdout, sys.stderr:
        with contextlib.suppress(OSError):
            file.flush()
    os._exit(status)


def _imported(command: str) -> ModuleType:
    """Only now, since torch takes seconds. A fifth of those would go to searching its new objects for garbage."""
    gc.disable()
    try:
        with leaving_on_interrupt():
            return importlib.import_module("moonlet.entrypoints.cli." + command.replace("-", "_"))
    finally:
        gc.freeze()
        gc.enable()
