"""`attend`, and the operator behind it."""

import random
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.overrides import BaseTorchFunctionMode

from te_cp_attention import Layout, Mask, attend, gather, shard, unshard
from te_cp_attention.runtime import compiled, plans
from tests.support.cases import COMM_TYPES, PACK, fresh_plans, functions_called
from tests.support.features import UNPADDED
from tests.support.shapes import random_layout, random_mask
from tests.support.tasks import (
    EXTRAS,
    Task,
    assert_right,
    by_the_oracle,
    group_for,
    on_rank,
    packed,
    whole_tensors,
    with_gradients,
)


@pytest.mark.parametrize("extras", EXTRAS)
def test_the_output_and_the_lse_are_differentiable_without_cp(target, extras):
    task = packed(target, 1, extras=extras)
    assert_right([on_rank(None, task, target, "auto")], task, target)


@pytest.mark.parametrize("comm_type", COMM_TYPES)
@pytest.mark.parametrize(
    "options",
    [
        {"extras": "sinks"},
        {"extras": "softcap", "window": (9, 4), "contiguous": True},
        {"extras": "bias", "heads": (3, 1)},
        {"extras": "recompute", "batch": 2},
        {"pack": ((0, 48, 48),), "batch": 2},
    ],
    ids=str,
)
def test_and_on_real_ranks(ranks, target, comm_type, options):
    task = packed(target, 4, **options)
    assert_right(ranks.run(4, on_rank, task, target, comm_type), task, target)


@pytest.mark.parametrize("comm_type", COMM_TYPES)
def test_and_in_the_balanced_layout_given_by_name(ranks, target, comm_type):
    task = packed(target, 1, UNPADDED, extras="sinks")
    held = [Layout.balanced(task.mask, 4).indices(rank) for rank in range(4)]
    task = task._replace(layout="balanced", held=held)
    assert_right(ranks.run(4, on_rank, task, target, comm_type), task, target)


