"""A `Partition` cuts, joins, shifts and attends as one process would on the whole batch."""

import copy
import io
import pickle
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import DataLoader

from te_cp_attention import DotProductAttention, Layout, Mask, Partition, attend, shard
from tests.support import tasks
from tests.support.patterns import KINDS, dense_documents, named
from tests.support.shapes import cuts

REAL, STORED = [0, 37, 38, 49, 60], [0, 40, 48, 64, 96]
PACK = Mask.documents(REAL, cu_seqlens_padded=STORED)
LAYOUTS = "balanced", "zigzag", "contiguous"


def with_a_partition(place, in_module, q, k, v, mask, group, layout, cp_comm_type, **options):
    """In the place of `attend`. Only `a2a+p2p` needs groups beside the partition's."""
    part, group = Partition(mask, place.group), group if cp_comm_type == "a2a+p2p" else None
    out, lse = attend(q, k, v, part, group=group, cp_comm_type=cp_comm_type, **options)
    if in_module:
        sizes = q.size(2), q.size(3), k.size(2)
        module = DotProductAttention(*sizes, qkv_format="bshd", backend=options["backend"])
        module.set_context_parallel_group(group, cp_comm_type=cp_comm_type)
        out = module(q, k, v, mask=part).view(out.shape)
    return out, lse


def attends(place, task, target, comm_type, in_module):
    function = partial(with_a_partition, place, in_module)
    return tasks.on_rank(place, task, target, comm_type, function)


def task_of(mask, seen, size):
    held = [Partition.of_rank(mask, size, rank).indices for rank in range(size)]
    return tasks.Task(mask, torch.from_numpy(seen), None, held)


@pytest.mark.parametrize("in_module", [False, True], ids=["attend", "module"])
@pytest.mark.parametrize("comm_type", ["auto", "p2p", "all_gather", "a2a", "a2a+p2p"])
def test_a_padded_pack_is_exact(ranks, target, comm_type, in_module):
    real, stored = target.stretch * np.array([REAL, STORED])
    mask = Mask.documents(real, cu_seqlens_padded=stored)
    task = task_of(mask, dense_documents(real, stored), 4)
    assert not task.held[0].equal(Layout.balanced(mask, 4).indices(0))
    tasks.assert_right(ranks.run(4, attends, task, target, comm_type, in_module), task, target)


@pytest.mark.parametrize("kind", KINDS)
def test_so_is_each_kind_of_mask(ranks, target, kind):
    task = task_of(*named(kind, target.stretch), 4)
    tasks.assert_right(ranks.run(4, attends, task, target, "auto", False), task, target)


def test_positions_count_from_each_document_or_root():
    positions = torch.cat([torch.arange(n) for n in np.diff(STORED)])
    tree = Mask.tree([4, 2, 2, 4], [-1, 0, 0, 1])
    on_paths = torch.tensor([0, 1, 2, 3, 4, 5, 4, 5, 6, 7, 8, 9])
    for mask, whole in (PACK, positions), (tree, on_paths):
        for layout in LAYOUTS:
            part = Partition.of_rank(mask, 2, 1, layout)
            assert part.positions.dtype == part.indices.dtype == torch.int64
            assert part.positions.equal(whole[part.indices])
            assert part.shard(whole[None], seq_dim=1).equal(part.positions[None])


def gathers(place, device):
    whole = torch.arange(2.0 * 96, device=device).view(2, 96)
    for layout in LAYOUTS:
        part = Partition(PACK, place.group, layout)
        own = part.shard(whole, seq_dim=1).requires_grad_()
        joined = part.gather(own, seq_dim=-1)
        assert joined.equal(whole)
        joined.backward(whole * (place.rank + 1))
        assert own.grad.equal(own * sum(range(place.size + 1)))


def test_gather_undoes_shard_and_sums_the_gradients(ranks, target):
    ranks.run(4, gathers, target.device)


