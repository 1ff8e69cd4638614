"""cuDNN's interval-mask kernel, chosen as in training and judged by the fp64 oracle."""

import pytest
import torch

from te_cp_attention import Mask, attend
from te_cp_attention.adapters import cudnn_intervals
from te_cp_attention.backends.intervals import CUDNN_INTERVALS, SWITCH
from te_cp_attention.backends.selection import record_kernels
from tests.support.cases import case_for, check_alone, check_on, forget_kernels
from tests.support.patterns import KINDS, named
from tests.support.tasks import assert_right, on_rank, task_for

pytestmark = pytest.mark.fused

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


@pytest.mark.parametrize("layout", ["zigzag", "contiguous", "balanced"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_mask_is_exact(threads, target, kind, layout):
    task = task_for(*named(kind, target.stretch), layout, 4, extras="sinks")
    with record_kernels() as kernels:
        for comm_type in "p2p", "all_gather", "a2a":
            assert_right(threads.run(4, on_rank, task, target, comm_type), task, target)
    assert set(kernels) == {CUDNN_INTERVALS.name}


def test_by_default_spans_and_their_band_take_one_call_in_each_pass(target, monkeypatch):
    monkeypatch.delenv(SWITCH)
    task = task_for(*named("spans in a window", target.stretch), "zigzag", 1)
    with record_kernels() as kernels:
        assert_right([on_rank(None, task, target, "auto")], task, target)
    assert kernels == 2 * [CUDNN_INTERVALS.name]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("faulty", range(4), ids=["q", "k", "v", "dout"])
def test_a_fault_stays_inside_its_document(target, monkeypatch, faulty, value):
    """Unless they were moved apart, the middle document would share a block with both others."""
    monkeypatch.delenv(SWITCH)
    mask, middle = Mask.documents([0, 200, 470, 700], spans=[(8, 90), (300, 400)]), slice(200, 470)
    clean = [torch.randn(700, n, 128, device="cuda", dtype=target.dtype) for n in (4, 2, 2, 4)]
    spoilt = [x.clone() for x in clean]
    spoilt[faulty][middle] = value

    def results(*tensors):
        *qkv, dout = (x.detach().requires_grad_() for x in tensors)
        out = attend(*qkv, mask)
        return out, *torch.autograd.grad(out, qkv, dout)

    with record_kernels() as kernels:
        found, wanted = results(*spoilt), results(*clean)
    assert set(kernels) == {CUDNN_INTERVALS.name} and not found[1][middle].isfinite().all()
    for x, y in zip(found, wanted, strict=True):
        for others in slice(0, 200), slice(470, 700):
            torch.testing.assert_close(x[others], y[others], atol=0.03, rtol=0.02)
