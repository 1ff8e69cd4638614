"""DPO in bf16 on NCCL ranks, with and without shared prefixes, against one process in fp32."""

from dataclasses import replace

import pytest

from tests.support.preferences import SHARING, preferring, watched_run
from tests.support.ranks import Pool
from tests.support.trainers import stock_run

SIZES = {"hidden_size": 128, "head_dim": 64, "initializer_range": 0.05}
# Only a second step would show a weight that FSDP has left stale.
ARGS = {"max_steps": 2, "gradient_checkpointing": True, "max_grad_norm": 0}
SCRIPT = preferring("DPO", model=SIZES, args=ARGS, actions=("train",))


def worst_error(seen, exact):
    steps = zip(seen["gradients"], exact["gradients"], strict=True)
    return max(
        ((ours[n] - x).norm() / x.norm()).item() for ours, one in steps for n, x in one.items()
    )


def test_gradients_are_as_close_as_those_of_one_process(target):
    pytest.importorskip("trl")
    script, device = SCRIPT.with_args(bf16=True), target.device
    shared, two = replace(script, block=SHARING), Pool(2, device, timeout=240)
    try:
        runs = [two.run(2, watched_run, each, 1, device)[0] for each in (script, shared)]
    finally:
        two.close()
    runs.append(watched_run(None, shared, 1, device))
    assert [calls for _, calls, _ in runs] == [{(2, False)}, {(2, True)}, {(1, True)}]
    exact = stock_run(SCRIPT)
    rounding = worst_error(stock_run(script, device), exact)
    for seen, calls, _ in runs:
        print(f"{calls}: {worst_error(seen, exact):.2%} from fp32, and stock TRL {rounding:.2%}")
        assert worst_error(seen, exact) < 3 * rounding
        assert seen["logs"][0]["loss"] == pytest.approx(exact["logs"][0]["loss"], rel=0.02)
