"""The documented command, under a real torchrun, on a small random model."""

import json
import os
import shlex
import subprocess
import sys

import pytest
import torch

from tests.support.snippets import DOCS, snippet
from tests.support.trainers import QUIET, Script, model_of

ROOT, STEPS = DOCS.parent, 4
# NCCL refuses two ranks on one GPU, unless each claims to be on a host of its own.
SHARING = 'NCCL_HOSTID=rank$RANK NCCL_IB_DISABLE=1 NCCL_SOCKET_IFNAME=lo LOCAL_RANK=0 exec "$@"'


def save_small_model(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["<pad>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    letters = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    letters.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=letters, pad_token="<pad>", eos_token="<end>"
    )
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": len(words), "head_dim": 64, "initializer_range": 0.1}
    model_of(Script(model=sizes)).save_pretrained(folder)


def losses_of(command, folder, device):
    variables = os.environ | QUIET | {"OMP_NUM_THREADS": "1"}
    variables["PYTHONPATH"] = os.pathsep.join([str(ROOT), *sys.path[1:]])
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    variables["CUDA_VISIBLE_DEVICES"] = visible if device == "cuda" else ""
    command = [sys.executable, *map(str, [*command, "--save", folder])]
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    history = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    return torch.tensor([line["loss"] for line in history if "loss" in line]), done.stderr


def test_the_documented_command_follows_the_script_on_its_own(target, tmp_path):
    from transformers import AutoModelForCausalLM

    save_small_model(tmp_path / "small")
    (tmp_path / "text").write_text((ROOT / "LICENSE").read_text())
    options = ["--model", tmp_path / "small", "--text", tmp_path / "text"]
    options += ["--steps", STEPS, "--tokens", 250]
    words = shlex.split(snippet("hugging-face.md", "finetune_trl.py --save").replace("\\\n", ""))
    assert words[:3] == ["torchrun", "--nproc-per-node", "2"] and words[-2] == "--save"
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=localhost",
        *words[1:3],
    ]
    if target.device == "cuda":
        launcher += ["--no-python", "sh", "-c", SHARING, "sh", sys.executable]
    ours, errors = losses_of([*launcher, *words[3:-2], *options], tmp_path / "cp", target.device)
    stock, _ = losses_of([words[-3], *options], tmp_path / "alone", target.device)
    print(f"CP=2 {ours.tolist()}, one process {stock.tolist()}")

    assert errors.count("rank 0 swapped 2 attention layers") == 1 and "cp_size=2" in errors
    assert len(stock) == STEPS
    assert ours.tolist() == pytest.approx(
        stock.tolist(), rel=1e-5 if target.device == "cpu" else 1e-2
    )
    assert (
        AutoModelForCausalLM.from_pretrained(tmp_path / "cp").config._attn_implementation == "sdpa"
    )
