"""Report the checks that `runner.py` runs inside real Megatron ranks."""

import json
import os
import subprocess
import sys

import pytest

from tests.megatron_core.conftest import NEWEST, ROOT
from tests.megatron_core.runner import WORLD_SIZE, check_names


@pytest.fixture(scope="session")
def run(megatron_environment):
    return subprocess.run(
        [sys.executable, "-m", "tests.megatron_core.runner"],
        cwd=ROOT,
        env=megatron_environment,
        capture_output=True,
        text=True,
        timeout=500,
    )


@pytest.mark.parametrize("name", check_names())
def test_in_megatron(run, megatron_environment, name):
    lines = [json.loads(line) for line in run.stdout.splitlines() if line.startswith('{"check"')]
    outcomes = [outcome for outcome in lines if outcome["check"] == name]
    for outcome in outcomes:
        if outcome["failure"]:
            pytest.fail(outcome["failure"], pytrace=False)
    assert len(outcomes) == WORLD_SIZE, run.stderr[-3000:]
    if megatron_environment.get("PYTHONPATH") != os.environ.get("PYTHONPATH"):
        assert outcomes[0]["version"].startswith(NEWEST)
        assert not outcomes[0]["skipped"]
    if outcomes[0]["skipped"]:
        pytest.skip(outcomes[0]["skipped"])


def test_importing_the_integration_leaves_megatron_and_torch_alone():
    program = (
        "import sys, torch\n"
        "owners = (torch, torch.cuda, torch.Tensor)\n"
        "before = [dict(vars(owner)) for owner in owners]\n"
        "import te_cp_attention.integrations.megatron\n"
        "assert 'megatron' not in sys.modules\n"
        "for owner, old in zip(owners, before):\n"
        "    for name in filter(lambda name: name[0] != '_' and callable(old[name]), old):\n"
        "        assert vars(owner)[name] is old[name], name\n"
    )
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True, timeout=120)
