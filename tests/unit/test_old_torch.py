"""Compilation on a torch that cannot trace the module. `make test-oldest-torch` runs these."""

import pytest
import torch

from te_cp_attention.runtime.tracing import CAN_TRACE
from tests.support.cases import (
    assemble,
    assert_matches,
    case_for,
    local_call,
    module_for,
    results_of,
)

pytestmark = pytest.mark.skipif(CAN_TRACE, reason="needs a torch before 2.9")


@pytest.mark.parametrize("layout", ["bshd", "thd"])
def test_a_compiled_model_runs_attention_eagerly(target, layout):
    case = case_for(layout).on(target)
    module = module_for(case, target)
    call = torch.compile(lambda **arguments: module(**arguments).clone(), backend="aot_eager")
    found = results_of(module, case, *local_call(case, target), call)
    assert_matches(assemble(case, [found]), case, target)


def test_fullgraph_names_the_torch_that_it_needs(target):
    torch._dynamo.reset()
    case = case_for("bshd").on(target)
    module = module_for(case, target)
    call = torch.compile(lambda **given: module(**given), fullgraph=True, backend="eager")
    with pytest.raises(RuntimeError, match="fullgraph_needs_torch_2_9"):
        call(**local_call(case, target)[1])
