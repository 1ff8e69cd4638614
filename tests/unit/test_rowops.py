"""Row operations against their definitions. With `--device cuda` these are the Triton kernels."""

import numpy as np
import pytest
import torch

from te_cp_attention import rowops
from te_cp_attention.plan.problem import HeadSplit
from te_cp_attention.plan.runs import BLANK, Rows
from te_cp_attention.rowops import in_torch
from te_cp_attention.uploads import on_device

SHAPES = [(1, 1, 8), (2, 3, 21), (3, 4, 128), (1, 2, 320)]
REPEATS = np.array([5, 0, 5, 36, 5, 2, 0, 17] * 9)
DISTINCT = np.random.default_rng(0).permutation(37)[:29]


def strided(rows, shape, target, dtype=None):
    batch, heads, dim = shape
    x = torch.randn(batch, rows, heads, dim + 16, device=target.device, dtype=dtype or target.dtype)
    return x.transpose(0, 1)[..., 16:]


def rows_at(index):
    return Rows(index, np.ones_like(index))


def first_or(index, count):
    return Rows.range(0, count) if index is None else rows_at(index)


@pytest.mark.gpu
def test_the_gpu_uses_triton(target):
    x = strided(4, SHAPES[0], target)
    assert rowops.implementation_for(x, x) is not in_torch


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_take_and_put_copy_exactly(target, shape):
    x, whole = strided(37, shape, target), strided(37, shape, target)
    assert torch.equal(rowops.take(x, rows_at(REPEATS)), x[REPEATS])
    wanted = whole.clone()
    wanted[DISTINCT] = x[:29]
    rowops.put(whole, rows_at(DISTINCT), x[:29])
    assert torch.equal(whole, wanted)


def test_blank_runs_are_taken_as_zeros_and_put_nowhere(target):
    x = strided(9, SHAPES[1], target)
    rows = Rows(np.array([5, BLANK, 7, 0, BLANK]), np.array([2, 3, 0, 4, 1]))
    taken = rowops.take(x, rows)
    assert torch.equal(taken, torch.cat([x[5:7], 0 * x[:3], x[:4], 0 * x[:1]]))
    x[[4, 7, 8]] = 7
    assert torch.equal(rowops.scattered(taken, rows, 9, 7), x)


@pytest.mark.parametrize("total_dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(
    "index",
    [REPEATS, np.sort(REPEATS), np.sort(DISTINCT)],
    ids=["repeats", "sorted repeats", "ascending"],
)
def test_add_sums_repeats_in_fp32_and_rounds_once(target, index, shape, total_dtype):
    x, total = (
        strided(len(index), shape, target, torch.bfloat16),
        strided(37, shape, target, total_dtype),
    )
    wanted = total.float().clone()
    for place, row in enumerate(index):
        wanted[row] += x[place]
    rowops.put(total, rows_at(index), x, add=True)
    assert torch.equal(total, wanted.to(total_dtype))


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_overlapping_runs_are_assigned_their_sum(target, seed, backwards):
    start, length = np.random.default_rng(seed).integers([[0], [1]], [[25], [12]], (2, 6))
    rows = Rows(start, length, backwards=backwards)
    x, total = (strided(count, SHAPES[0], target) for count in (rows.count, 37))
    wanted, index = total.clone(), torch.from_numpy(rows.index).to(target.device)
    sums = torch.zeros_like(total, dtype=torch.float64).index_add_(0, index, x.double())
    wanted[index] = sums[index].to(total.dtype)
    rowops.put(total, rows, x)
    torch.testing.assert_close(total, wanted)
    assert rows.distinct_table[1] == len(set(rows.index))
    assert torch.equal(rowops.take(total, rows), total[index])


@pytest.mark.parametrize("index", [None, DISTINCT], ids=["all", "index"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_merge_is_softmax_over_both_and_ignores_empty_results(target, shape, index):
    count, rows = (29, slice(None)) if index is None else (37, index)
    out, other = strided(count, shape, target, torch.float32), strided(29, shape, target)
    lse, other_lse = (30 * strided(n, shape, target, torch.float32)[..., 0] for n in (count, 29))
    lse[::3], out[::3], other_lse[::2], other[::2] = -torch.inf, 0, -torch.inf, 0
    logs = torch.stack([lse[rows], other_lse]).double()
    weights = logs.softmax(0).nan_to_num(0)[..., None]
    wanted_out, wanted_lse = out.double(), lse.double()
    wanted_out[rows] = weights[0] * wanted_out[rows] + weights[1] * other
    wanted_lse[rows] = logs.logsumexp(0)
    rowops.merge(out, lse[..., None], first_or(index, 29), other, other_lse[..., None])
    torch.testing.assert_close(out, wanted_out.float())
    torch.testing.assert_close(lse, wanted_lse.float())


@pytest.mark.parametrize(
    ("split", "first", "width"),
    [
        (HeadSplit(12, 1, 3, 4), 0, 4),
        (HeadSplit(12, 1, 3, 4), 2, 2),
        (HeadSplit(1, 4, 4, 1), 0, 1),
        (HeadSplit(2, 4, 3, 3), 0, 3),
        (HeadSplit(5, 1, 4, 2), 0, 2),
    ],
    ids=str,
)
@pytest.mark.parametrize("dim", [1, 21, 128])
@pytest.mark.parametrize("index", [None, np.array([7, 2, 3, 0, 5])], ids=["all", "index"])
def test_spread_splits_heads_and_collect_sums_them_back(target, split, first, width, dim, index):
    count, own = (5, slice(None)) if index is None else (8, index)
    x, where = strided(count, (2, split.heads, dim), target), first_or(index, 5)
    message, back = (strided(5 * split.ranks, (2, width, dim), target) for _ in range(2))
    total, wanted, touched = x.clone(), torch.zeros_like(x, dtype=torch.float32), []
    rowops.spread(message, x, where, split, first, 1)
    rowops.collect(back, total, where, split, first, 1)
    for rank, slot in np.ndindex(split.ranks, width):
        head = (rank * split.slots + first + slot) // split.repeat
        block = [0, *range(2, split.ranks), 1].index(rank)  # Its own, of rank 1, comes last.
        rows = slice(5 * block, 5 * block + 5)
        if head >= split.heads:
            assert not message[rows, :, slot].any()
            continue
        assert torch.equal(message[rows, :, slot], x[own, :, head])
        wanted[own, :, head] += back[rows, :, slot]
        touched.append(head)
    for head in touched:
        x[own, :, head] = wanted[own, :, head].to(x.dtype)
    torch.testing.assert_close(total, x)


def test_a_reversed_array_of_one_reaches_the_device(target):
    device = torch.empty(0, device=target.device).device
    assert on_device(np.array([7])[::-1], device).tolist() == [7]


@pytest.mark.gpu
def test_offsets_past_32_bits(target):
    far = torch.zeros(2100, 1 << 20, device="cuda", dtype=torch.bfloat16)[:, :256].view(
        -1, 1, 2, 128
    )
    index, x = np.array([2099, 7, 2060]), strided(3, (1, 2, 128), target)
    rowops.put(far, rows_at(index), x, add=True)
    lse = torch.zeros(2100, 1, 2, 1, device="cuda")
    rowops.merge(far, lse, rows_at(index), x, lse[:3].clone())
    assert torch.equal(rowops.take(far, rows_at(index)), x) and torch.equal(far[2099], x[0])
