"""Run a framework's jobs through `te-cp-attention run`, one after another on the same four ranks.

    runner.py FRAMEWORK DEVICE FOLDER JOB...

FRAMEWORK is a module beside this one. Importing it takes far longer than a job, so CPU ranks are
forked afterwards. Each job leaves its recipe in FOLDER, and its result beside that.
"""

import functools
import gc
import importlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import yaml
from torch.optim.optimizer import register_optimizer_step_pre_hook

from te_cp_attention.tools.main import main
from te_cp_attention.tools.ranks import Job, local_ranks, messages_of
from tests.support.megatron_core.releases import ROOT, environment
from tests.support.megatron_core.runner import WORLD_SIZE

SECONDS_OF_SILENCE = float(os.environ.get("TE_CP_TEST_SECONDS", "300"))


def merged(*recipes):
    """Later ones win, key by key."""
    result = {}
    for key, value in (item for recipe in recipes for item in recipe.items()):
        both = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = merged(result[key], value) if both else value
    return result


def _keep_and_share_groups():
    """Each job would form dozens, which takes longer than its steps do."""
    form, everyone = functools.cache(dist.new_group), range(WORLD_SIZE)

    def new_group(ranks=None, timeout=None, backend=None, **_):
        return form(tuple(sorted(ranks or everyone)), backend=backend)

    dist.new_group = dist.device_mesh.new_group = new_group
    dist.destroy_process_group = lambda *_: None


def _save_first_gradients(path, optimizer, *_):
    """This rank's shards. A mean loss hardly shows a wrong mask, but these do."""
    if not path.exists():
        gradients = (x.grad for group in optimizer.param_groups for x in group["params"])
        shards = (getattr(x, "_local_tensor", x) for x in gradients if x is not None)
        torch.save(torch.cat([x.float().flatten().cpu() for x in shards]), path)


def run_jobs(framework, device, folder, names):
    jobs, rank = importlib.import_module(f"{__package__}.{framework}"), dist.get_rank()
    place = rank if device == "cpu" else torch.cuda.current_device()
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(WORLD_SIZE), LOCAL_RANK=str(place))
    os.environ["TORCHELASTIC_RUN_ID"] = "tests"  # Automodel then starts no ranks of its own.
    jobs.prepare(device)
    _keep_and_share_groups()
    gc.freeze()  # The frameworks collect often, and their imports leave millions of objects.
    for name in names:
        start, recipe = time.monotonic(), folder / f"{name}.yaml"
        save = functools.partial(_save_first_gradients, folder / f"{name}.{rank}.pt")
        with register_optimizer_step_pre_hook(save), jobs.command_for(name, recipe, device) as job:
            status = main(["run", f"--config={recipe}", *job])
        yield name, status, time.monotonic() - start
        dist.barrier()


class Launch:
    """For tests: run the jobs, and compare what they left. After a failure, earlier ones count."""

    def __init__(self, jobs, device, folder, names, libraries=()):
        self.jobs, self.folder = jobs, folder
        framework = jobs.__name__.rpartition(".")[2]
        command = [sys.executable, "-m", __name__, framework, device, str(folder), *names]
        variables = environment(*libraries)
        if device == "cuda":
            variables["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
        variables |= {"NVTE_TORCH_COMPILE": "0", "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
        with (folder / "log").open("w") as log:
            subprocess.run(command, cwd=ROOT, env=variables, stdout=log, stderr=log)
        self.log = (folder / "log").read_text()

    def require_status(self, name, status):
        ending = self.folder / f"{name}.ending"
        statuses, seconds = json.loads(ending.read_text()) if ending.exists() else (None, 0)
        if statuses != [status] * WORLD_SIZE:
            pytest.fail(f"'{name}' ended with {statuses}\n{self.log[-6000:]}", pytrace=False)
        print(f"{name} took {seconds:.0f} s")

    def logged(self, name):
        self.require_status(name, 0)
        return self.jobs.result_of(self.folder / f"{name}.yaml")

    def errors(self, name, reference):
        """Relative, in all that `name` logged; and in the first gradients, unless it resumed."""
        found, expected = self.logged(name), self.logged(reference)
        assert f"loss {self.jobs.STEPS}" in found and ("loss 1" in found) == ("+" not in name)
        errors = {key: abs(value / expected[key] - 1) for key, value in found.items()}
        if "+" not in name:
            ours, theirs = (
                torch.cat([torch.load(self.folder / f"{x}.{n}.pt") for n in range(WORLD_SIZE)])
                for x in (name, reference)
            )
            errors["gradients"] = float((ours - theirs).norm() / theirs.norm())
        print(name, found, reference, expected, errors, sep="\n")
        return errors


def _run_all(framework, device, folder, names):
    jobs = importlib.import_module(f"{__package__}.{framework}")
    jobs.write_data(folder, names)
    for name in names:
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(jobs.recipe_of(name, folder, device)))
    if device == "cpu":
        jobs.prepare(device)
    job = Job("the jobs", WORLD_SIZE, run_jobs, (framework, device, folder, names))
    statuses = {name: [] for name in names}
    start_method = "fork" if device == "cpu" else "spawn"
    with local_ranks([job], device, SECONDS_OF_SILENCE, start_method) as ranks:
        for _, (name, status, seconds) in messages_of(ranks, SECONDS_OF_SILENCE):
            statuses[name].append(status)
            if len(statuses[name]) == WORLD_SIZE:
                (folder / f"{name}.ending").write_text(json.dumps([statuses[name], seconds]))


if __name__ == "__main__":
    _run_all(sys.argv[1], sys.argv[2], Path(sys.argv[3]), sys.argv[4:])
