"""Ranks that disagree under default settings. On a GPU that ends the process: see `tests/gpu`."""

from datetime import timedelta
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from te_cp_attention import DotProductAttention, Layout, Mask, attend
from te_cp_attention.runtime import calls, history
from te_cp_attention.runtime.agreement import ShardError, sharing_errors
from te_cp_attention.runtime.fingerprints import RankMismatchError, checksum_of
from te_cp_attention.runtime.groups import ranks_of
from tests.support import te_stand_in
from tests.support.ranks import Pool

pytestmark = pytest.mark.cpu


def call(group, offsets=(0, 8, 32), heads=2, function=attend, **options):
    q = torch.ones(32 // ranks_of(group).size, heads, 8, requires_grad=True)
    mask = Mask.documents(list(offsets))
    return function(q, q, q, mask, group=group, **{"layout": "zigzag"} | options)


def error_of(action, group):
    with pytest.raises(RankMismatchError, match="ranks disagree") as caught:
        action()
    out = call(group)
    out.sum().backward()
    torch.testing.assert_close(out, torch.ones_like(out))  # The group is still in step.
    return str(caught.value)


# What the last rank alone passes, and the fact that the error names.
DIFFERENCES = {
    "mask": {"offsets": (0, 24, 32)},
    "layout": {"layout": Layout.contiguous(Mask.documents([0, 32]), 4)},
    "shape of q": {"heads": 4},
    "scale": {"scale": 0.5},
    "layer": {"layer_number": 3},
}


def one_differs(place, fact, is_pair):
    group = place.pair if is_pair else place.group
    call(group)  # Nothing is skipped for a call that is known.
    return error_of(partial(call, group, **DIFFERENCES[fact] if place.rank == 3 else {}), group)


@pytest.mark.parametrize("is_pair", [False, True])
@pytest.mark.parametrize("fact", DIFFERENCES)
def test_every_rank_learns_what_differs(ranks, fact, is_pair):
    (message,) = set(ranks.run(4, one_differs, fact, is_pair))
    assert f"\n  {fact}: " in message and "on CP ranks [3]" in message


def skips_backward(group):
    out = call(group)
    if group.rank() == 0:
        out.sum().backward()
    call(group)


def swaps_backwards(group, function=attend):
    outs = [call(group, function=function) for _ in range(2)]
    outs[group.rank()].sum().backward()


def swaps_recomputed_backwards(group):
    swaps_backwards(group, partial(checkpoint, attend, use_reentrant=False))


def retries_its_forward(group):
    """As after memory ran out between two layers, in evaluation."""
    layers = [DotProductAttention(2, 8, layer_number=n, cp_group=group) for n in (1, 2, 3)]
    with torch.no_grad():
        for layer in layers[:2] * group.rank() + layers:
            layer(*torch.ones(3, 4, 1, 2, 8))


def skips_a_batch_that_it_refused(group):
    if group.rank() == 1:
        with pytest.raises(ValueError, match="mask covers"):
            call(group, offsets=(0, 8))
    call(group)


def finds_bad_values_in_its_shard(group):
    with sharing_errors(ranks_of(group), None):
        if group.rank() == 1:
            raise ShardError("row 5 is wrong")
    call(group)


def skips_a_delegated_backward(group):
    with te_stand_in.installed_as_te():
        layer = DotProductAttention(2, 4, cp_group=group)
        for _ in range(2):
            out = layer(*torch.ones(3, 8, 1, 2, 4, requires_grad=True), fp8_output=True)
            if group.rank() == 0:
                out.sum().backward()


SLIPS = {
    skips_backward: "direction: backward on CP ranks [0]; forward on CP ranks [1]",
    swaps_backwards: "the forward's number",
    swaps_recomputed_backwards: "the number of the forward's first run",
    retries_its_forward: "layer: 3 on CP ranks [0]; 1 on CP ranks [1]",
    skips_a_batch_that_it_refused: "raised an error on CP ranks [1]",
    finds_bad_values_in_its_shard: "row 5 is wrong on CP ranks [1]",
    skips_a_delegated_backward: "direction: backward on CP ranks [0]",
}


def slipping(place, slip):
    return error_of(partial(slip, place.group), place.group)


@pytest.mark.parametrize("slip", SLIPS, ids=lambda slip: slip.__name__)
def test_a_rank_that_is_at_another_call_is_found(ranks, slip):
    (message,) = set(ranks.run(2, slipping, slip))
    assert SLIPS[slip] in message


def all_find_bad_values(place):
    with pytest.raises(ShardError), sharing_errors(ranks_of(place.group), None):
        raise ShardError(f"row {place.rank} is wrong")
    return call(place.group).eq(1).all()


def test_ranks_that_all_refuse_their_shards_agree(ranks):
    assert all(ranks.run(2, all_find_bad_values))


def delegated_under_recompute(place):
    with te_stand_in.installed_as_te():
        layer = partial(DotProductAttention(2, 4, cp_group=place.group), fp8_output=True)
        q = torch.ones(8, 1, 2, 4, requires_grad=True)
        with patch.object(history, "_store_of") as store:
            checkpoint(layer, q, q, q, use_reentrant=False).sum().backward()
    return store.call_count


def test_a_recompute_that_stops_early_is_no_failure(ranks):
    assert ranks.run(2, delegated_under_recompute) == [0, 0]


@pytest.mark.fullgraph
@pytest.mark.parametrize("mode", [torch.inference_mode, FakeTensorMode])
def test_a_layers_number_does_not_keep_the_mode_that_it_was_built_in(mode):
    with mode():
        layer = DotProductAttention(2, 8)
    q = torch.ones(4, 1, 2, 8, requires_grad=True)
    torch._dynamo.reset()
    torch.compile(layer, fullgraph=True, backend="aot_eager")(q, q, q).sum().backward()
    assert q.grad.isfinite().all()


def compiled_beside_eager(place, is_swapped):
    torch._dynamo.reset()
    function = partial(checkpoint, attend, use_reentrant=False)
    if place.rank == 0:
        function = torch.compile(function, fullgraph=True, backend="aot_eager")

    def step():
        outs = [call(place.group, function=function, layer_number=n) for n in range(2)]
        for out in outs[:: -1 if is_swapped and place.rank else 1]:
            out.sum().backward()

    return error_of(step, place.group) if is_swapped else step()


@pytest.mark.fullgraph
def test_compiled_and_eager_ranks_compare_alike_under_recompute(ranks):
    ranks.run(2, compiled_beside_eager, False)
    assert all("layer: " in message for message in ranks.run(2, compiled_beside_eager, True))


def regrouping(place):
    """Only two ranks use their a2a group alone, between a forward and its backward on the pair."""
    out = call(place.pair)
    if place.rank < 2:
        call(place.pair[0]).sum().backward()
    later = call(place.pair)
    (out + later).sum().backward()
    return later.eq(1).all()


def test_each_group_counts_its_own_calls(ranks):
    assert all(ranks.run(4, regrouping))


def messages_of_a_step(place, check_ranks):
    with patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
        out = call(place.group, (0, 16, 32), layout="contiguous", check_ranks=check_ranks)
        out.sum().backward()
    return [each.args[1].nbytes for each in exchange.call_args_list]


@pytest.mark.parametrize(("check_ranks", "sizes"), [(None, [16, 16]), (False, [])])
def test_each_pass_sends_8_bytes_to_each_rank_unless_it_is_off(ranks, check_ranks, sizes):
    assert ranks.run(2, messages_of_a_step, check_ranks) == [sizes] * 2


def run_out_of_memory(group):
    with (
        patch.object(calls, "note_use", side_effect=torch.cuda.OutOfMemoryError),
        pytest.raises(torch.cuda.OutOfMemoryError),
    ):
        call(group, cp_comm_type="a2a")


def all_retry(place):
    run_out_of_memory(place.group)
    return call(place.group).eq(1).all()


def test_all_ranks_may_retry_a_call_that_they_left_at_one_point(ranks):
    assert all(ranks.run(2, all_retry))


def one_retries(place):
    if place.rank == 0:
        call(place.group, cp_comm_type="a2a")  # It waits for the output of the other's heads.
    run_out_of_memory(place.group)
    with patch.object(history, "SAME_FAILURE_WITHIN", timedelta(seconds=0.5)):
        call(place.group, cp_comm_type="a2a")


def test_one_rank_may_not_retry_a_call_that_it_left_halfway():
    pool = Pool(2, timeout=30)
    with pytest.raises(RuntimeError, match=r"rank 1 .* ranks disagree .* raised halfway"):
        pool.run(2, one_retries)


def test_a_checksum_tells_offsets_apart():
    packs = [0, 8, 24, 32], [0, 9, 23, 32], [0, 24, 8, 32], [0, 8, 32, 32], [0, 8, 24, 33]
    assert len({int(checksum_of([torch.tensor(x, dtype=torch.int32)])) for x in packs}) == 5
