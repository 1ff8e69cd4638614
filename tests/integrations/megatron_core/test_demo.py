"""The demo trains, fails when it should, and leaves no process behind."""

import math
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

from examples.recipe import Recipe, read_recipe
from examples.text import draw_microbatches, read_text
from examples.train_gpt import StepResult, report
from te_cp_attention.config import Config, ConfigError
from te_cp_attention.tools.ranks import Job
from tests.support.megatron_core.releases import ROOT, environment, wheel

GPT, LLAMA = ROOT / "configs" / "gpt.yaml", ROOT / "configs" / "llama_packed_flash.yaml"
DEMO = [sys.executable, "-m", "examples.train_gpt"]


@pytest.mark.fused
def test_the_demo_matches_stock_megatron(target):
    device, backend = target.device, target.backend
    config = LLAMA if backend == "flash" else GPT
    options = [f"--config={config}", "--steps=2", f"--device={device}", f"--backend={backend}"]
    done = subprocess.run(DEMO + options, cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    first, second = map(float, re.findall(r"^step .* loss (\S+)", done.stdout, re.MULTILINE))
    assert second < first
    assert "CP=2 x pipeline=2 x interleaved=2, recompute full" in done.stdout
    backends = set(re.findall(r"runs on (\w+)", done.stdout))
    assert backends and (backend == "auto" or backends == {backend})


@pytest.mark.long
@pytest.mark.fused
def test_the_demo_matches_stock_megatron_in_the_balanced_layout(target):
    options = ["--config=configs/gpt_balanced.yaml", "--steps=2", f"--device={target.device}"]
    done = subprocess.run(DEMO + options, cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "layout=balanced" in done.stdout


@pytest.mark.long
def test_the_hybrid_demo_matches_stock_megatron():
    options = ["--config=configs/hybrid.yaml", "--steps=2", "--device=cpu"]
    how = {"cwd": ROOT, "env": environment(wheel("megatron-core", "0.21.0")), "timeout": 400}
    done = subprocess.run(DEMO + options, capture_output=True, text=True, **how)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "runs through convolve and recur: 2 x GatedDeltaNet" in done.stdout


@pytest.mark.long
@pytest.mark.fused
def test_a_shared_prompt_gives_the_gradients_of_the_repeated_one(target):
    options = ["--prompt=65", "--answers=3", "--answer=16", f"--device={target.device}"]
    command = [sys.executable, "-m", "examples.shared_prompt", *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0 and "PASS" in done.stdout, done.stdout + done.stderr


def is_running(pid):
    try:
        return "State:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.fixture
def endless_demo(tmp_path):
    """A tiny run on the user's text, past its first step, and the ids of its ranks."""
    if sys.platform != "linux":
        pytest.skip("watches forked CPU ranks through /proc")
    model = {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 2}
    recipe = {
        "cp_attention": {},
        "model": model | {"context_parallel_size": 2},
        "training": {"steps": 10**6, "seq_length": 16, "packed": True},
    }
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(recipe))
    (tmp_path / "text").write_text("Un été.\n\n二つの言葉\n\n" * 9, encoding="utf-8")
    options = [f"--config={tmp_path}/run.yaml", f"--text={tmp_path}/text", "--device=cpu"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(DEMO + options, cwd=ROOT, **pipes) as demo:
        try:
            assert any(line.startswith("step") for line in demo.stdout), demo.stderr.read()
            parent = f"PPid:\t{demo.pid}\n"
            ranks = sorted(pid for pid, status in statuses() if parent in status)
            assert len(ranks) == 3
            yield demo, ranks
        finally:
            demo.kill()


def statuses():
    for path in Path("/proc").glob("[0-9]*/status"):
        try:
            yield int(path.parent.name), path.read_text()
        except OSError:  # the process has just ended
            continue


def test_a_killed_rank_ends_the_run(endless_demo):
    demo, ranks = endless_demo
    os.kill(ranks[0], signal.SIGKILL)
    _, errors = demo.communicate(timeout=120)
    assert demo.returncode == 2
    assert re.search(r"error: rank \d of the \w+ run died with SIGKILL", errors)
    assert not any(map(is_running, ranks))


@pytest.mark.timeout(120)
@pytest.mark.long
def test_ranks_do_not_outlive_a_killed_demo(endless_demo):
    demo, ranks = endless_demo
    demo.kill()
    while any(map(is_running, ranks)):
        time.sleep(0.05)


@pytest.mark.parametrize(("loss", "passes"), [(3.00005, True), (3.0002, False), (math.nan, False)])
def test_the_verdict_holds_every_step_to_the_bound(loss, passes, capsys):
    parallel, stock = Job("parallel", 2, None), Job("stock", 1, None)
    messages = []
    for step, value in enumerate((3.0, loss, 3.0), 1):
        messages += [(parallel, StepResult(step, value * n, n)) for n in (0, 10)]
        messages += [(stock, StepResult(step, 30.0, 10))]
    assert report(messages, [parallel, stock], steps=3, bound=1e-4) == passes
    assert ("PASS" if passes else "FAIL") in capsys.readouterr().out


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("steps: 16", "step: 16", "Did you mean 'steps'"),
        ("steps: 16", "steps: 0", "steps=0 must be a positive int"),
        ("seq_length: 256", "seq_length: 254", "seq_length=254 must be a multiple"),
        ("packed: false", "packed: true", "micro_batch_size=2 must be 1"),
        ("enabled: true", "layout: balanced", "only with packed: true"),
        (
            "context_parallel_size: 2",
            "experimental_attention_variant: gdn",
            "gated-delta layers only with context_parallel_size above 1",
        ),
        ("training:", "trainer:", "Did you mean 'training'"),
    ],
)
def test_a_bad_recipe_is_explained(tmp_path, old, new, message):
    (tmp_path / "run.yaml").write_text(GPT.read_text().replace(old, new))
    with pytest.raises(ConfigError, match=f"run.yaml: .*{message}"):
        read_recipe(tmp_path / "run.yaml")


def test_a_short_text_is_refused(tmp_path):
    (tmp_path / "text").write_text("short")
    with pytest.raises(ValueError, match="has 5 bytes"):
        read_text(tmp_path / "text", 256)


def test_packs_hold_several_documents_and_fit_once_padded():
    llama = read_recipe(LLAMA)
    text = read_text(None, llama.seq_length)
    for recipe in (llama, Recipe(Config(), {"context_parallel_size": 3}, 1, 600, packed=True)):
        packs = [pack for step in range(20) for pack in draw_microbatches(text, recipe, step)]
        assert max(map(len, packs)) > 2
        for pack in packs:
            multiple = 2 * recipe.cp_size
            padded = sum(math.ceil((len(document) - 1) / multiple) * multiple for document in pack)
            assert 0 < padded <= recipe.seq_length
