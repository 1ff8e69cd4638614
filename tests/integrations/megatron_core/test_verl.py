"""verl's real worker and engine on CPU ranks, and on Ray. Importing verl alone takes 15 seconds."""

import functools
import json
import re
import subprocess
import sys

import pytest

from tests.support.megatron_core.releases import ROOT, environment
from tests.support.megatron_core.runner import WORLD_SIZE, check_names
from tests.support.verl_engine.packages import folders

SECONDS = 1500
pytestmark = [pytest.mark.long, pytest.mark.xdist_group("verl"), pytest.mark.timeout(SECONDS + 300)]

CHECKS = [*check_names("verl_refusal_checks"), *check_names("verl_checks")]


def run(module, *arguments, more=()):
    command, variables = [sys.executable, "-m", module, *arguments], environment(*folders(), *more)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=variables, **pipes) as process:
        try:
            output = process.communicate(timeout=SECONDS)
        except subprocess.TimeoutExpired:  # The checks before the one that hung still count.
            process.kill()
            output = process.communicate()
    return subprocess.CompletedProcess(command, process.returncode, *output)


@functools.cache
def outcomes_in(session):
    """One launch serves all the checks that this session has selected."""
    names = [x.callspec.params["name"] for x in session.items if x.function is test_in_verl]
    done = run("tests.support.megatron_core.runner", *names)
    lines = [line for line in done.stdout.splitlines() if line.startswith('{"check"')]
    return [json.loads(line) for line in lines], done.stderr


@pytest.mark.parametrize("name", CHECKS)
def test_in_verl(request, name):
    outcomes, stderr = outcomes_in(request.session)
    failures = [x["failure"] or x["skipped"] for x in outcomes if x["check"] == name]
    for failure in filter(None, failures):
        pytest.fail(failure, pytrace=False)
    assert len(failures) == WORLD_SIZE, stderr[-3000:]


def test_rays_workers_get_the_switch_from_the_jobs_config(tmp_path):
    section = r'\[project\.entry-points\."(verl\.plugins)"\]\n(\w+) = "(.*)"'
    group, name, module = re.search(section, (ROOT / "pyproject.toml").read_text()).groups()
    installed = tmp_path / "te_cp_attention-0.dist-info"  # what pip would write
    installed.mkdir()
    (installed / "METADATA").write_text("Name: te-cp-attention\nVersion: 0\n")
    (installed / "entry_points.txt").write_text(f"[{group}]\n{name} = {module}\n")
    block = re.findall(r"\+cp_attention\.\w+=\w+", (ROOT / "docs/verl.md").read_text())[:2]
    done = run("tests.support.verl_engine.ray_job", *block, more=[tmp_path])
    assert done.returncode == 0, done.stderr[-3000:]
    assert f"layouts: {[['balanced'] * 4] * 2}" in done.stdout
    assert "sharing: 2.4" in done.stdout


def test_the_benchmark_runs():
    sizes = "--hidden", "128", "--vocabulary", "64", "--prompt", "64", "--answer", "8"
    done = run("benchmarks.verl_step", *sizes, "--layers", "1", "--steps", "1")
    assert done.returncode == 0, done.stderr[-3000:]
    assert "nothing to share" in done.stdout