def shifted_by_hand(x, real, stored, by, fill):
    result = torch.full_like(x, fill)
    for start, length in zip(stored, np.diff(real), strict=False):
        for at in range(max(0, -by), min(length, length - by)):
            result[start + at] = x[start + at + by]
    return result


def shifts(place, device, real, stored, layout, by):
    part = Partition(Mask.documents(real, cu_seqlens_padded=stored), place.group, layout)
    generator = torch.Generator().manual_seed(0)
    whole, grad = torch.randn(2, stored[-1], 3, generator=generator).to(device)
    wanted = shifted_by_hand(whole.requires_grad_(), real, stored, by, -7)
    (wanted + 0 * whole).backward(grad)

    own = part.shard(whole.detach()).T.requires_grad_()
    found = part.shift(own, by, fill=-7, seq_dim=1).T
    found.backward(part.shard(grad))
    assert found.equal(part.shard(wanted)) and own.grad.T.equal(part.shard(whole.grad))
    labels = part.shift(part.indices.to(device), by, -100).cpu()
    assert labels.equal(
        part.shard(shifted_by_hand(torch.arange(len(whole)), real, stored, by, -100))
    )


@pytest.mark.parametrize("by", [1, -3, 0, 30, 1000])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_shift_stays_inside_each_document(ranks, target, layout, by):
    ranks.run(4, shifts, target.device, REAL, STORED, layout, by)


