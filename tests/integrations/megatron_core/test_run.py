"""`run` and `enable` as whole processes: arguments, exit statuses, and the workers they reach."""

import logging
import os
import re
import shlex
import subprocess
import sys

import pytest
import torch

from te_cp_attention.integrations.megatron import disable, enable, inventory
from te_cp_attention.tools.main import main
from tests.support.megatron_core.releases import ROOT, environment, small_packages
from tests.support.snippets import snippet

SWAPPED = "rank 0 swapped 2 of its 2 attention layers"

LIGHTNING = """
import lightning, torch
from examples import plain_gpt

class Model(lightning.LightningModule):
    def configure_model(self):
        plain_gpt.parallel_state.initialize_model_parallel(context_parallel_size=2)
        self.gpt = plain_gpt.build_model(torch.float32)  # refused on a rank without the switch
    def training_step(self, _):
        return plain_gpt.forward_step(plain_gpt.batches(0, packed=False), self.gpt)[0].mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

options = dict(barebones=True, use_distributed_sampler=False, max_steps=1)
lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", **options).fit(Model(), [0])
"""

LAUNCHER = """
import subprocess, sys
from te_cp_attention.integrations.megatron import enable
enable({"backend": "sdpa"})
subprocess.run([sys.executable, *sys.argv[1:]], check=True)
"""


def python(*arguments, variables=None, cwd=ROOT):
    command = [sys.executable, *map(str, arguments)]
    variables = variables or environment()
    return subprocess.run(
        command, cwd=cwd, env=variables, capture_output=True, text=True, timeout=240
    )


@pytest.fixture
def run_here(tmp_path, monkeypatch):
    """`run` in this process, for scripts that never import Megatron."""
    monkeypatch.setattr(sys, "argv", sys.argv)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)

    def run(source, *arguments, enabled=False):
        (tmp_path / "cp.yaml").write_text(f"cp_attention: {{enabled: {enabled}}}")
        (tmp_path / "script.py").write_text(source)
        return main(["run", "--config", "cp.yaml", "script.py", *arguments])

    return run


def test_the_script_runs_as_main_with_its_own_arguments(run_here, tmp_path, capsys):
    arguments = ["--config", "other.yaml", "-m", "--", "--help", "a b"]
    source = "import sys; print([__name__, __file__, sys.path[0], sys.argv[1:]])"
    assert run_here(source, *arguments) == 0
    expected = ["__main__", str(tmp_path / "script.py"), str(tmp_path), arguments]
    assert capsys.readouterr() == (f"{expected}\n", "")


@pytest.mark.parametrize("source", ["pass", "raise SystemExit(0)"])
def test_a_script_that_builds_no_model_fails(run_here, capsys, source):
    assert run_here(source, enabled=True) == 2
    assert "no Megatron-Core model was built" in capsys.readouterr().err


def test_a_scripts_own_failure_is_passed_on(run_here):
    with pytest.raises(SystemExit, match="7"):
        run_here("raise SystemExit(7)", enabled=True)
    with pytest.raises(ZeroDivisionError):
        run_here("1 / 0", enabled=True)


def test_bad_input_is_explained_before_the_script_starts(run_here, capsys):
    assert run_here("1 / 0", enabled="ture") == 2
    assert "cp.yaml:1: cp_attention.enabled cannot be 'ture'" in capsys.readouterr().err
    assert main(["run", "--config", "cp.yaml", "absent.py"]) == 2
    assert "'absent.py' does not exist" in capsys.readouterr().err


def test_a_child_without_megatron_stays_light_and_keeps_its_sitecustomize(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("OWNER = 'the user'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    enable({})
    try:
        source = "import sys, sitecustomize; print(sitecustomize.OWNER, 'torch' in sys.modules)"
        child = python("-c", source, variables=dict(os.environ))
    finally:
        disable()
    assert (child.stdout, child.stderr, child.returncode) == ("the user False\n", "", 0)
    assert os.environ["PYTHONPATH"] == str(tmp_path)


def test_enable_fails_at_exit_if_neither_the_launcher_nor_a_worker_built_a_model():
    done = python("-c", LAUNCHER, "-c", "print('idle')")
    assert (done.returncode, done.stdout) == (2, "idle\n")
    assert "no Megatron-Core model was built" in done.stderr


@pytest.mark.long
def test_a_launcher_may_leave_the_model_to_a_worker():
    rank = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    worker = (
        "from examples.plain_gpt import *; start_ranks(1, 1); build_model(torch.float32);"
        "dist.destroy_process_group()"
    )
    done = python("-c", LAUNCHER, "-c", worker, variables=environment() | rank)
    assert done.returncode == 0, done.stderr
    assert SWAPPED in done.stderr and "backend=sdpa" in done.stderr  # though it ran no forward


def test_the_documented_command_trains():
    program, *arguments = shlex.split(snippet("megatron.md", "plain_gpt").replace("\\\n", ""))
    assert program == "torchrun"
    done = python("-m", "torch.distributed.run", *arguments)
    assert done.returncode == 0, done.stderr
    report, first_step = snippet("megatron.md", SWAPPED).splitlines()
    assert done.stderr.count(report) == 1
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]
    assert losses[0] == pytest.approx(float(first_step.split()[-1]), abs=1e-3)
    assert losses[2] < losses[1] < losses[0]


@pytest.mark.long
def test_the_switch_reaches_the_worker_that_lightning_starts(tmp_path):
    (tmp_path / "train.py").write_text(LIGHTNING)
    command = ["-m", "te_cp_attention", "run", f"--config={ROOT}/configs/gpt.yaml", "train.py"]
    done = python(*command, variables=environment(small_packages()), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert SWAPPED in done.stderr


def test_a_missing_module_is_one_line(capsys):
    assert main(["run", f"--config={ROOT}/configs/gpt.yaml", "-m", "no_such_module"]) == 2
    assert "no module 'no_such_module'" in capsys.readouterr().err


def test_the_report_is_printed_when_every_handler_would_drop_it(capsys, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "te_cp_attention")
    monkeypatch.setattr(logging.root, "handlers", [logging.Handler(logging.WARNING)])
    inventory.announce("swapped")
    assert capsys.readouterr().err == "te-cp-attention: swapped\n"


def test_a_stage_that_passed_with_the_others_is_not_judged_alone_at_exit(monkeypatch):
    store = torch.distributed.HashStore()
    monkeypatch.setattr(torch.distributed.distributed_c10d, "_get_default_store", lambda: store)
    stages = {"name": "model", "pipelined": True, "pipeline_ranks": [0, 1]}
    inventory.Inventory(**stages, swapped=["ours"]).require_a_swap(in_forward=True)
    last = inventory.Inventory(**stages, kept=["Subclass"], rank=1)
    with pytest.raises(inventory.SwitchError):
        last.require_a_swap(in_forward=False)
    last.require_a_swap(in_forward=True)
    last.require_a_swap(in_forward=False)


@pytest.mark.long
def test_run_ends_a_script_that_slices_zigzag_under_another_layout():
    command = ["-m", "te_cp_attention", "run", "--config=configs/gpt_balanced.yaml"]
    command += ["-m", "examples.plain_gpt", "--cp=2", "--packed"]
    done = python("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", *command)
    assert "te-cp-attention: cp_attention.layout is balanced, but this batch" in done.stderr
    assert re.search(r"exitcode *: 2 ", done.stderr) and "loss" not in done.stdout
