"""`torch.compile` with its default backend."""

import pytest
import torch

from tests.distributed.test_compile import PACKS, check, run_compiled
from tests.support.cases import (
    assemble,
    assert_matches,
    case_for,
    local_call,
    module_for,
    results_of,
)

pytestmark = pytest.mark.fullgraph


@pytest.mark.parametrize("layout", ["bshd", "thd"])
def test_inductor(target, layout):
    cases = [case_for(layout, softmax="learnable").on(target)]
    check(cases, target, [run_compiled(None, cases, target, "auto", "inductor")])


def test_reduce_overhead_mode(target):
    torch._dynamo.reset()
    cases = [case_for("thd", queries=pack).on(target) for pack in PACKS * 2]
    module = module_for(cases[0], target)
    call = torch.compile(module, fullgraph=True, mode="reduce-overhead")
    for case in cases:
        found = results_of(module, case, *local_call(case, target), call)
        assert_matches(assemble(case, [found]), case, target)
