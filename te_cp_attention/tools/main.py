"""Each subcommand is a module with a docstring, `add_arguments(parser)` and `run(options)`."""

import argparse
import sys
from collections.abc import Sequence

from ..config import ConfigError
from . import check, doctor, plan, run
from .bench import command as bench

COMMANDS = {"check": check, "doctor": doctor, "plan": plan, "bench": bench, "run": run}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="te-cp-attention", description="Context-parallel attention for long-context training."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        summary = (module.__doc__ or "").splitlines()[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    try:
        return options.run(options)
    except ConfigError as error:
        print(f"te-cp-attention: {error}", file=sys.stderr)
        return 2
