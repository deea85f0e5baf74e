"""The `moonlet` command."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence

from moonlet.cli.launch import parse
from moonlet.errors import MoonletError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="moonlet", description="Serve multimodal mixture-of-experts models.")
    parser.add_argument("command", choices=["serve"], help="start an OpenAI-compatible server")
    arguments = sys.argv[1:] if arguments is None else arguments
    parser.parse_args(arguments[:1])
    logging.basicConfig(format="%(message)s")
    try:
        launch = parse(arguments[1:], os.environ)
        for notice in launch.notices:
            print(notice, file=sys.stderr)
        # Imported only now, since torch takes seconds.
        if launch.dry_run:
            from moonlet.cli.dry_run import dry_run

            dry_run(launch)
        else:
            from moonlet.cli.serve import serve

            serve(launch)
    except MoonletError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
