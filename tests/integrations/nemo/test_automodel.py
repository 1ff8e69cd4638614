"""NeMo Automodel's own command through `run`, on CPU ranks, against `enabled: false`."""

import pytest

from tests.support.nemo import automodel
from tests.support.nemo.runner import Launch

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800), pytest.mark.xdist_group("automodel")]

EXPERTS = "qwen3_moe-experts-pipeline"
# Each job with its reference.
PAIRS = {
    "llama-balanced-saving": "llama-off",
    "llama-balanced+llama-balanced-saving": "llama-off",
    "llama-recompute-zigzag": "llama-off",
    "llama-contiguous": "llama-off",
    f"{EXPERTS}-balanced-saving": f"{EXPERTS}-off",
    f"{EXPERTS}-balanced+{EXPERTS}-balanced-saving": f"{EXPERTS}-off",
    "qwen3_moe-experts-dense-zigzag": "qwen3_moe-experts-dense-off",
    "qwen2-no_cp-balanced": "qwen2-no_cp-off",
    "qwen3-balanced": "qwen3-off",
    **{
        f"{kind}-experts-recompute-balanced": f"{kind}-experts-off"
        for kind in ("gpt_oss", "glm4_moe", "deepseek_v3")
    },
}
# These references shard the model otherwise. Under `enabled: false` a dense model in a pipeline
# drops a pack's offsets, and a dense batch takes torch's own CP, which needs a GPU.
REARRANGED = {
    "llama-tensors-balanced": "llama-off",
    "llama-pipeline-recompute-balanced": "llama-off",
    "llama-dense-balanced": "llama-dense-no_cp-off",
    "llama-dense-pipeline-zigzag": "llama-dense-no_cp-off",
}
REFUSALS = {
    "llama-sdpa-no_cp-zigzag": "has no attention of TransformerEngine's to swap",
    "llama-dealing": "the steps of NeMo Automodel are not dealt",
    "llama-overridden-zigzag": "the recipe and its overrides ask for Config(enabled=False",
    "llama-dense-contiguous": "Automodel cuts a dense batch in zigzag",
    "llama-dense-no_cp-zigzag": "attends to a dense batch through transformers",
    "qwen3_moe-balanced": "each rank would compute the router's loss from its own tokens",
    "qwen3_next-experts-balanced": "linear_attn is a ",
}


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    names = [name for pair in (PAIRS | REARRANGED).items() for name in pair]
    names = dict.fromkeys([*names, "llama-pipeline-off", *REFUSALS])
    folder = tmp_path_factory.mktemp("automodel")
    return Launch(automodel, "cpu", folder, names, automodel.libraries())


@pytest.mark.parametrize("name", PAIRS)
def test_a_job_trains_as_without_the_switch(launch, name):
    errors = launch.errors(name, PAIRS[name])
    assert all(error < 1e-4 for error in errors.values()), errors


@pytest.mark.parametrize("name", REARRANGED)
def test_a_dense_model_trains_as_in_another_arrangement(launch, name):
    """Its replicas divide the validation set differently."""
    found, expected = launch.logged(name), launch.logged(REARRANGED[name])
    del found["loss in validation"], expected["loss in validation"]
    assert found == pytest.approx(expected, rel=1e-4)


def test_the_gradients_show_documents_that_see_each_other(launch):
    errors = launch.errors("llama-pipeline-off", "llama-pipeline-recompute-balanced")
    assert errors["gradients"] > 0.3


@pytest.mark.parametrize("name", REFUSALS)
def test_what_cannot_be_served_is_refused_on_every_rank(launch, name):
    launch.require_status(name, 2)
    assert REFUSALS[name] in launch.log
