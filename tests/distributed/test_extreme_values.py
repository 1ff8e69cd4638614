"""Values that are not finite stay where they are, and offsets do not wrap."""

import pytest
import torch

from te_cp_attention import DotProductAttention, pad_packed, shard
from tests.support.cases import (
    assemble,
    attach,
    case_for,
    expected,
    local_call,
    module_for,
    results_of,
)

SICK = 1  # the document of `cases.PACK` that gets the value


def with_a_sick_document(place, case, target, comm_type, name, value):
    module = attach(module_for(case, target, link_gb_per_s=350), case, place, comm_type)
    leaves, arguments, dout = local_call(case, target, place.size, place.rank)
    first = case.queries[0][2]
    rows = case.held_by(0, place.size, place.rank)
    (leaves | {"dout": dout})[name].data[(rows == first) | (rows == first + 5)] = value
    return results_of(module, case, leaves, arguments, dout)


@pytest.mark.parametrize(("size", "comm_type"), [(1, "auto"), (2, "p2p"), (2, "a2a")])
@pytest.mark.parametrize("options", [{}, {"mask": "no_mask", "softcap": 9.0}], ids=["", "softcap"])
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("name", ["q", "k", "v", "dout"])
def test_a_fault_stays_inside_its_document(threads, target, name, value, options, size, comm_type):
    case = case_for("thd", **options).on(target)
    found = assemble(
        case, threads.run(size, with_a_sick_document, case, target, comm_type, name, value)
    )
    rooms = torch.tensor([room for *_, room in case.queries])
    sick = torch.arange(len(rooms)).repeat_interleave(rooms) == SICK
    tolerance = 8 * max(torch.finfo(target.dtype).eps, 1e-5)
    for result, wanted in expected(case, target).items():
        torch.testing.assert_close(
            found[result][:, ~sick], wanted[:, ~sick], atol=tolerance, rtol=tolerance
        )
    shows_in = {"dout": "dv", "v": "out"}.get(name, "dq")
    assert not found[shows_in][:, sick].isfinite().all()  # It is not hidden either.


@pytest.mark.parametrize("sink", [-torch.inf, torch.inf, torch.nan])
def test_padding_is_zero_whatever_the_sinks_hold(target, sink):
    case = case_for("thd", softmax="learnable").on(target)
    module = module_for(case, target)
    module.softmax_offset.data[0] = sink
    found = results_of(module, case, *local_call(case, target))
    padding = torch.cat([torch.arange(room) >= real for _, real, room in case.queries])
    for name in "out", "dq", "dk", "dv":
        assert (found[name][padding] == 0).all(), name
    if sink == sink:  # An infinite sink takes all the weight or none, and has no gradient.
        assert all(x.isfinite().all() for x in found.values()) and found["dsinks"][0] == 0


@pytest.mark.parametrize(("cp_size", "multiple"), [(2, 2**29), (2**12, 2**30), (2, 2**28)])
def test_padding_past_the_limit_is_refused(cp_size, multiple):
    with pytest.raises(ValueError, match=f"multiple={multiple}, the pack has .* limit"):
        pad_packed(torch.zeros(8, 0), [0, 3, 8], cp_size, multiple=multiple)


def test_a_tensor_past_the_limit_is_not_sharded():
    with pytest.raises(ValueError, match="4294967296 tokens, and the limit is"):
        shard(torch.zeros(2**32, 0), 2, 0)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_window_past_any_integer_type_hides_nothing(compiled):
    q, module = torch.randn(8, 1, 2, 4), DotProductAttention(2, 4, window_size=(2**70, 0))
    torch._dynamo.reset()
    call = torch.compile(module, backend="eager") if compiled else module
    assert torch.equal(call(q, q, q), DotProductAttention(2, 4)(q, q, q))
