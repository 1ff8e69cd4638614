"""Megatron-Bridge's own loops through `run`, on CPU ranks, against `enabled: false`."""

import pytest

from tests.support.nemo import bridge
from tests.support.nemo.runner import Launch

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800), pytest.mark.xdist_group("bridge")]

# Each job with its reference. Fine-tuning starts from the first job's checkpoint.
PAIRS = {
    "pretrain-balanced-saving": "pretrain-off-saving",
    "pretrain-balanced+pretrain-off-saving": "pretrain-off-saving",
    "finetune-balanced-saving": "finetune-off",
    "finetune-balanced+finetune-balanced-saving": "finetune-off",
    "finetune-zigzag": "finetune-off",
    "finetune-interleaved-balanced": "finetune-interleaved-off",
    "finetune-in_batch-balanced": "finetune-in_batch-off",
}


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    names = dict.fromkeys(name for pair in PAIRS.items() for name in pair)
    return Launch(bridge, "cpu", tmp_path_factory.mktemp("bridge"), names, bridge.libraries())


@pytest.mark.parametrize("name", PAIRS)
def test_a_job_trains_as_without_the_switch(launch, name):
    errors = launch.errors(name, PAIRS[name])
    assert all(error < 1e-4 for error in errors.values()), errors


def test_only_jobs_with_the_switch_report_a_swap(launch):
    assert launch.log.count("rank 0 swapped 2 of its 2 attention layers") == len(PAIRS)
