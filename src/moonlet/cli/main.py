"""The `moonlet` command."""

import argparse
import logging
import sys
from collections.abc import Sequence

from moonlet.cli import flags
from moonlet.errors import MoonletError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="moonlet", description="Serve multimodal mixture-of-experts models.")
    parser.add_argument("command", choices=["serve"], help="start an OpenAI-compatible server")
    arguments = sys.argv[1:] if arguments is None else arguments
    parser.parse_args(arguments[:1])
    logging.basicConfig(format="%(message)s")
    try:
        launch = flags.parse(arguments[1:])
        from moonlet.cli.serve import serve  # only now, since torch takes seconds to import

        serve(launch)
    except MoonletError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
