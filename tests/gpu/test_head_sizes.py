"""Every pair of head sizes, and those that a cuDNN release gets wrong."""

from contextlib import nullcontext
from itertools import product

import pytest

from te_cp_attention.adapters import cudnn
from te_cp_attention.backends import cudnn_limits, trial
from tests.support.cases import (
    assemble,
    assert_matches,
    case_for,
    forget_kernels,
)
from tests.unit.test_trial import run

UNEVEN_PACK = ((0, 300, 304), (0, 8, 8), (0, 700, 704))


@pytest.mark.fused
@pytest.mark.parametrize("dims", [(256, 128), (224, 96)], ids=str)
@pytest.mark.parametrize("in_table", [True, False], ids=["table", "trial alone"])
def test_cudnns_wrong_packed_gradients_are_caught(monkeypatch, target, dims, in_table):
    versions = cudnn.versions()
    if isinstance(versions, str) or versions.library >= 92501:
        pytest.skip("needs a cuDNN with the fault")
    if not in_table:
        monkeypatch.setattr(cudnn_limits, "_skips_packed_keys", lambda *_: False)
    forget_kernels()
    case = case_for("thd", queries=UNEVEN_PACK, heads=(8, 4), dims=dims)
    with nullcontext() if in_table else pytest.warns(UserWarning, match=r"cudnn \(.* failed its"):
        found = run(case, target, backend="auto")
    assert all(verdict.passed for verdict in trial.verdicts.values()) == in_table
    forget_kernels()
    assert "cudnn" not in found["kernels"]
    assert_matches(assemble(case, [found]), case, target)


HEAD_SIZES = 32, 64, 96, 128, 160, 192, 224, 256, 512


@pytest.mark.parametrize("layout", ["bshd", "thd"])
@pytest.mark.parametrize("dims", list(product(HEAD_SIZES, repeat=2)), ids=str)
def test_every_pair_of_head_sizes_is_exact(target, dims, layout):
    queries = UNEVEN_PACK if layout == "thd" else ((0, 700, 700),)
    case = case_for(layout, queries=queries, heads=(8, 4), dims=dims)
    found = run(case, target)
    assert_matches(assemble(case, [found]), case, target)
    assert "torch-blockwise" not in found["kernels"]
