"""Run `check_*` functions of the `*_checks.py` modules on four CPU ranks.

Megatron on a CPU needs a patched torch, so pytest starts this as a subprocess, once per release.
The arguments are modules, or `module.check`. Each line of output is one rank's outcome, as JSON.
"""

import functools
import importlib
import json
import os
import re
import sys
import traceback
from importlib.util import find_spec
from pathlib import Path
from unittest import SkipTest, mock

WORLD_SIZE = 4
CHECKS = "tests.integrations.megatron_core"


def check_names(module):
    """Read from the source, because importing a check imports Megatron."""
    source = Path(find_spec(f"{CHECKS}.{module}").origin).read_text()
    return [f"{module}.{name}" for name in re.findall(r"^def (check_\w+)", source, re.MULTILINE)]


def load(name):
    module, function = name.split(".")
    return getattr(importlib.import_module(f"{CHECKS}.{module}"), function)


def share_equal_groups():
    """Megatron forms dozens of groups over the same ranks, and each one's threads poll."""
    import torch.distributed as dist

    form, everyone = functools.cache(dist.new_group), range(WORLD_SIZE)
    dist.new_group = lambda ranks=None, *_, **__: form(tuple(sorted(ranks or everyone)))


def run_checks(names):
    from megatron.core import __version__

    from te_cp_attention.integrations.megatron import disable

    share_equal_groups()
    for name in names:
        outcome = {"check": name, "version": __version__, "skipped": None, "failure": None}
        try:
            with mock.patch.dict(os.environ):  # building a model sets NVTE_* for the process
                load(name)()
        except SkipTest as reason:
            outcome["skipped"] = str(reason)
        except BaseException:  # as which torch reports a failed checkpoint
            outcome["failure"] = traceback.format_exc()
        disable()
        yield outcome


if __name__ == "__main__":
    from examples.megatron_on_cpu import import_megatron
    from te_cp_attention.tools.ranks import Job, local_ranks, messages_of

    chosen = [name for w in sys.argv[1:] for name in ([w] if "." in w else check_names(w))]
    import_megatron("cpu")
    for name in chosen:  # once, before the ranks are forked
        load(name)
    job = Job("the checks", WORLD_SIZE, run_checks, (chosen,))
    with local_ranks([job], "cpu", timeout=180, start_method="fork") as ranks:
        for _, outcome in messages_of(ranks):
            # One write: the ranks log to the same pipe, and `print` may send its line end apart.
            sys.stdout.write(f"\n{json.dumps(outcome)}\n")
            sys.stdout.flush()