def test_any_slices_over_any_runs_match_the_oracle(threads, target, request):
    for seed in range(request.config.getoption("--trials") // 2):
        rng = random.Random(seed)
        size = rng.choice([1, 2, 3, 4, 6])
        layout, held = random_layout(rng, size)
        mask, seen = random_mask(rng, size * len(held[0]))
        heads, extras = rng.choice([(4, 2), (3, 1), (6, 6)]), rng.choice(list(EXTRAS))
        task = Task(
            mask, torch.from_numpy(seen), layout, held, rng.choice([1, 1, 2]), heads, extras
        )
        assert_right(threads.run(size, on_rank, task, target, rng.choice(COMM_TYPES)), task, target)


def test_dropout_changes_neither_the_lse_nor_its_gradient(target):
    task = packed(target, 1)
    x = whole_tensors(task, target)
    x["dout"].zero_()
    plain, dropped = (
        with_gradients(partial(attend, mask=task.mask, return_lse=True, dropout=p), x)
        for p in (0.0, 0.5)
    )
    assert not torch.equal(plain.pop("out"), dropped.pop("out"))
    tolerance = max(8 * torch.finfo(target.dtype).eps, 1e-5)
    torch.testing.assert_close(dropped, plain, atol=tolerance, rtol=tolerance)


def through_a_mesh(place, task, target):
    mesh = DeviceMesh.from_group(place.group, target.device)
    x = whole_tensors(task, target)
    q, k, v = (shard(x[name][0], 2, place.rank, layout=task.layout) for name in "qkv")
    out = attend(q, k, v, task.mask, group=mesh, layout="contiguous")
    return out.cpu(), gather(out, mesh, layout=task.layout).cpu()


def test_a_mesh_and_rows_without_a_batch(ranks, target):
    task = packed(target, 2, contiguous=True)
    parts, (gathered, _) = zip(*ranks.run(2, through_a_mesh, task, target), strict=True)
    assert torch.equal(unshard(parts, layout=task.layout), gathered)
    wanted = by_the_oracle(task, target)["out"][0]
    assert (gathered - wanted).norm() < max(torch.finfo(target.dtype).eps, 1e-5) * wanted.norm()


def without_messages(place, *arguments):
    with patch.object(dist, "all_to_all_single", side_effect=AssertionError("a message")):
        return on_rank(place, *arguments, partial(attend, check_ranks=False))


@pytest.mark.parametrize("comm_type", ["auto", "p2p", "all_gather"])
def test_whole_documents_on_each_rank_need_no_message(ranks, target, comm_type):
    task = packed(target, 2, ((0, 9, 16), (0, 8, 8), (0, 24, 24)), contiguous=True)
    assert_right(ranks.run(2, without_messages, task, target, comm_type), task, target)


def work_of_layers(place, target, comm_type, dropout):
    """The functions that each layer calls, given its own copy of the mask."""
    options = {"group": group_for(place, comm_type), "cp_comm_type": comm_type, "dropout": dropout}
    options["backend"] = target.backend
    x, layers = whole_tensors(packed(target, 4), target), []
    with fresh_plans(), torch.autograd.set_multithreading_enabled(False):
        for _ in range(3):
            task = packed(target, 4, window=(20, 0))
            q, k, v = (x[name][0, task.held[place.rank]].requires_grad_() for name in "qkv")
            with functions_called() as called:
                attend(q, k, v, task.mask, layout="zigzag", **options).sum().backward()
            layers.append(called)
    return layers


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("comm_type", COMM_TYPES)
def test_only_the_first_layer_of_a_pack_plans(ranks, target, comm_type, dropout):
    once = {"plan", "calls", "table", "distinct_table", "objections"}
    for first, *later in ranks.run(4, work_of_layers, target, comm_type, dropout):
        assert once - {"objections"} <= first and not once & set().union(*later)


def test_old_packs_are_forgotten_and_dense_calls_are_not():
    q = torch.randn(plans.PACKED_PLANS_KEPT + 9, 1, 8)
    with fresh_plans():
        attend(q, q, q, dense := Mask.documents([0, len(q)]))
        for cut in range(1, len(q)):
            attend(q, q, q, Mask.documents([0, cut, len(q)]))
        assert plans._packed_plan.cache_info().currsize == plans.PACKED_PLANS_KEPT
        with functions_called() as called:
            attend(q, q, q, dense)
    assert "plan" not in called


def compiled_on(compiling, place, tasks, target, comm_type):
    torch._dynamo.reset()
    function = attend
    if (place.rank if place else 0) in compiling:
        function = torch.compile(attend, fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        return [on_rank(place, task, target, comm_type, function) for task in tasks]


OTHER_PACKS = ((0, 90, 96), (0, 96, 96)), ((0, 7, 8),) * 24, ((0, 192, 192),)


@pytest.mark.fullgraph
def test_new_masks_and_layouts_do_not_recompile(target):
    tasks = [packed(target, 1, pack, extras="sinks") for pack in (PACK, *OTHER_PACKS)]
    for task, found in zip(tasks, compiled_on({0}, None, tasks, target, "auto"), strict=True):
        assert_right([found], task, target)


@pytest.mark.fullgraph
@pytest.mark.parametrize("comm_type", COMM_TYPES)
def test_compiled_and_eager_ranks_work_together(ranks, target, comm_type):
    tasks = [packed(target, 4, pack) for pack in (PACK, *OTHER_PACKS)]
    tasks.append(packed(target, 4, window=(2, 0), contiguous=True))
    by_rank = ranks.run(4, partial(compiled_on, {0, 3}), tasks, target, comm_type)
    for task, *parts in zip(tasks, *by_rank, strict=True):
        assert_right(parts, task, target)


def checked_by_torch(place, task, target, comm_type, is_traced, **more):
    """`opcheck` on the arguments of an eager call, or of one as a compiled graph makes it."""
    with patch.object(compiled, "attend", wraps=compiled.attend) as spy, BaseTorchFunctionMode():
        # It compares two runs more closely than atomic sums in bf16 allow.
        on_rank(place, task, target, comm_type, partial(attend, deterministic=True, **more))
    *arguments, options = spy.call_args.args
    arguments = [
        x.detach().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in arguments
    ]
    options = options.removesuffix("False") + str(is_traced)
    return torch.library.opcheck(torch.ops.te_cp_attention.attend, (*arguments, options))


@pytest.mark.fullgraph
@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize(
    ("extras", "more"),
    [("plain", {}), ("recompute", {}), ("bias", {}), ("sinks", {"dropout": 0.1})],
)
def test_opcheck(target, extras, more, is_traced):
    task = packed(target, 1, extras=extras, batch=2)
    assert set(checked_by_torch(None, task, target, "auto", is_traced, **more).values()) == {
        "SUCCESS"
    }


@pytest.mark.fullgraph
@pytest.mark.parametrize("comm_type", ["p2p", "a2a"])
def test_opcheck_under_cp(ranks, target, comm_type):
    check = partial(checked_by_torch, check_ranks=False)  # Each run would return its own number.
    for found in ranks.run(2, check, packed(target, 2), target, comm_type, True):
        assert set(found.values()) == {"SUCCESS"}


def under_a_restriding_hook(place, *arguments):
    def pack(x):
        return x.detach().transpose(0, -1).contiguous().transpose(0, -1)

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        return on_rank(place, *arguments)


@pytest.mark.parametrize("comm_type", ["p2p", "a2a"])
def test_a_hook_may_change_the_strides_of_what_is_saved(ranks, target, comm_type):
    task = packed(target, 2, ((0, 128, 128),), window=(1, 0), batch=2)
    assert_right(ranks.run(2, under_a_restriding_hook, task, target, comm_type), task, target)


def after_an_unused_call(place, *arguments):
    def function(q, k, v, **options):
        attend(q, v, k, **options)
        return attend(q, k, v, **options)

    torch._dynamo.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    return on_rank(place, *arguments, compiled if place.rank == 0 else function)


@pytest.mark.fullgraph
def test_a_compiled_rank_sends_the_messages_of_an_unused_call(ranks, target):
    task = packed(target, 2)
    assert_right(ranks.run(2, after_an_unused_call, task, target, "p2p"), task, target)


@pytest.mark.parametrize("scale", [1e5, 1.0])
def test_the_gradient_of_the_lse_is_not_narrowed_to_fp16(target, scale):
    torch.manual_seed(0)
    q, k = (torch.randn(32, 2, target.dim, device=target.device).half() for _ in "qk")
    q, k, found = q * scale**-0.5 / 32, k * scale**-0.5 / 32, []
    for x, y in (q, k), (q.float(), k.float()):
        _, lse = attend(x.requires_grad_(), y, y, Mask.documents([0, 32]), return_lse=True)
        found += torch.autograd.grad((lse * scale).sum(), x)
    assert (found[0] - found[1]).norm() < 5e-3 * found[1].norm()
