"""cuDNN's interval-mask kernel, chosen as in training and judged by the fp64 oracle."""

import pytest

from te_cp_attention.adapters import cudnn_intervals
from te_cp_attention.backends.intervals import CUDNN_INTERVALS, SWITCH
from tests.support.cases import case_for, check_alone, check_on, forget_kernels

# Documents share blocks, one is long enough to be cut, and one is followed by padding.
PACK = (0, 1, 1), (0, 101, 101), (0, 13, 13), (0, 31, 37), (0, 1, 1), (0, 35, 35)


@pytest.fixture(autouse=True)
def switched_on(monkeypatch):
    if missing := cudnn_intervals.why_unavailable():
        pytest.skip(missing)
    monkeypatch.setenv(SWITCH, "1")
    forget_kernels()
    yield
    forget_kernels()


@pytest.mark.parametrize(
    "options",
    [
        {"mask": "causal"},
        {"mask": "no_mask", "strides": "fused"},
        {"mask": "causal", "window": (20, 0), "softmax": "learnable"},
    ],
    ids=["causal", "unmasked views", "window with sinks"],
)
def test_a_pack_is_exact_alone_and_in_the_balanced_layout(threads, target, options):
    case = case_for("thd", queries=PACK, shards="balanced", **options)
    assert check_alone(case, target) == {CUDNN_INTERVALS.name}
    assert CUDNN_INTERVALS.name in check_on(threads, case, target, "all_gather")
