"""What a CUDA graph can capture, and what it cannot."""

import pytest
import torch

from tests.support.cases import (
    assemble,
    assert_matches,
    case_for,
    local_call,
    module_for,
    without_cp,
)
from tests.support.cuda_graphs import capture, replay_on_new_data
from tests.support.features import FEATURES


@pytest.mark.parametrize("comm_type", ["no_cp", "p2p", "a2a"])
@pytest.mark.parametrize("window", [None, (9, 0)], ids=str)
def test_dense_attention_replays_in_a_cuda_graph(ranks, target, window, comm_type):
    case = case_for("sbhd", window=window).on(target)
    if comm_type == "no_cp":
        parts = [replay_on_new_data(None, case, target, comm_type)]
    else:
        parts = ranks.run(2, replay_on_new_data, case, target, comm_type)
    assert_matches(assemble(case, parts), case, target, without_cp(case, target))


@pytest.mark.fused
def test_each_replay_draws_new_dropout(target):
    case = case_for("sbhd").on(target)
    graph, outputs = capture(
        module_for(case, target, attention_dropout=0.3), *local_call(case, target)
    )
    graph.replay()
    first = outputs[0].clone()
    graph.replay()
    assert first.isfinite().all() and not torch.equal(first, outputs[0])


@pytest.mark.parametrize(
    "case", [case_for("thd"), FEATURES["padding mask"].case("bshd")], ids=["thd", "mask"]
)
def test_capturing_document_boundaries_raises(target, case):
    case = case.on(target)
    with pytest.raises(RuntimeError, match="boundaries of the capture"):
        capture(module_for(case, target), *local_call(case, target))
