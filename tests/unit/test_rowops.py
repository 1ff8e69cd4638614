"""Row operations against their definitions. With `--device cuda` these are the Triton kernels."""

import runpy
import sys
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

from te_cp_attention import rowops
from te_cp_attention.plan.program import Deal
from te_cp_attention.plan.runs import Rows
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
    return Rows.of(index, np.ones_like(index))


def uploaded(index, target):
    return None if index is None else on_device(index, torch.device(target.device))


@pytest.mark.gpu
def test_the_gpu_uses_triton(target):
    x = strided(4, SHAPES[0], target)
    assert rowops.implementation_for(x, x) is not in_torch


@pytest.mark.parametrize(("hip", "dispatches"), [(None, 1), ("6.4", 2)])
def test_on_rocm_triton_chooses_the_kernel_for_every_launch(monkeypatch, hip, dispatches):
    kernel, stand_in = MagicMock(), MagicMock(__version__="3.6.0")
    stand_in.jit.return_value = lambda function: kernel
    monkeypatch.setitem(sys.modules, "triton", stand_in)
    monkeypatch.setitem(sys.modules, "triton.language", stand_in.language)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, raising=False)
    # A copy of the module, so that no later test meets the stand-in.
    path = f"{rowops.__path__[0]}/in_triton.py"
    gather = runpy.run_path(path, run_name=f"{rowops.__name__}.over_a_stand_in")["gather"]
    for rows in (2, 3):
        x = torch.zeros(rows, 1, 1, 16)
        gather(x, x, None, None, accumulate=False)
    assert kernel.__getitem__.call_count == dispatches


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_take_and_put_copy_exactly(target, shape):
    x, whole = strided(37, shape, target), strided(37, shape, target)
    assert torch.equal(rowops.take(x, rows_at(REPEATS)), x[REPEATS])
    wanted = whole.clone()
    wanted[DISTINCT] = x[:29]
    rowops.gather(whole, x[:29], uploaded(DISTINCT, target), None, False)
    assert torch.equal(whole, wanted)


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
    rowops.gather(total, x, *(uploaded(each, target) for each in rows_at(index).transposed), True)
    assert torch.equal(total, wanted.to(total_dtype))


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_overlapping_runs_are_assigned_their_sum(target, seed, backwards):
    start, length = np.random.default_rng(seed).integers([[0], [1]], [[25], [12]], (2, 6))
    rows = Rows.of(start, length, backwards=backwards)
    x, total = (strided(count, SHAPES[0], target) for count in (rows.count, 37))
    wanted, index = total.clone(), torch.from_numpy(rows.index).to(target.device)
    sums = torch.zeros_like(total, dtype=torch.float64).index_add_(0, index, x.double())
    wanted[index] = sums[index].to(total.dtype)
    rowops.gather(total, x, *(uploaded(each, target) for each in rows.transposed), False)
    torch.testing.assert_close(total, wanted)
    assert rows.covered == len(set(rows.index))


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
    rowops.merge(out, other, lse[..., None], other_lse[..., None], uploaded(index, target))
    torch.testing.assert_close(out, wanted_out.float())
    torch.testing.assert_close(lse, wanted_lse.float())


@pytest.mark.parametrize(
    ("deal", "first", "width"),
    [
        (Deal(12, 1, 3, 4), 0, 4),
        (Deal(12, 1, 3, 4), 2, 2),
        (Deal(1, 4, 4, 1), 0, 1),
        (Deal(2, 4, 3, 3), 0, 3),
        (Deal(5, 1, 4, 2), 0, 2),
    ],
    ids=str,
)
@pytest.mark.parametrize("dim", [1, 21, 128])
@pytest.mark.parametrize("index", [None, np.array([7, 2, 3, 0, 5])], ids=["all", "index"])
def test_spread_deals_heads_and_collect_sums_them_back(target, deal, first, width, dim, index):
    count, own = (5, slice(None)) if index is None else (8, index)
    x, where = strided(count, (2, deal.heads, dim), target), uploaded(index, target)
    message, back = (strided(5 * deal.ranks, (2, width, dim), target) for _ in range(2))
    total, wanted, touched = x.clone(), torch.zeros_like(x, dtype=torch.float32), []
    rowops.spread(message, x, where, deal, first)
    rowops.collect(back, total, where, deal, first)
    for rank, slot in np.ndindex(deal.ranks, width):
        head, rows = (
            (rank * deal.slots + first + slot) // deal.repeat,
            slice(5 * rank, 5 * rank + 5),
        )
        if head >= deal.heads:
            assert not message[rows, :, slot].any()
            continue
        assert torch.equal(message[rows, :, slot], x[own, :, head])
        wanted[own, :, head] += back[rows, :, slot]
        touched.append(head)
    for head in touched:
        x[own, :, head] = wanted[own, :, head].to(x.dtype)
    torch.testing.assert_close(total, x)


def test_a_reversed_array_of_one_reaches_the_device(target):
    assert uploaded(np.array([7])[::-1], target).tolist() == [7]


@pytest.mark.gpu
def test_a_repeat_runs_on_other_tensors_of_the_same_layout(target):
    first, second = ([strided(37, SHAPES[2], target) for _ in "ts"] for _ in range(2))
    again = rowops.gather(*first, None, uploaded(REPEATS[:37], target), False)
    if again is None:
        pytest.skip("This Triton chooses the kernel for every launch.")
    again(*[x.data_ptr() for x in second])
    for taken, source in first, second:
        assert torch.equal(taken, source[REPEATS[:37]])


@pytest.mark.gpu
def test_offsets_past_32_bits(target):
    far = torch.zeros(2100, 1 << 20, device="cuda", dtype=torch.bfloat16)[:, :256].view(
        -1, 1, 2, 128
    )
    index, x = np.array([2099, 7, 2060]), strided(3, (1, 2, 128), target)
    rowops.gather(far, x, uploaded(index, target), None, True)
    lse = torch.zeros(2100, 1, 2, 1, device="cuda")
    rowops.merge(far, x, lse, lse[:3].clone(), uploaded(index, target))
    assert torch.equal(rowops.take(far, rows_at(index)), x) and torch.equal(far[2099], x[0])
