"""flash-attn's calls, run a second time. Ranks are processes: FA4 cannot compile in threads."""

import pytest
import torch

from te_cp_attention.adapters import flash_attn
from tests.support.cases import Target, assemble, assert_matches, case_for, check_on, run_again
from tests.support.flash.pretend_gpu import pretend_gpu
from tests.support.flash.releases import require
from tests.support.flash.stand_in_kernels import Build

RUNS = {
    "dense, all_gather": (case_for("sbhd"), "all_gather"),
    "dense, p2p": (case_for("bshd"), "p2p"),
    "dense, a2a": (case_for("bshd"), "a2a"),
    "halo at batch 1": (case_for("bshd", window=(9, 0), queries=((0, 48, 48),)), "p2p"),
    "halo at batch 2": (case_for("sbhd", window=(9, 0)), "p2p"),
    "pack, a2a": (case_for("thd"), "a2a"),
    "pack, p2p": (case_for("thd"), "p2p"),
    "pack with a window": (case_for("thd", window=(9, 0)), "p2p"),
}


@pytest.mark.gpu
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("name", RUNS)
def test_the_installed_flash_attn_runs_again(ranks, target, name, size):
    found = flash_attn.installed().values()
    if all(isinstance(adapter, str) for adapter in found):
        pytest.skip("flash-attn is not installed.")
    case, comm_type = RUNS[name]
    kernels = check_on(ranks, case, target._replace(backend="flash"), comm_type, size, run_again)
    assert kernels and all(kernel.startswith("flash-attn") for kernel in kernels)


STAND_IN = Target("cpu", "flash", torch.float16)


def run_on_stand_in(place, source, case, comm_type):
    with pretend_gpu(*source):
        return run_again(place, case, STAND_IN, comm_type)


@pytest.mark.parametrize(
    "source",
    [("real", Build(2, "2.5.8")), ("generated", Build(3, "2025.4.10"))],
    ids=["2.5.8", "fa3"],
)
def test_other_releases_run_again_on_stand_in_kernels(ranks, target, source):
    if target.device != "cpu":
        pytest.skip("The stand-in kernels run on the CPU.")
    if source[0] == "real":
        require(source[1].revision)
    for case, comm_type in RUNS.values():
        case = case.on(STAND_IN)
        found = assemble(case, ranks.run(2, run_on_stand_in, source, case, comm_type))
        assert found["kernels"] == {f"flash-attn-{source[1].generation}"}
        assert_matches(found, case, STAND_IN)
