"""The public module with `backend="flash"` against the oracle, on real ranks."""

import pytest
import torch

from te_cp_attention.backends.hardware import Hardware
from tests.support.cases import (
    COMM_TYPES,
    LAYOUTS,
    Target,
    assemble,
    assert_matches,
    case_for,
    run_on_rank,
)
from tests.support.features import FEATURES
from tests.support.flash.pretend_gpu import SM90, pretend_gpu
from tests.support.flash.releases import VERSIONS, require
from tests.support.flash.stand_in_kernels import TRITON, Build
from tests.support.sweeps import covering, long

pytestmark = pytest.mark.cpu  # where the stand-in kernels run

FLASH = Target("cpu", "flash", torch.float16)
SOURCES = {
    **{version: ("real", Build(2, version), SM90) for version in VERSIONS},
    "2.0.4-rocm": ("real", Build(2, "2.0.4", rocm=True), Hardware("rocm", (9, 4))),
    "2.8.3-triton": ("real", Build(2, "2.8.3", TRITON), Hardware("rocm", (9, 4))),
    "fa3": ("generated", Build(3, "2025.4.10"), SM90),
    "fa4": ("generated", Build(4, "43"), SM90),
}
CARRIED = [
    "left padding",
    "padded bottom right",
    "top left",
    "bottom right",
    "two-sided window",
    "window at top left",
    "learnable sinks",
    "MLA with GQA",
    "head size 21",
    "checkpoint",
    "deterministic",
    "contiguous window",
]


def run_all(place, source, runs):
    with pretend_gpu(*source):
        return [run_on_rank(place, case, FLASH, comm_type) for case, comm_type in runs]


@pytest.fixture
def check_runs(ranks):
    def check(name, runs, size=4):
        kind, build, _ = source = SOURCES[name]
        if kind == "real":
            require(build.revision)
        runs = [(case.on(FLASH), comm_type) for case, comm_type in runs]
        by_rank = (
            ranks.run(size, run_all, source, runs) if size > 1 else [run_all(None, source, runs)]
        )
        for (case, _), *parts in zip(runs, *by_rank, strict=True):
            found = assemble(case, parts)
            assert found["kernels"] == {f"flash-attn-{build.generation}"}
            assert_matches(found, case, FLASH)

    return check


def cases_of(name, layout):
    has_windows = not name.startswith("2.0.4") and not name.endswith("triton")
    windows = [case_for(layout, window=(9, 0))] if has_windows else []
    return [case_for(layout), case_for(layout, "no_mask", strides="awkward"), *windows]


@pytest.mark.parametrize(("name", "layout"), covering(SOURCES, LAYOUTS))
def test_every_layout_and_communication_type_matches(check_runs, name, layout):
    cases = cases_of(name, layout)
    check_runs(name, [(case, "auto") for case in cases], size=1)
    check_runs(name, [(case, comm_type) for case in cases for comm_type in COMM_TYPES])


@pytest.mark.parametrize("name", [long("2.5.8"), "2.6.3", long("fa4")])
def test_features_match(check_runs, name):
    features = [FEATURES[feature] for feature in CARRIED]
    cases = [feature.case(feature.layouts[-1]) for feature in features]
    check_runs(name, [(case, comm_type) for case in cases for comm_type in ("p2p", "a2a")])


@pytest.mark.parametrize("name", ["2.6.3", "fa3", "fa4"])
def test_softcap_is_applied_in_both_passes(check_runs, name):
    cases = [FEATURES["softcap"].case(layout) for layout in ("sbhd", "thd")]
    check_runs(name, [(case, "p2p") for case in cases], size=2)


@pytest.mark.parametrize("name", ["2.5.8", "2.8.3", "2.8.3-triton"])
def test_alibi_matches_where_distances_are_natural(check_runs, name):
    shapes = [(layout, slopes) for layout in ("sbhd", "thd") for slopes in ("default", "bh")]
    cases = [case_for(layout, bias="alibi", bias_shape=slopes) for layout, slopes in shapes]
    runs = [(case, "a2a") for case in cases]
    check_runs(name, runs, size=1)
    check_runs(name, runs, size=2)


@pytest.mark.parametrize("name", ["2.5.8", "2.6.3"])
def test_both_lse_layouts_match_with_as_many_heads_as_local_tokens(check_runs, name):
    case = case_for("thd", queries=((0, 8, 8), (0, 16, 16)), heads=(12, 12))
    check_runs(name, [(case, comm_type) for comm_type in COMM_TYPES], size=2)
