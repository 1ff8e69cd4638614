"""Ranks that disagree, and ranks that die."""

import os

import pytest
import torch

from te_cp_attention import DotProductAttention
from te_cp_attention.frontend.agreement import RankMismatchError

from .ranks import Pool

DIFFERENCES = {
    "tokens": (
        16,
        "shape of q: (8, 1, 4, 16) on CP ranks [0, 1, 3]; (16, 1, 4, 16) on CP ranks [2]",
    ),
    "offsets": ([0, 24, 32], "lengths [8, 24] at [0, 8]"),
    "window": ((3, 0), "window: (-1, 0) on CP ranks [0, 1, 3]; (3, 0) on CP ranks [2]"),
    "dtype": (torch.float16, "torch.float16 on CP ranks [2]"),
    "gradients": (False, "needs gradients: True on CP ranks [0, 1, 3]; False on CP ranks [2]"),
    "mask": ("casual", "attn_mask_type='casual' is unknown"),
}


def call(place, device, comm_type, name=None, **options):
    given = {"tokens": 8, "offsets": [0, 8, 32], "window": None, "dtype": torch.bfloat16}
    given |= {"gradients": True, "mask": "padding_causal"}
    if place.rank == 2 and name:
        given[name] = DIFFERENCES[name][0]
    group = place.pair if comm_type == "a2a+p2p" else place.group
    module = DotProductAttention(
        4,
        16,
        attention_dropout=0.1 * (name == "gradients"),
        cp_group=group,
        cp_comm_type=comm_type,
        **options,
    )
    q = torch.ones(
        given["tokens"],
        4,
        16,
        dtype=given["dtype"],
        device=device,
        requires_grad=given["gradients"],
    )
    if name == "tokens":
        return module(*[q[:, None]] * 3)
    offsets = torch.tensor(given["offsets"], dtype=torch.int32, device=device)
    return module(
        q,
        q,
        q,
        None,
        "thd",
        offsets,
        offsets,
        attn_mask_type=given["mask"],
        window_size=given["window"],
    )


def mismatch(place, device, comm_type, name):
    with pytest.raises(RankMismatchError) as caught:
        call(place, device, comm_type, name, check_ranks=True)
    assert (
        call(place, device, comm_type, check_ranks=True).eq(1).all()
    )  # The group is still in step.
    return str(caught.value)


@pytest.mark.parametrize("comm_type", ["p2p", "a2a+p2p"])
@pytest.mark.parametrize("name", DIFFERENCES)
def test_every_rank_is_told_what_differs(ranks, target, name, comm_type):
    (message,) = set(ranks.run(4, mismatch, target.device, comm_type, name))
    assert DIFFERENCES[name][1] in message


def test_the_environment_turns_the_check_on(monkeypatch):
    assert not DotProductAttention(4, 8).check_ranks
    monkeypatch.setenv("TE_CP_CHECK_RANKS", "1")
    assert DotProductAttention(4, 8).check_ranks
    assert not DotProductAttention(4, 8, check_ranks=False).check_ranks
    monkeypatch.setenv("TE_CP_CHECK_RANKS", "maybe")
    with pytest.raises(ValueError, match="TE_CP_CHECK_RANKS='maybe'"):
        DotProductAttention(4, 8)


def die_before_backward(place, comm_type):
    out = call(place, "cpu", comm_type)
    if place.rank == 2:
        os._exit(1)
    with pytest.raises(RuntimeError):
        out.sum().backward()
    os._exit(0)


@pytest.mark.parametrize("comm_type", ["p2p", "a2a"])
def test_the_others_get_an_error_when_a_rank_dies(comm_type):
    pool = Pool(4, timeout=30)
    try:
        assert pool.run_until_exit(die_before_backward, comm_type) == [0, 0, 1, 0]
    finally:
        pool.close()
