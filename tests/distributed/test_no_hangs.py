"""Ranks that disagree, and ranks that die."""

import os

import pytest
import torch

from te_cp_attention import DotProductAttention
from te_cp_attention.runtime.fingerprints import RankMismatchError
from tests.support import te_stand_in
from tests.support.ranks import Pool

DIFFERENCES = {
    "tokens": (
        16,
        "shape of q: (8, 1, 4, 16) on CP ranks [0, 1, 3]; (16, 1, 4, 16) on CP ranks [2]",
    ),
    "offsets": ([0, 24, 32], "lengths [8, 24] at [0, 8]"),
    "window": ((3, 0), "[0, 1, 3]; lengths [8, 24] at [0, 8], seeing up to 3 keys back"),
    "dtype": (torch.float16, "torch.float16 on CP ranks [2]"),
    "gradients": (False, "needs_grad: True on CP ranks [0, 1, 3]; False on CP ranks [2]"),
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


def _hiding_from(token):
    mask = (torch.arange(16) >= token).view(1, 1, 1, 16)
    return {"attn_mask_type": "padding_causal", "attention_mask": mask}


_BIAS = {
    "core_attention_bias_type": "post_scale_bias",
    "core_attention_bias": torch.zeros(1, 1, 8, 16),
}
# The arguments of rank 0, those of rank 1, and words of the error.
OTHER_PATHS = {
    "padding under a bias": (
        _hiding_from(14) | _BIAS,
        _hiding_from(9) | _BIAS,
        "hash of the padding",
    ),
    "one rank delegates": ({}, {"fp8_output": True}, "FP8 attention"),
    "a bad flag": ({}, {"fp8_output": "no"}, "fp8_output='no'"),
    "a bad tensor": ({}, {"alibi_slopes": [1.0]}, "alibi_slopes=[1.0]"),
}


def mismatch_on_another_path(place, device, name, compiled=False):
    q = torch.ones(8, 1, 2, 4, device=device)
    module = DotProductAttention(2, 4, cp_group=place.group, check_ranks=True)
    given = OTHER_PATHS[name][place.rank].items()
    arguments = {key: x.to(device) if torch.is_tensor(x) else x for key, x in given}
    torch._dynamo.reset()
    call = torch.compile(module, fullgraph=True, backend="eager") if compiled else module
    with pytest.raises(RuntimeError, match="ranks disagree") as caught:
        call(q, q, q, **arguments)
    torch.testing.assert_close(module(q, q, q), q.flatten(2))  # The group is still in step.
    return str(caught.value)


@pytest.mark.parametrize("name", OTHER_PATHS)
def test_the_check_covers_every_path(ranks, target, name):
    (message,) = set(ranks.run(2, mismatch_on_another_path, target.device, name))
    assert OTHER_PATHS[name][2] in message


@pytest.mark.fullgraph
@pytest.mark.parametrize("name", ["padding under a bias", "a bad tensor"])
def test_the_check_covers_compiled_calls(ranks, target, name):
    for message in ranks.run(2, mismatch_on_another_path, target.device, name, True):
        assert "on CP ranks [1]" in message


def delegated_mismatch(place):
    q = torch.ones(8, 1, 2, 4)
    with te_stand_in.installed_as_te():
        module = DotProductAttention(2, 4, cp_group=place.group, check_ranks=True)
        with pytest.raises(RankMismatchError, match="window_size"):
            module(q, q, q, fp8_output=True, window_size=(place.rank, 0))
        with pytest.raises(RankMismatchError, match="TransformerEngine, for FP8"):
            module(q, q, q, fp8_output=place.rank == 1)
    return True


def test_calls_that_go_to_transformer_engine_are_compared_too(ranks):
    assert all(ranks.run(2, delegated_mismatch))


def test_the_environment_sets_the_check(monkeypatch):
    assert DotProductAttention(4, 8).check_ranks is None
    monkeypatch.setenv("TE_CP_CHECK_RANKS", "0")
    assert DotProductAttention(4, 8).check_ranks is False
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
