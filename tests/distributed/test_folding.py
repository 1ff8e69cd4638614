"""cuDNN's backward with query heads folded into rows, which only large calls reach unaided."""

from unittest.mock import patch

import pytest

from te_cp_attention.adapters import cudnn
from te_cp_attention.backends import cudnn_geometry, fused
from tests.support.cases import (
    Case,
    assemble,
    assert_matches,
    check_on,
    fresh_plans,
    run_again,
    run_on_rank,
)
from tests.support.cuda_graphs import replay_on_new_data

ONE = ((0, 128, 128),)
FOLDED = {
    "causal": Case("sbhd", queries=ONE, heads=(8, 1)),
    "unmasked views": Case("bshd", "no_mask", ONE, heads=(6, 1), strides="fused"),
    "cross": Case("sbhd", "no_mask", ((0, 40, 40),), ((0, 200, 200),), heads=(4, 1)),
    "sinks and MLA": Case("sbhd", queries=ONE, heads=(4, 1), softmax="learnable", dims=(192, 128)),
}
UNFOLDED = {
    "two K/V heads": Case("sbhd", "no_mask", ONE, heads=(8, 2)),
    "a batch": Case("sbhd", "no_mask", ONE * 2, heads=(8, 1)),
    "a pack": Case("thd", "no_mask", ONE * 2, heads=(8, 1)),
    "a bias": Case("sbhd", "no_mask", ONE, heads=(8, 1), bias="post_scale_bias"),
}


@pytest.mark.parametrize(
    ("blocks", "heads", "fold"),
    [(448, 8, 4), (224, 8, 2), (128, 8, 1), (4096, 8, 8), (640, 6, 3), (640, 7, 1), (0, 8, 1)],
)
def test_heads_are_folded_evenly_while_enough_tasks_remain(blocks, heads, fold):
    assert cudnn_geometry.heads_to_fold(128 * blocks, heads) == fold
    assert cudnn_geometry.heads_to_fold(128 * blocks, heads // fold) == 1


def run_folding(place, case, target, comm_type, run=run_again):
    with (
        fresh_plans(),
        patch.object(cudnn_geometry, "FEWEST_BACKWARD_TASKS", 4),
        patch.object(cudnn_geometry, "_exact_shapes", set()),  # Earlier tests may have filled it.
        patch.object(fused, "with_heads_as_rows", wraps=fused.with_heads_as_rows) as fold,
    ):
        found = run(place, case, target, comm_type)
    return found | {"kernels": {"folded"} if fold.called else set()}


@pytest.mark.gpu
@pytest.mark.parametrize("name", FOLDED | UNFOLDED)
def test_a_folded_backward_matches(ranks, target, name):
    if isinstance(cudnn.versions(), str):
        pytest.skip(cudnn.versions())
    case, target = (FOLDED | UNFOLDED)[name], target._replace(backend="fused")
    assert bool(check_on(ranks, case, target, "all_gather", 2, run_folding)) == (name in FOLDED)
    case = case.on(target)
    assert_matches(assemble(case, [run_folding(None, case, target, "auto")]), case, target)


@pytest.mark.gpu
@pytest.mark.parametrize("exact_shapes", [48, 1], ids=["exact", "ragged"])
@pytest.mark.parametrize("name", ["unmasked views", "cross"])
def test_a_folded_backward_replays_in_a_cuda_graph(target, monkeypatch, name, exact_shapes):
    if isinstance(cudnn.versions(), str):
        pytest.skip(cudnn.versions())
    case, target = FOLDED[name].on(target), target._replace(backend="fused")
    run_on_rank(None, case, target)  # Else its trial would take the one exact shape.
    monkeypatch.setattr(cudnn_geometry, "EXACT_DENSE_SHAPES", exact_shapes)
    found = assemble(case, [run_folding(None, case, target, "auto", replay_on_new_data)])
    assert found["kernels"] == {"folded"}
    assert_matches(found, case, target)
