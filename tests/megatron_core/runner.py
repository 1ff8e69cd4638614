"""Run every `check_*` function of the `*_checks.py` modules on four CPU ranks.

Megatron on a CPU needs a patched torch, so pytest starts this as a subprocess, once per release.
Each line of output is one rank's outcome for one check, as JSON.
"""

import importlib
import json
import re
import sys
import traceback
from pathlib import Path
from unittest import SkipTest

WORLD_SIZE = 4


def check_names():
    """Read from the source, because importing a check imports Megatron."""
    return [
        f"{path.stem}.{name}"
        for path in sorted(Path(__file__).parent.glob("*_checks.py"))
        for name in re.findall(r"^def (check_\w+)", path.read_text(), re.MULTILINE)
    ]


def run_checks(names):
    from megatron.core import __version__

    for name in names:
        module, function = name.split(".")
        outcome = {"check": name, "version": __version__, "skipped": None, "failure": None}
        try:
            getattr(importlib.import_module(f"{__package__}.{module}"), function)()
        except SkipTest as reason:
            outcome["skipped"] = str(reason)
        except Exception:
            outcome["failure"] = traceback.format_exc()
        yield outcome


if __name__ == "__main__":
    from examples.ranks import Job, run_jobs

    chosen = [name for name in check_names() if any(w in name for w in sys.argv[1:] or [""])]
    for _, outcome in run_jobs([Job("the checks", WORLD_SIZE, run_checks, (chosen,))], "cpu"):
        print(json.dumps(outcome), flush=True)
