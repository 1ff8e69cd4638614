"""Copies of a module, and what outlives one."""

import copy
import gc
import pickle
import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist

from te_cp_attention import DotProductAttention
from tests.support import te_stand_in


class Model(torch.nn.Module):
    """It is its own RNG tracker, so the attention refers back to it."""

    def __init__(self, **options):
        super().__init__()
        self.forks = 0
        self.attention = DotProductAttention(
            2, 8, softmax_type="learnable", get_rng_state_tracker=self.tracker, **options
        )

    def tracker(self):
        return self

    def fork(self):
        self.forks += 1
        return nullcontext()


def copied_with_groups(place, device, hierarchical):
    group = place.pair if hierarchical else place.group
    model = Model(
        cp_group=group, tp_group=dist.new_group([place.rank], use_local_synchronization=True)
    )
    q = torch.randn(4, 1, 2, 8, device=device)
    before, twin = model.attention(q, q, q), copy.deepcopy(model)
    assert twin.attention.cp_group == group and twin.attention.tp_group is model.attention.tp_group
    model.attention.softmax_offset.data += 1
    model.attention.set_context_parallel_group(None)
    return torch.equal(twin.attention(q, q, q), before)


@pytest.mark.parametrize("hierarchical", [False, True])
def test_a_deep_copy_keeps_the_groups_and_nothing_else(ranks, target, hierarchical):
    assert all(ranks.run(4, copied_with_groups, target.device, hierarchical))


def copied_after_delegating(place):
    q = torch.ones(8, 1, 2, 8)
    with te_stand_in.installed_as_te():
        module = DotProductAttention(2, 8, cp_group=place.group)
        module(q, q, q, fp8_output=True)
        twin = copy.deepcopy(module)
        assert torch.equal(twin.get_extra_state(), module.get_extra_state())
        twin(q, q, q, fp8_output=True)
    return twin._delegate.module is not module._delegate.module


def test_a_module_that_has_delegated_can_be_copied(ranks):
    assert all(ranks.run(2, copied_after_delegating))


@pytest.mark.fullgraph
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_compiled_copy_uses_its_own_tracker(duplicate):
    model, q = Model(attention_dropout=0.5), torch.randn(4, 1, 2, 8)
    twin = duplicate(model)
    torch._dynamo.reset()
    torch.compile(twin.attention, fullgraph=True, backend="eager")(q, q, q)
    assert (model.forks, twin.forks) == (0, 1)


def survivors(place, device, comm_type):
    group = dist.new_group(list(range(place.size)))
    model = Model(
        cp_group=group, cp_comm_type=comm_type, qkv_format="thd", attn_mask_type="padding"
    )
    q = torch.randn(4, 2, 8, device=device, requires_grad=True)
    offsets = torch.tensor([0, 8, 16], dtype=torch.int32, device=device)
    for _ in range(3):  # Caches fill over several passes.
        out = model.attention(q, q, q, cu_seqlens_q=offsets, cu_seqlens_kv=offsets)
        out.sum().backward()
    dist.barrier(group)
    dist.destroy_process_group(group)
    named = {"group": group, "model": model, "q": q, "offsets": offsets, "out": out}
    watched = {name: weakref.ref(x) for name, x in named.items()}
    del group, model, q, offsets, out, named
    gc.collect()
    return [name for name, reference in watched.items() if reference() is not None]


@pytest.mark.parametrize("comm_type", ["auto", "p2p", "a2a"])
def test_no_cache_keeps_a_group_a_model_or_a_tensor(ranks, target, comm_type):
    assert ranks.run(4, survivors, target.device, comm_type) == [[]] * 4
