"""The trainers' switch reaches child processes, and a job that would miss it fails early."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

from te_cp_attention.config import ConfigError
from te_cp_attention.integrations import megatron, workers
from te_cp_attention.integrations.transformers import SwitchError, disable, enable
from te_cp_attention.tools.main import main
from tests.integrations.trainers.test_launch import losses_in, save_small_model
from tests.support import trainers
from tests.support.launches import ROOT
from tests.support.sweeps import long

RUN = "-m", "te_cp_attention", "run", "--config", ROOT / "configs/trl.yaml"
SWAPPED = "rank 0 swapped 2 attention layers"
TRAINER = """
from transformers import Trainer, TrainingArguments, LlamaConfig, LlamaForCausalLM
sizes = dict(vocab_size=8, hidden_size=16, intermediate_size=16, num_attention_heads=2)
model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **sizes))
Trainer(model, TrainingArguments("out", use_cpu=True, report_to="none"))
"""
OWN_LOOP = """
import torch
from transformers import GPT2Config, GPT2Model
model = GPT2Model(GPT2Config(n_layer=1, n_embd=8, n_head=2))
torch.optim.SGD(model.parameters()).step()
print("stepped")
"""
LAUNCHER = """
import subprocess, sys
from te_cp_attention.integrations.transformers import enable
enable({"backend": "sdpa"})
subprocess.run([sys.executable, "-c", sys.argv[1]], check=True)
"""


def python(folder, *arguments):
    variables = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "TMPDIR": str(folder)}
    variables |= {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path[1:]])}
    variables |= {"PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])}
    variables |= {"CUDA_VISIBLE_DEVICES": "", "HF_HOME": str(folder / "hub")}
    variables |= {"HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert not list(folder.glob("te-cp-attention-*"))
    return done


@pytest.fixture
def switch_off():
    yield
    disable()
    megatron.disable()


@pytest.mark.parametrize("start", ["subprocess.check_call(command)", long("os.execv(me, command)")])
def test_run_reaches_the_trainer_of_a_child(tmp_path, start):
    command = f"me = sys.executable; command = [me, '-c', {TRAINER!r}]"
    (tmp_path / "launcher.py").write_text(f"import os, subprocess, sys; {command}; {start}")
    done = python(tmp_path, *RUN, "launcher.py")
    assert done.returncode == 0 and SWAPPED in done.stderr, done.stderr


@pytest.mark.long
def test_a_child_may_import_trls_trainer_before_anything_else(tmp_path):
    pytest.importorskip("trl")
    child = "from trl import SFTTrainer; print(SFTTrainer.__init__.__code__.co_filename)"
    assert "te_cp_attention" in python(tmp_path, "-c", LAUNCHER, child).stdout


@pytest.mark.long
def test_enable_reaches_the_trainer_of_a_child_with_its_settings(tmp_path):
    done = python(tmp_path, "-c", LAUNCHER, TRAINER)
    assert done.returncode == 0 and "te_cp(backend=sdpa" in done.stderr, done.stderr


@pytest.mark.long
def test_a_child_with_a_loop_of_its_own_fails_before_its_first_step(tmp_path):
    done = python(tmp_path, "-c", LAUNCHER, OWN_LOOP)
    assert done.returncode and "SGD is about to train GPT2Model" in done.stderr
    assert "stepped" not in done.stdout


def test_a_trainer_built_too_early_fails_before_its_first_step():
    script = trainers.Script()
    with trainers.process_for(script, switched=False) as folder:
        trainer = trainers.build(script, folder, {}, 1, 1, "cpu")
        before = [each.clone() for each in trainer.model.parameters()]
        enable({})
        torch.optim.SGD(torch.nn.Linear(2, 2).parameters()).step()  # Other models may train.
        with pytest.raises(SwitchError, match="about to train LlamaForCausalLM"):
            trainer.train()
    assert all(map(torch.equal, before, trainer.model.parameters()))


def test_each_switch_is_handed_down_until_it_is_turned_off(switch_off):
    before = dict(os.environ)
    enable({"backend": "sdpa"})
    assert workers.inherited(workers.MEGATRON) is None
    with pytest.raises(ConfigError, match="already on"):
        megatron.enable({"backend": "flash"})
    megatron.enable({"backend": "sdpa"})
    disable()
    assert json.loads(os.environ[workers.VARIABLE])[1] == [workers.MEGATRON]
    megatron.disable()
    assert workers.VARIABLE not in os.environ
    assert os.environ.get("PYTHONPATH") == before.get("PYTHONPATH")


@pytest.mark.parametrize(("shebang", "status"), [("#!/usr/bin/env python", 0), ("#!/bin/sh", 2)])
def test_run_finds_a_python_program_on_the_path(tmp_path, monkeypatch, capsys, shebang, status):
    (tmp_path / "cp.yaml").write_text("cp_attention: {enabled: false}")
    (tmp_path / "launch-it").write_text(f"{shebang}\nimport sys; print(sys.argv[1:])")
    (tmp_path / "launch-it").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "argv", sys.argv)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main(["run", "--config", str(tmp_path / "cp.yaml"), "launch-it", "sft"]) == status
    out, errors = capsys.readouterr()
    assert "no Python script" in errors if status else out == "['sft']\n"


def sft_options(folder, name):
    options = "--model_name_or_path", folder / "small", "--dataset_name", folder / "data"
    options += "--output_dir", folder / name, "--max_steps", 3, "--logging_steps", 1
    options += "--use_cpu", "--bf16", "false", "--report_to", "none", "--learning_rate", 0.01
    return *options, "--per_device_train_batch_size", 2, "--save_steps", 3


@pytest.mark.long
def test_trls_and_accelerates_own_commands_train_with_our_attention(tmp_path):
    script = Path(pytest.importorskip("trl").__file__).parent / "scripts/sft.py"
    save_small_model(tmp_path / "small")
    lines = [line for line in (ROOT / "LICENSE").read_text().splitlines() if line.strip()][:16]
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.jsonl").write_text("\n".join(json.dumps({"text": x}) for x in lines))
    commands = {
        "alone": [script],
        "trl": [*RUN, "trl", "sft"],
        "accelerate": [*RUN, "accelerate", "launch", "--cpu", "--num_processes", 1, script],
    }
    losses = {}
    for name, command in commands.items():
        done = python(tmp_path, *command, *sft_options(tmp_path, name))
        assert done.returncode == 0, done.stderr[-4000:]
        assert (SWAPPED in done.stderr) == (name != "alone")
        losses[name] = losses_in(tmp_path / name / "checkpoint-3")
    assert len(losses["alone"]) == 3
    for found in losses.values():
        assert found == pytest.approx(losses["alone"], rel=1e-4)
