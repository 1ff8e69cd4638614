"""An unmodified script with TE's layers, under CP=2 x pipeline=2, with the switch on and off."""

import importlib.util
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest
import torch

from tests.support.megatron_core.releases import ROOT

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("transformer_engine"), reason="needs TE"),
    pytest.mark.fused,
    pytest.mark.xdist_group("crossing"),  # Every test reads the same two launches.
]

# In bf16 on a CPU, the dense case differs from Megatron's local attention by 7e-4 and 3e-2.
LOSS_BOUND, GRADIENT_BOUND = 1e-2, 6e-2
SECONDS_ALLOWED = float(os.environ.get("TE_CP_TEST_SECONDS", "300"))


def start_job(folder, name, other, cp_size, cases, cleanup):
    """With the variables that torchrun sets, and without the time that it takes to start."""
    config = folder / f"{name}.yaml"
    config.write_text(f"cp_attention:\n  enabled: {name}\n")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    world = 2 * cp_size
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    variables |= {"WORLD_SIZE": world, "LOCAL_WORLD_SIZE": world, "OMP_NUM_THREADS": 1}
    variables |= {"TORCHDYNAMO_DISABLE": 1, "NVTE_TORCH_COMPILE": 0, "PYTHONUNBUFFERED": 1}
    command = [sys.executable, "-m", "te_cp_attention", "run", f"--config={config}", "-m"]
    command += ["tests.support.megatron_core.crossing", str(folder), name, other]
    command += [str(cp_size), *cases]
    for rank in range(world):
        own = {k: str(v) for k, v in (variables | {"RANK": rank, "LOCAL_RANK": rank}).items()}
        with (folder / f"{name}{rank}.log").open("w") as log:
            process = subprocess.Popen(
                command, cwd=ROOT, env=os.environ | own, stdout=log, stderr=log
            )
        cleanup.enter_context(process)
        cleanup.callback(process.kill)
        yield process


def run_jobs(folder, cases):
    """Until all ranks end, or one fails and the other job has had time to record its part."""
    with ExitStack() as cleanup:
        ranks = [*start_job(folder, "on", "off", 2, cases, cleanup)]
        ranks += start_job(folder, "off", "on", 2, cases, cleanup)
        deadline = time.monotonic() + SECONDS_ALLOWED
        while None in (statuses := [rank.poll() for rank in ranks]) and time.monotonic() < deadline:
            if any(statuses):
                deadline = min(deadline, time.monotonic() + 20)
            time.sleep(0.1)
    return statuses


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("crossing")
    return folder, run_jobs(folder, ["dense", "packed", "sinks"])


def logs(folder):
    return "\n".join(f"{p.name}: {p.read_text()[-1500:]}" for p in sorted(folder.glob("*.log")))


def stages(folder, name, case, kind):
    paths = [folder / f"{name}-{case}-{kind}-{stage}.pt" for stage in (0, 1)]
    if not all(path.exists() for path in paths):
        pytest.fail(f"the job '{name}' has not {kind} {case}", pytrace=False)
    return [torch.load(path) for path in paths]


def test_both_jobs_end_well_and_only_one_reports_a_swap(jobs):
    folder, statuses = jobs
    if set(statuses) != {0}:
        pytest.fail(f"exit statuses {statuses}\n{logs(folder)}", pytrace=False)
    report = "rank 0 swapped 1 of its 1 attention layers: 1 x TEDotProductAttention"
    assert report in (folder / "on0.log").read_text()
    assert "te-cp-attention" not in (folder / "off0.log").read_text()


@pytest.mark.parametrize("case", ["dense", "packed", "sinks"])
def test_training_matches(jobs, case):
    on, off = (stages(jobs[0], name, case, "trained") for name in ("on", "off"))
    for ours, theirs in zip(on, off, strict=True):
        errors = {
            name: float((ours["gradients"][name] - gradient).norm() / gradient.norm())
            for name, gradient in theirs["gradients"].items()
            # TE gives every CP rank the whole of this one, so the sum over the group doubles it.
            if not name.endswith("softmax_offset")
        }
        print(case, ours["losses"], theirs["losses"], "gradient error", max(errors.values()))
        assert (ours["attention"], theirs["attention"]) == (
            "CoreAttention",
            "TEDotProductAttention",
        )
        assert ours["losses"] == pytest.approx(theirs["losses"], abs=LOSS_BOUND)
        assert all(error < GRADIENT_BOUND for error in errors.values()), errors
        assert ours["losses"][-1] < ours["losses"][0] - 10 * LOSS_BOUND


@pytest.mark.parametrize("case", ["dense", "sinks"])
@pytest.mark.parametrize(("writer", "reader"), [("off", "on"), ("on", "off")])
def test_a_checkpoint_crosses(jobs, case, writer, reader):
    written = stages(jobs[0], writer, case, "trained")
    for source, loaded in zip(written, stages(jobs[0], reader, case, "loaded"), strict=True):
        print(case, writer, source["saved"]["loss"], reader, loaded["loss"])
        torch.testing.assert_close(loaded["weights"], source["saved"]["weights"], rtol=0, atol=0)
        assert loaded["loss"] == pytest.approx(source["saved"]["loss"], abs=LOSS_BOUND)
        assert any("softmax_offset" in name for name in loaded["weights"]) == (case == "sinks")
