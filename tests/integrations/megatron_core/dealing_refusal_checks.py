"""What `balance_microbatches` cannot follow is refused by name, and the key is never ignored."""

import sys
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

from examples import packed_step
from te_cp_attention.integrations.megatron import SwitchError, disable, enable, layer_spec, verify
from tests.support.megatron_core import packs, steps
from tests.support.megatron_core.dealt import loaded, loader, own_packs, run
from tests.support.megatron_core.layers import raises

KEY = {"balance_microbatches": True}


def _model(**fields):
    enable(KEY)
    return packs.model_for(packs.config_for(**{"num_layers": 2} | fields))


def _forward(data, chunk):
    return packed_step.forward_step(data, chunk, shape=(1, packs.TOTAL))


def check_settings_that_would_train_differently():
    chunks, data = _model(cp=2), loader(own_packs())
    settings = {
        "calculate_per_token_loss": False,
        "moe_router_load_balancing_type": ["aux_loss", "global_aux_loss"],
        "moe_enable_routing_replay": True,
        "sequence_packing_scheduler": "dp_balanced",
        "dynamic_context_parallel": True,
    }
    for name, value in settings.items():
        changed = mock.patch.multiple(chunks[0].config, num_moe_experts=2, **{name: value})
        with changed, raises(SwitchError, f"balance_microbatches is true, but {name}="):
            run(chunks, [data])
    graphed = mock.patch.object(chunks[0].config, "cuda_graph_impl", "full_iteration")
    with graphed, raises(SwitchError, "full_iteration"):
        run(chunks, [data])
    with raises(SwitchError, "collect_non_loss_data=True"):
        run(chunks, [data], collect_non_loss_data=True)
    # A stand-in for Megatron-LM's module of that name.
    arguments = SimpleNamespace(_GLOBAL_ARGS=SimpleNamespace(logits_load_directory="teacher"))
    stored_logits = mock.patch.dict(sys.modules, {"megatron.training.global_vars": arguments})
    with stored_logits, raises(SwitchError, "--logits-load-directory"):
        run(chunks, [data])
    assert len(list(data)) == 4


def check_the_key_is_never_ignored():
    with raises(SwitchError, "the switch is not on with it"):
        steps.gpt(steps.small_config(), layer_spec(get_gpt_layer_local_spec(), KEY))
    (chunk,) = chunks = _model()
    verify()
    (document,) = packs.documents_of([8])
    with torch.no_grad():
        packs.call(chunk, document, None)
    with raises(SwitchError, "ran outside Megatron's schedules"):
        verify()
    run(chunks, [loader([[64]])], turns=1, forward_only=True)
    verify()
    with raises(SwitchError, "ran outside Megatron's schedules"):
        packs.call(chunk, document, None)
    disable()
    with raises(SwitchError, "the switch is not on with it"):
        run(chunks, [loader([[64]])], turns=1)


def check_a_loss_that_normalizes_each_microbatch():
    def forward(data, chunk):
        return _forward(data, chunk)[0], lambda losses: (losses.mean(), {})

    with raises(SwitchError, "returns no count of tokens"):
        run(_model(), [loader([[64]] * 4)], forward=forward)


def check_a_script_that_takes_other_than_one_batch():
    chunks = _model()

    def twice(data, chunk):
        next(data)
        return _forward(data, chunk)

    for count, forward in (0, lambda _, chunk: _forward(loader([[64]]), chunk)), (2, twice):
        with raises(SwitchError, f"took {count} batches"):
            run(chunks, [loader([[64]] * 8)], forward=forward)


def check_a_script_that_keeps_a_batch_or_its_iterator_for_the_next_turn():
    chunks, kept = _model(), [loaded([64])]

    def one_behind(data, chunk):
        kept.append(next(data))
        return _forward(iter([kept.pop(0)]), chunk)

    with raises(SwitchError, "had kept from an earlier turn"):
        run(chunks, [loader([[n, 64 - n] for n in (8, 16, 24, 30)])], forward=one_behind)

    def from_the_first(data, chunk):
        iterators.append(data)
        return _forward(iterators[0], chunk)

    iterators = []
    with raises(SwitchError, "after the forward step that got it had returned"):
        run(chunks, [loader([[64]] * 4)], forward=from_the_first)


def check_an_iterator_may_communicate_only_with_other_replicas():
    def talking(group):
        for batch in loader(own_packs()):
            dist.all_reduce(torch.zeros(1), group=group)
            yield batch

    chunks = _model(cp=2, num_layers=1)
    with raises(SwitchError, r"communicates with its own replica's ranks \(allreduce\)"):
        run(chunks, [talking(parallel_state.get_context_parallel_group())])
    run(chunks, [talking(parallel_state.get_data_parallel_group())])


def check_batches_that_cannot_be_dealt_stop_every_rank():
    chunks = _model(cp=2)
    with raises(SwitchError, "neither cu_seqlens nor tokens"):
        run(chunks, [iter(range(4))])
    with raises(SwitchError, "is NoneType, and not an iterator"):
        run(chunks, [None])
    with raises(SwitchError, "cannot be pickled"):
        run(chunks, [iter([loaded([64]) | {"decode": lambda: None}] * 4)])
    rows = [packs.cut_dense(document) for document in packs.documents_of([64] * 4)]
    with raises(SwitchError, "slicer has cut already"):
        run(chunks, [iter(rows)])


def check_pipelines_that_expect_other_lengths():
    chunks = _model(pp=2)
    with raises(SwitchError, r"replicas differ in \(micro_batch_size, seq_length\)"):
        run(chunks, [loader(own_packs())], total=64 + parallel_state.get_data_parallel_rank())


def check_a_middle_stage_that_finds_its_offsets_elsewhere():
    """They would be those of the pack that it had before the deal."""
    chunks = _model()  # which stands in for such a stage, so that all ranks raise together
    chunks[0].pre_process = chunks[0].post_process = False
    chunks[0].decoder.pre_process = False
    received = mock.patch.object(chunks[0], "set_input_tensor")
    chunks[0].decoder.set_input_tensor(torch.zeros(packs.TOTAL, 1, 32))
    with received, raises(SwitchError, "took 0 batches"):
        run(chunks, [loader([[64]] * 4)], forward=lambda _, x: _forward(loader([[1, 63]]), x))
