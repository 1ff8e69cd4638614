"""The benchmark: its paths are correct on real ranks, and its report says what was measured."""

import json
from contextlib import nullcontext
from dataclasses import replace
from itertools import cycle
from types import SimpleNamespace

import pytest
import torch

from te_cp_attention import attend, rowops
from te_cp_attention.tools.bench import flex, measure, report, tables
from te_cp_attention.tools.bench.measure import AUTO, Row
from te_cp_attention.tools.bench.steps import FLEX, TE, Contender
from te_cp_attention.tools.bench.verify import compare_at_full_size
from te_cp_attention.tools.layers import random_inputs
from te_cp_attention.tools.main import main


def compared(place, workload, device):
    found = compare_at_full_size(workload, "auto", place.group, device, link_gb_per_s=350)
    torch.cuda.empty_cache()
    return found


def small(workload):
    sizes = {"tokens": 256, "heads": (8, 2), "dims": (16, 16), "cp_size": 4}
    return replace(
        workload,
        **sizes,
        window=workload.window and 40,
        median_document=workload.median_document and 40,
    )


@pytest.mark.xdist_group("much memory")
@pytest.mark.parametrize(
    "workload", tables.TABLE + tables.REAL_PACKS + tables.MASKS, ids=lambda w: w.name
)
def test_each_timed_path_is_correct_on_real_ranks(request, target, workload):
    """At the full size on a GPU."""
    pool = request.getfixturevalue("eight_ranks" if target.device == "cuda" else "ranks")
    workload = workload if target.device == "cuda" else small(workload)
    found, *_ = pool.run(workload.cp_size, compared, workload, target.device)
    assert found.passed, found.errors


def beside_flex(place, workload, balancer, device):
    """FlexAttention has no backward on a CPU."""
    mask, group = workload.mask(), place.group
    whole = random_inputs(workload, 1, device, torch.Generator(device).manual_seed(0))[:3]
    rows = flex.token_order(mask, balancer, group.size(), device).view(group.size(), -1)[place.rank]
    found = flex.FlexLayer(group, balancer)(*(x[rows] for x in whole), mask).float()
    wanted = attend(*whole, mask)[rows].flatten(1).float()
    return float((found - wanted).norm() / wanted.norm())


@pytest.mark.parametrize(
    ("workload", "balancer"), list(zip(tables.MASKS[1:], cycle(flex.BALANCERS))), ids=str
)
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_peer_for_masks_computes_the_same_attention(ranks, target, workload, balancer):
    workload = replace(small(workload), tokens=512, cp_size=2)
    assert max(ranks.run(2, beside_flex, workload, balancer, target.device)) < 1e-2


def compared_without_merging(place, workload):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rowops, "merge", lambda *_: None)
        return compare_at_full_size(workload, "p2p", place.group, "cpu")


@pytest.mark.cpu
def test_the_check_catches_a_missing_merge(ranks):
    for found in ranks.run(4, compared_without_merging, small(tables.TABLE[0])):
        assert not any(error.passed for error in found.errors)


@pytest.mark.parametrize(
    "workload", tables.TABLE + tables.REAL_PACKS + tables.OTHER_SHAPES, ids=lambda w: w.name
)
def test_workloads_divide_among_any_number_of_ranks(workload):
    workload = workload.for_cp_size(3)
    assert sum(workload.documents(5)) == workload.tokens == workload.offsets(5)[-1]
    theirs = Contender(TE, "p2p").sees(workload)
    assert theirs.documents(5) == workload.documents(5)
    assert not any(offset % 6 for offset in theirs.offsets(5))


def test_the_report_compares_auto_with_the_best_mode_of_te():
    ms = {AUTO: 2.5, Contender(TE, "a2a"): 5.0, Contender(TE, "all_gather"): 8.0}
    row = Row(tables.TABLE[4], 2.0, ms, dict.fromkeys(ms, 100), {Contender(TE, "p2p"): "no"})
    cells = [cell.strip() for cell in report.table([row]).splitlines()[2].split("|")[2:-1]]
    assert cells == ["2.00", "2.50", "80%", "100", "refused", "40% a2a", "100", "2.00x"]
    assert json.loads(json.dumps(report.as_json(row)))["ms"]["TE a2a"] == 5.0


def test_a_balancer_that_is_quick_on_some_ranks_is_judged_by_its_slowest(monkeypatch):
    ms = {"auto": [1] * 8, "ptrr": [3] * 8, "in_order": [2, 2, 9, 2, 2, 2, 2, 2]}

    def stand_in_step(_workload, contender, rank, **_):
        taken = ms[contender.mode][rank or 0]
        return SimpleNamespace(warm_up=lambda: 0, time=lambda expected_ms: taken)

    monkeypatch.setattr(measure.Step, "of", stand_in_step)
    monkeypatch.setattr(measure, "replayed_rank", lambda _size, rank, _link: nullcontext(rank))
    peers = [Contender(FLEX, "ptrr"), Contender(FLEX, "in_order")]
    row = measure.measure(tables.MASKS[0], None, contenders=[AUTO, *peers])
    assert [row.ms[each] for each in peers] == [3, 9]


@pytest.mark.parametrize(("size", "is_asked"), [(8, True), (16, False), (32, False)])
def test_te_is_not_asked_to_trade_fewer_heads_than_there_are_ranks(monkeypatch, size, is_asked):
    stand_in_step = SimpleNamespace(warm_up=lambda: 0, time=lambda expected_ms: 1)
    monkeypatch.setattr(measure.Step, "of", lambda *_, **__: stand_in_step)
    monkeypatch.setattr(measure, "replayed_rank", lambda *_: nullcontext())
    trade = Contender(TE, "a2a")
    row = measure.measure(tables.TABLE[0].for_cp_size(size), None, contenders=[AUTO, trade])
    assert (trade in row.ms, trade in row.refused) == (is_asked, not is_asked)


def test_an_unknown_case_lists_the_known_ones(capsys, monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    assert main(["bench", "--case", "causal 33k"]) == 2
    assert "causal 32k" in capsys.readouterr().err
