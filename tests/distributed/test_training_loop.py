"""What a training loop does to the module: interleaving, recompute, regrouping and checkpoints."""

import io

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from te_cp_attention import DotProductAttention
from te_cp_attention.plan import stages
from te_cp_attention.runtime import calls
from tests.support.cases import (
    COMM_TYPES,
    Case,
    assemble,
    assert_matches,
    attach,
    case_for,
    fresh_plans,
    local_call,
    module_for,
    results_of,
    run_on_rank,
    without_cp,
)


def interleave(place, cases, target, comm_type):
    """All forwards, then the backwards out of order; the second is recomputed inside its own."""
    module, pending = attach(module_for(cases[0], target), cases[0], place, comm_type), []
    for number, case in enumerate(cases):
        leaves, arguments, dout = local_call(case, target, place.size, place.rank)
        q, k, v = (arguments.pop(f"{name}_layer") for name in ("query", "key", "value"))

        def forward(q, k, v, arguments=arguments):
            return module(q, k, v, **arguments)

        out = checkpoint(forward, q, k, v, use_reentrant=True) if number == 1 else forward(q, k, v)
        pending.append((out, dout, leaves))
    for number in 1, 0, 2:
        pending[number][0].backward(pending[number][1])
    results = []
    for out, _, leaves in pending:
        found = {f"d{name}": leaf.grad for name, leaf in leaves.items()}
        found["out"] = out.detach().view(leaves["q"].shape)
        results.append({name: value.double().cpu() for name, value in found.items()})
    return results


@pytest.mark.parametrize("comm_type", COMM_TYPES)
def test_microbatches_in_flight_with_recompute(ranks, target, comm_type):
    packs = ((0, 41, 48), (0, 20, 24)), ((0, 70, 72),), ((0, 3, 8), (0, 16, 16), (0, 48, 48))
    cases = [case_for("thd", queries=pack, seed=n).on(target) for n, pack in enumerate(packs)]
    per_rank = ranks.run(4, interleave, cases, target, comm_type)
    for case, parts in zip(cases, zip(*per_rank, strict=True), strict=True):
        assert_matches(assemble(case, parts), case, target, without_cp(case, target))


def regroup(place, case, target):
    """Four ranks, two strided pairs, then none; each backward runs after the group has changed."""
    module, pending = module_for(case, target), []
    for group in place.group, place.pair[1], None:
        module.set_context_parallel_group(
            group, group and dist.get_process_group_ranks(group), None, "p2p"
        )
        call = local_call(case, target, *((group.size(), group.rank()) if group else ()))
        pending.append((call, module(**call[1])))
    return [results_of(module, case, *call, lambda out=out, **_: out) for call, out in pending]


def test_the_group_may_change_between_microbatches(ranks, target):
    case = case_for("thd").on(target)
    four, pairs, alone = zip(*ranks.run(4, regroup, case, target), strict=True)
    for parts in four, pairs[::2], pairs[1::2], alone[:1]:
        assert_matches(assemble(case, parts), case, target, without_cp(case, target))


def saved_and_local_bytes(place, case, target, comm_type):
    module, saved = attach(module_for(case, target, check_ranks=False), case, place, comm_type), {}
    leaves, arguments, dout = local_call(case, target, place.size, place.rank)

    def record(x):
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(record, lambda x: x):
        out = module(**arguments)
    inputs = sum(x.nbytes for x in leaves.values())
    return sum(saved.values()), inputs, dout.nbytes + 4 * out.numel() // case.dims[1]


@pytest.mark.parametrize("comm_type", COMM_TYPES)
@pytest.mark.parametrize("heads", [(8, 4), (4, 1), (6, 3)], ids=str)
def test_only_a_ranks_own_share_is_saved(ranks, target, heads, comm_type):
    case = case_for("thd", heads=heads).on(target)
    for saved, inputs, outputs in ranks.run(4, saved_and_local_bytes, case, target, comm_type):
        assert saved == inputs + outputs


def test_checkpoint_core_attention_saves_only_the_inputs(ranks, target):
    case = case_for("sbhd", checkpoint=True).on(target)
    for saved, inputs, _ in ranks.run(2, saved_and_local_bytes, case, target, "a2a"):
        assert saved == inputs


def order_of_events(place, case, target):
    events, all_to_all = [], dist.all_to_all_single

    class Spy:
        def __init__(self, *args, **kwargs):
            events.append("post" if kwargs["async_op"] else "block")
            self.work = all_to_all(*args, **kwargs)

        def wait(self):
            events.append("wait")
            self.work.wait()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_to_all_single", Spy)
        patch.setattr(calls, "note_use", lambda _: events.append("kernel"))
        module = attach(module_for(case, target, check_ranks=False), case, place, "p2p")
        module(**local_call(case, target, place.size, place.rank)[1])
    return " ".join(events)


def test_each_exchange_is_posted_before_the_kernel_that_hides_it(ranks, target):
    orders = ranks.run(3, order_of_events, Case().on(target), target)
    assert set(orders) == {"post kernel post wait kernel wait kernel"}


