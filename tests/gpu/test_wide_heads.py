"""The kernel for head sizes above 256, chosen as in training and judged by the fp64 oracle."""

import pytest
import torch

from te_cp_attention.backends import wide
from tests.support.cases import case_for, check_alone, check_on

pytestmark = pytest.mark.fused

PACK = (0, 1, 1), (0, 101, 104), (0, 13, 16), (0, 31, 39)
CASES = {
    "a causal batch": ("bshd", {}),
    "a pack with NaN in its gaps": ("thd", {"queries": PACK}),
    "a window with sinks": ("thd", {"queries": PACK, "window": (20, 0), "softmax": "learnable"}),
    "unmasked views": ("sbhd", {"mask": "no_mask", "strides": "fused"}),
    "sizes that need padding": ("bshd", {"dims": (320, 128), "heads": (4, 1)}),
}


@pytest.fixture(autouse=True)
def with_many_rounds(monkeypatch):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm90")
    monkeypatch.setattr(wide, "WORKSPACE_SCORES", 1 << 19)


@pytest.mark.parametrize("name", CASES)
def test_wide_heads_are_exact_alone_and_under_cp(threads, target, name):
    layout, options = CASES[name]
    case = case_for(layout, **{"dims": (512, 512)} | options)
    assert check_alone(case, target) == {wide.WIDE_HEADS.name}
    shardable = case_for(layout, **{"dims": (512, 512), "shards": "contiguous"} | options)
    assert check_on(threads, shardable, target, "p2p") == {wide.WIDE_HEADS.name}


def test_wide_heads_are_exact_in_fp16(target):
    half = target._replace(dtype=torch.float16)
    assert check_alone(case_for("bshd", dims=(512, 512)), half) == {wide.WIDE_HEADS.name}