@pytest.mark.cpu
def test_shift_on_random_packs(threads):
    for seed in range(100):
        rng = random.Random(seed)
        size, layout = rng.randint(1, 8), rng.choice(LAYOUTS)
        step = 2 * size if layout == "zigzag" else 1
        stored = [step * x for x in cuts(rng, 0, 2 * size * rng.randint(1, 6) // step, 6)]
        real = np.cumsum([0, *(rng.choice([n, rng.randint(0, n)]) for n in np.diff(stored))])
        threads.run(size, shifts, "cpu", real, stored, layout, rng.randint(-9, 9))


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(8))
        self.attention = DotProductAttention(2, 8, qkv_format="thd")

    def forward(self, x, part):
        x = x * self.scale
        return self.attention(x, x, x, mask=part).view(x.shape) + attend(x, x, x, part)


def results(layer, part):
    x = torch.randn(96, 2, 8, generator=torch.Generator().manual_seed(0))
    own = part.shard(x).requires_grad_()
    out = layer(own, part)
    out.square().sum().backward()
    return out.detach(), own.grad


def compiles_once(place):
    torch._dynamo.reset()
    layer = Layer()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for mask in PACK, Mask.documents([0, 5, 96]), Mask.tree([50, 20, 26], [-1, 0, 0]):
            part = Partition(mask, place.group)
            torch.testing.assert_close(results(compiled, part), results(layer, part))


@pytest.mark.cpu
@pytest.mark.fullgraph
def test_one_compiled_graph_serves_new_partitions(ranks):
    ranks.run(2, compiles_once)


def survives_checkpoints_and_fsdp(place):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

    layer = Layer()

    def shifting(x, part):
        return layer(part.shift(x, -2), part)

    def selective():
        return create_selective_checkpoint_contexts([torch.ops.aten.index_select.default])

    for at, how in enumerate([{"context_fn": selective}, {}, {"use_reentrant": True}]):
        part = Partition(Mask.documents([0, 70 + at, 96]), place.group)  # Its tables are new.
        found = results(partial(checkpoint, shifting, **{"use_reentrant": False} | how), part)
        torch.testing.assert_close(found, results(shifting, part))
    wanted, policy = results(layer, part), MixedPrecisionPolicy(torch.float32)
    fully_shard(layer, mesh=DeviceMesh.from_group(place.group, "cpu"), mp_policy=policy)
    torch.testing.assert_close(results(layer, part), wanted)


@pytest.mark.cpu
@pytest.mark.skipif(torch.__version__ < "2.6", reason="FSDP2 is public from torch 2.6")
def test_checkpointing_and_fsdp2_change_nothing(ranks):
    ranks.run(2, survives_checkpoints_and_fsdp)


def travels(place):
    part, stored = Partition(PACK, place.group), io.BytesIO()
    torch.save(part, stored)
    stored.seek(0)
    torch.multiprocessing.current_process()._config["daemon"] = False  # It may then have a worker.
    how = {"batch_size": None, "num_workers": 1, "multiprocessing_context": "fork"}
    (loaded,) = DataLoader([PACK], collate_fn=partial(Partition, group=place.group), **how)
    alone = pickle.loads(pickle.dumps(Partition.of_rank(PACK, place.size, place.rank)))
    copies = loaded, torch.load(stored), copy.deepcopy(part), part.to("cpu"), alone.on(place.group)
    for each in copies:
        assert each.group is place.group and each.gather(each.indices).equal(torch.arange(96))
    return pickle.dumps(part)


@pytest.mark.cpu
def test_it_travels_with_its_group_to_processes_that_have_it(ranks):
    elsewhere = pickle.loads(ranks.run(2, travels)[1])
    assert elsewhere.indices.equal(Partition.of_rank(PACK, 2, 1).indices)
    with pytest.raises(ValueError, match=r"rank 1 of 2, but has no group.*on\(group\)"):
        elsewhere.gather(elsewhere.indices)


def test_another_mask_keeps_the_rows():
    part, narrow = Partition.of_rank(PACK, 4, 2), Mask.documents([0, 96], window_size=(3, 0))
    other = part.with_mask(narrow)
    assert other.mask is narrow and other.indices.equal(part.indices)
    with pytest.raises(ValueError, match="deals 96 tokens to 4 ranks, but this call has 48"):
        part.with_mask(Mask.documents([0, 48]))


def test_without_a_group_it_is_the_whole_batch():
    part, x = Partition(PACK), torch.randn(96, 2, 8)
    assert part.shard(x).equal(x) and part.gather(x).equal(x)
    assert part.shift(x, 1).equal(shifted_by_hand(x, REAL, STORED, 1, 0))
    assert attend(x, x, x, part).equal(attend(x, x, x, PACK))


def refuses(place):
    part, whole = Partition(PACK, place.group), torch.randn(96, 2, 8)
    x, other_cut = part.shard(whole), shard(whole, place.size, place.rank)
    a2a, p2p = place.pair
    halves = Partition(PACK, a2a)
    tree = part.with_mask(Mask.tree([50, 46], [-1, 0]))
    for message, call in {
        "layout=.*since a Partition has its own": lambda: attend(x, x, x, part, layout="zigzag"),
        r"shard\(\) gave the queries": lambda: attend(other_cut, x, x, part),
        "In group this is CP rank . of 2, but": lambda: attend(x, x, x, part, group=a2a),
        "In cp_group .* of 4, but .* rank 0 of 1": lambda: DotProductAttention(
            2, 8, qkv_format="thd", cp_group=place.group
        )(x, x, x, mask=Partition(PACK)),
        "all 96 tokens along seq_dim=0": lambda: part.shard(x),
        "this rank's 24 tokens along seq_dim=1": lambda: part.gather(x, seq_dim=1),
        "by=1.5": lambda: part.shift(x, 1.5),
        "fill=300.*fits torch.uint8": lambda: part.shift(x.byte(), 1, 300),
        "cannot follow a tree": lambda: tree.shift(x, 1),
        "layout='balance'.*balanced": lambda: Partition(PACK, place.group, "balance"),
        "multiple of 4": lambda: Partition(Mask.documents([0, 7]), place.group),
        "one process group": lambda: Partition(PACK, place.pair),
        "a Mask": lambda: Partition(STORED),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    has_same_place = a2a.rank() == p2p.rank()
    with pytest.raises(ValueError, match="global ranks" if has_same_place else "is CP rank"):
        halves.on(p2p)
    dist.barrier(place.group)  # No refusal has left a message behind.


@pytest.mark.cpu
def test_what_does_not_fit_is_refused_before_any_message(ranks):
    ranks.run(4, refuses)
