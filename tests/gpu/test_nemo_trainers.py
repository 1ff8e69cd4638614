"""Bridge's loops and Automodel's recipe on NCCL ranks in bf16, against TE's own CP."""

from importlib.util import find_spec

import pytest

from tests.support.nemo import automodel, bridge
from tests.support.nemo.runner import Launch

pytestmark = pytest.mark.fused

BOUNDS = {"loss": 1e-2, "gradient": 5e-2, "gradients": 0.1}  # relative, by a result's first word
EXPERTS = "qwen3_moe-experts-pipeline"
# Each job with its reference. Bridge's fine-tuning starts from the first job's checkpoint.
BRIDGE = {
    "pretrain-balanced-saving": "pretrain-off",
    "pretrain-balanced+pretrain-balanced-saving": "pretrain-off",
    "finetune-balanced-saving": "finetune-off",
    "finetune-balanced+finetune-balanced-saving": "finetune-off",
}
AUTOMODEL = {
    "llama-balanced-saving": "llama-off",
    "llama-balanced+llama-balanced-saving": "llama-off",
    f"{EXPERTS}-balanced-saving": f"{EXPERTS}-off",
    f"{EXPERTS}-balanced+{EXPERTS}-balanced-saving": f"{EXPERTS}-off",
}


def _launch(jobs, library, pairs, folders):
    for name in "transformer_engine", library.partition(".")[0], library:
        if find_spec(name) is None:
            pytest.skip(f"needs {name}")
    return Launch(jobs, "cuda", folders.mktemp(library), dict.fromkeys([*pairs, *pairs.values()]))


@pytest.fixture(scope="module")
def bridge_jobs(tmp_path_factory):
    return _launch(bridge, "megatron.bridge", BRIDGE, tmp_path_factory)


@pytest.fixture(scope="module")
def automodel_jobs(tmp_path_factory):
    return _launch(automodel, "nemo_automodel", AUTOMODEL, tmp_path_factory)


def _assert_close(launch, name, reference):
    errors = launch.errors(name, reference)
    assert all(error < BOUNDS[key.split()[0]] for key, error in errors.items()), errors


@pytest.mark.xdist_group("bridge")
@pytest.mark.parametrize("name", BRIDGE)
def test_bridge_trains_as_with_te(bridge_jobs, name):
    _assert_close(bridge_jobs, name, BRIDGE[name])


@pytest.mark.xdist_group("automodel")
@pytest.mark.parametrize("name", AUTOMODEL)
def test_automodel_trains_as_with_te(automodel_jobs, name):
    _assert_close(automodel_jobs, name, AUTOMODEL[name])