def order_in_backward(place, case, target):
    events, all_to_all = [], dist.all_to_all_single

    def post(*args, **kwargs):
        events.append("post")
        return all_to_all(*args, **kwargs)

    _, arguments, dout = local_call(case, target, place.size, place.rank)
    with fresh_plans(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(stages, "HALVED_FROM", 0)
        out = attach(module_for(case, target, check_ranks=False), case, place, "p2p")(**arguments)
        patch.setattr(dist, "all_to_all_single", post)
        patch.setattr(calls, "note_use", lambda _: events.append("kernel"))
        out.backward(dout)
    return " ".join(events)


def test_in_a_large_ring_a_kernel_follows_every_transfer_of_the_backward(ranks, target):
    for order in ranks.run(4, order_in_backward, Case().on(target), target):
        assert order.count("post") == order.count("post kernel") == 6


def twice(place, case, target, comm_type):
    runs = [run_on_rank(place, case, target, comm_type) for _ in range(3)]
    return all(
        torch.equal(run[name], runs[0][name]) for run in runs for name in ("out", "dq", "dk", "dv")
    )


@pytest.mark.parametrize("comm_type", COMM_TYPES)
@pytest.mark.parametrize(
    "options",
    [{"layout": "sbhd"}, {"layout": "thd"}, {"layout": "thd", "window": (30, 0)}],
    ids=str,
)
def test_deterministic_gradients_are_bit_identical(ranks, target, options, comm_type):
    # Long enough on a GPU for several blocks of keys to race for one row of dQ.
    target = target._replace(stretch=target.stretch**2)
    case = case_for(**options, deterministic=True).on(target)
    assert all(ranks.run(4, twice, case, target, comm_type))


def test_determinism_follows_the_environment_unless_given(monkeypatch):
    assert DotProductAttention(2, 8).deterministic is None
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    assert DotProductAttention(2, 8).deterministic is True
    assert DotProductAttention(2, 8, deterministic=False).deterministic is False


def test_offsets_refilled_in_place_are_read_again(target):
    first, second = (
        case_for("thd", queries=((0, n, n), (0, 48 - n, 48 - n))).on(target) for n in (8, 30)
    )
    module, (_, arguments, _) = module_for(first, target), local_call(first, target)
    module(**arguments)
    leaves, new, dout = local_call(second, target)
    new |= {name: x.copy_(new[name]) for name, x in arguments.items() if name.startswith("cu_")}
    assert_matches(
        assemble(second, [results_of(module, second, leaves, new, dout)]), second, target
    )


def test_inference_mode(target):
    case = case_for("thd", seed=11).on(target)
    wanted = without_cp(case, target)["out"]
    with torch.inference_mode():
        out = module_for(case, target)(**local_call(case, target)[1])
    assert torch.equal(out.double().cpu().view(wanted.shape), wanted)


def test_mixed_dtypes_follow_autocast(target):
    case, target = Case().on(target), target._replace(dtype=torch.bfloat16)
    leaves, arguments, dout = local_call(case, target)
    arguments |= {"query_layer": leaves["q"].float(), "key_layer": leaves["k"].float()}
    module = module_for(case, target)
    with torch.autocast(target.device, torch.bfloat16):
        found = results_of(module, case, leaves, arguments, dout)
    assert_matches(assemble(case, [found]), case, target)


@pytest.mark.parametrize(
    ("softmax_type", "keys"),
    [
        ("vanilla", ["_extra_state"]),
        ("off-by-one", ["_extra_state"]),
        ("learnable", ["softmax_offset", "_extra_state"]),
    ],
)
def test_state_dict_has_transformer_engines_keys(softmax_type, keys):
    state = DotProductAttention(4, 8, tp_size=2, softmax_type=softmax_type).state_dict()
    assert list(state) == keys
    assert state["_extra_state"].shape == (0,) and state["_extra_state"].dtype == torch.uint8
    assert all(state[key].tolist() == [0, 0] for key in keys[:-1])


@pytest.mark.parametrize(
    "extra",
    [
        {},
        {"core_attention._extra_state": None},
        {"core_attention._extra_state": torch.empty(0, dtype=torch.uint8)},
        {"core_attention._extra_state": torch.arange(9, dtype=torch.uint8)},
        {"core_attention.fused_attention._extra_state": io.BytesIO(b"fp8")},
    ],
)
def test_every_form_of_extra_state_loads_strictly(extra):
    model = torch.nn.ModuleDict(
        {"core_attention": DotProductAttention(2, 8, softmax_type="learnable")}
    )
    model.load_state_dict({"core_attention.softmax_offset": torch.tensor([1.0, 2.0]), **extra})
    assert model.core_attention.softmax_offset.tolist() == [1, 2]


def test_a_second_derivative_is_refused(target):
    case = Case().on(target)
    leaves, arguments, _ = local_call(case, target)
    with pytest.raises(RuntimeError, match="create_graph=True"):
        torch.autograd.grad(
            module_for(case, target)(**arguments).sum(), leaves["q"], create_graph=True
        )


def test_off_by_one_survives_construction_on_the_meta_device():
    with torch.device("meta"):
        module = DotProductAttention(2, 8, softmax_type="off-by-one")
    q = torch.zeros(1, 1, 2, 8)
    assert module.to_empty(device="cpu")(q, q, q + 1).eq(0.5).all()


def test_numpy_scalars_are_numbers():
    two, q = np.int64(2), torch.randn(8, 1, 2, 8)
    found = DotProductAttention(two, 4 * two, window_size=(two, 0), softcap=np.float32(2))(q, q, q)
    assert torch.equal(found, DotProductAttention(2, 8, window_size=(2, 0), softcap=2.0)(q, q, q))
