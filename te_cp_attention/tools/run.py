"""Run an unmodified Megatron, NeMo, Trainer or TRL script with the attention swapped.

    torchrun --nproc-per-node 8 -m te_cp_attention run --config FILE SCRIPT ARGS...
    te-cp-attention run --config FILE trl dpo ARGS...

SCRIPT is a Python file, or a Python program on the PATH. Its child processes inherit the switch.
The exit status is the script's own, or 2 if the config is bad or nothing was swapped.
"""

import argparse
import runpy
import shutil
import sys
from contextlib import ExitStack
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from ..config import ConfigError
from ..integrations import automodel
from ..integrations.errors import FAILURE_STATUS, SwitchError
from ..integrations.megatron import disable, enable, verify
from ..integrations.transformers.trainers import switch as trainers
from ..integrations.transformers.trainers.recipes import take_block_from_recipes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument(
        "--config", required=True, metavar="FILE", help="YAML with a cp_attention block"
    )
    parser.add_argument("-m", "--module", action="store_true", help="SCRIPT is a module's name")
    # One list, because argparse drops a `--` that follows a positional argument of its own.
    parser.add_argument(
        "command", nargs=argparse.PARSER, metavar="SCRIPT", help="the script and its arguments"
    )


def run(options: argparse.Namespace) -> int:
    command = options.command[1:] if options.command[0] == "--" else options.command
    if not options.module:
        command = [_script_named(command[0]), *command[1:]]
    if options.module and not _is_importable(command[0]):
        raise ConfigError(f"there is no module '{command[0]}'. For a script's path, leave out -m.")
    trainers.watch(settings := enable(options.config))
    automodel.enable(settings)
    try:
        with ExitStack() as undo:
            take_block_from_recipes(settings, undo)
            _run_as_main(command, options.module)
        _require_a_swap()
    except SwitchError as error:
        print(f"te-cp-attention: {error}", file=sys.stderr)
        return FAILURE_STATUS
    finally:
        trainers.disable()
        automodel.disable()
        disable()
    return 0


def _require_a_swap() -> None:
    if trainers.has_swapped():
        return
    try:
        verify()
    except SwitchError as error:
        raise SwitchError(f"{error} Also, {trainers.NO_TRAINER}.") from None


def _script_named(name: str) -> str:
    if Path(name).exists():
        return name
    if (program := shutil.which(name)) is None:
        raise ConfigError(
            f"the script '{name}' does not exist. Give the path of a Python file, the name of a "
            "Python program on the PATH, or -m and a module's name."
        )
    with open(program, "rb") as file:
        # pip names an interpreter with a long path on the second line.
        opening = file.readline(4096) + file.readline(4096)
    if not opening.startswith(b"#!") or b"python" not in opening:
        raise ConfigError(
            f"'{name}' is {program}, which is no Python script. Put `run` inside it, before the "
            "Python script that it starts."
        )
    return program


def _is_importable(module: str) -> bool:
    """Only its top package, since finding more would import it before the switch is on."""
    top = module.partition(".")[0]
    return bool(top and (find_spec(top) or PathFinder.find_spec(top, [str(Path.cwd())])))


def _run_as_main(command: list[str], is_module: bool) -> None:
    """As `python SCRIPT` or `python -m SCRIPT` would. Returns if the script succeeds."""
    sys.argv = list(command)
    folder = Path.cwd() if is_module else Path(command[0]).resolve().parent
    sys.path.insert(0, str(folder))
    try:
        if is_module:
            runpy.run_module(command[0], run_name="__main__", alter_sys=True)
        else:
            # Python gives `__file__` as an absolute path, which still holds after a chdir.
            runpy.run_path(str(Path(command[0]).absolute()), run_name="__main__")
    except SystemExit as stop:
        if stop.code not in (None, 0):
            raise
