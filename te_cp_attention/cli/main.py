"""Each subcommand is a module with a docstring, `add_arguments(parser)` and `run(options)`."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from ..config import ConfigError

COMMANDS = ("check", "doctor", "plan", "bench", "run")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="te-cp-attention", description="Context-parallel attention for long-context training."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = import_module(f".{name}", __package__)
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
