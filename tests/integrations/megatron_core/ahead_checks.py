"""Packs are planned before their microbatch, and their offsets are not read from the device."""

import contextlib
import itertools
import sys
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.rerun_state_machine import RerunDataIterator
from torch.overrides import handle_torch_function, has_torch_function
from torch.utils.data import DataLoader

from examples import packed_step
from te_cp_attention import uploads
from te_cp_attention.integrations.megatron import disable, enable
from te_cp_attention.integrations.megatron.steps import expected
from te_cp_attention.integrations.megatron.steps.moves import Moves
from te_cp_attention.mixers import convolution, recurrent
from te_cp_attention.mixers.sparse import fetching, selection
from te_cp_attention.runtime import plans
from te_cp_attention.te import boundaries
from tests.support.cudnn_stand_in import launches_of_cudnn
from tests.support.megatron_core import dealt, hybrids, packs, sparse, token_by_token
from tests.support.megatron_core.dealt import loaded, loader, own_packs, run
from tests.support.megatron_core.layers import raises

token_by_token.install()

CACHES = plans._packed_plan, boundaries._understood, convolution.plan_for, recurrent.plan_for
CACHES += fetching.keys_of, selection.plan_for
KNOWN = [[24, 40], [23, 41], [24, 40]]  # Zigzag cuts the second as a whole row.


class Remote(torch.Tensor):
    """A stand-in for a tensor on a GPU. It counts how often our code reads it."""

    is_cpu, reads = False, 0

    def cpu(self):
        Remote.reads += sys._getframe(1).f_globals["__name__"].startswith("te_cp_attention")
        return self.as_subclass(torch.Tensor).clone()


def _with_remote_offsets():
    """For those that a script moves, and those that another TP rank receives."""
    empty = torch.empty

    def remote(x):
        return x.as_subclass(Remote) if x.dtype == torch.int32 and x.dim() == 2 else x

    def cuda(x, **options):
        if has_torch_function([x]):
            return handle_torch_function(cuda, [x], x, **options)
        return x if isinstance(x, Remote) else remote(x.clone())

    stack = contextlib.ExitStack()
    # The first microbatch is not followed.
    stack.enter_context(mock.patch.object(expected, "COMPARED_ON_HOST", len(KNOWN) - 1))
    stack.enter_context(mock.patch.object(torch.Tensor, "cuda", cuda))
    stack.enter_context(mock.patch.object(torch, "empty", lambda *x, **y: remote(empty(*x, **y))))
    return stack


def _as_megatron_loads(lengths_of_packs):
    return RerunDataIterator(loader(lengths_of_packs))


def _late_work(chunks, load=_as_megatron_loads, counts_uploads=False):
    """In a step on new packs that follows `KNOWN`: our reads, and what the model still makes."""
    forward, late = GPTModel.forward, []

    def made():
        return (
            sum(cache.cache_info().misses for cache in CACHES) + upload.call_count * counts_uploads
        )

    def counting(*args, **kwargs):
        before = made()
        output = forward(*args, **kwargs)
        late.append(made() - before)
        return output

    with _with_remote_offsets(), mock.patch.object(uploads, "share_tables") as upload:
        run(chunks, [load(KNOWN * 2) for _ in chunks], turns=len(KNOWN) + len(chunks) - 1)
        for cache in CACHES:
            cache.cache_clear()
        Remote.reads = 0
        with mock.patch.object(GPTModel, "forward", counting):
            found = run(chunks, [load(own_packs()) for _ in chunks])
    return Remote.reads, sum(late), found


def _model(block, **fields):
    enable(block)
    return packs.model_for(packs.config_for(**{"num_layers": 2} | fields))


def check_a_new_pack_is_neither_read_back_nor_planned_in_a_layer():
    fields = {"window_size": (5, 0), "window_attn_skip_freq": 2}
    chunks = _model({"layout": "balanced"}, cp=2, **fields)
    reads, late, found = _late_work(chunks)
    assert (reads, late) == (0, 0)
    found = {name: x.clone() for name, x in found.items()}
    # The same script, with offsets that it has never had on the CPU.
    unseen = [x | {"cu_seqlens": x["cu_seqlens"].as_subclass(Remote)} for x in loader(own_packs())]
    with _with_remote_offsets():
        as_read = run(chunks, [RerunDataIterator(iter(unseen))])
    assert Remote.reads >= 4
    assert all(torch.equal(x, found[name]) for name, x in as_read.items())


def check_nothing_is_uploaded_in_a_layer_that_runs_on_cudnn():
    # One strategy, since the first call of each shows the strides of its matrices.
    chunks = _model({"layout": "balanced", "cp_comm_type": "a2a"}, cp=2)
    with launches_of_cudnn() as launches:
        assert _late_work(chunks, counts_uploads=True)[:2] == (0, 0)
    assert launches


def check_a_data_loader_is_planned_for_and_any_other_iterator_is_only_followed():
    def from_a_data_loader(lengths_of_packs):
        return (x for x in DataLoader(lengths_of_packs, batch_size=None, collate_fn=loaded))

    chunks = _model({"layout": "balanced"}, cp=2)
    assert _late_work(chunks, from_a_data_loader)[:2] == (0, 0)
    reads, late, _ = _late_work(chunks, loader)
    assert reads == 0 and late > 0


def check_zigzag_and_whole_rows():
    assert _late_work(_model({}, cp=2))[:2] == (0, 0)


def check_middle_stages_without_cp():
    assert _late_work(_model({}, num_layers=4, pp=2, vpp=2))[:2] == (0, 0)


def check_recurrent_layers():
    enable({"layout": "balanced"})
    chunks = hybrids.model_for("gpt:G*", hybrids.config_for("gpt:G*", cp=2))
    assert _late_work(chunks)[:2] == (0, 0)


def check_sparse_layers():
    for pattern, layout in ("gpt:D*", "balanced"), ("gpt:GD", "balanced"), ("gpt:D", "zigzag"):
        assert _late_work(sparse.model_for(pattern, layout, cp=2))[:2] == (0, 0), pattern


def check_the_key_tells_tensor_parallel_ranks_that_read_no_data():
    for block in {}, {"balance_microbatches": True}:
        reads, late, _ = _late_work(_model(block, tensor_model_parallel_size=2))
        is_reader = parallel_state.get_tensor_model_parallel_rank() == 0
        assert (reads == 0, late == 0) == (is_reader, is_reader or bool(block))
        disable()


OTHER = [8, 56]


def _replacing(batch):
    return batch | packed_step.offsets_as_loaded(OTHER)


def _editing_on_the_cpu(batch):
    other = _replacing(batch)
    return other | {"cu_seqlens": batch["cu_seqlens"].copy_(other["cu_seqlens"])}


def _on_the_device(change):
    def changed(batch):
        other = _replacing(batch)
        return other | {"cu_seqlens": change(batch["cu_seqlens"].cuda(), other)}

    return changed


def _receiving(x, other):
    """As a script whose ranks all load a batch, and then take that of the first."""
    if dist.get_rank() == 0:
        x.copy_(other["cu_seqlens"])
    dist.broadcast(x, 0)
    return x


def _equals_a_run_on_other_offsets(chunks, change, first):
    """From microbatch `first` on, a script puts the offsets of `OTHER` on the device."""
    lengths, turns = KNOWN * 2, itertools.count()

    def forward(data, chunk):
        batch = change(next(data)) if next(turns) >= first else next(data)
        return packed_step.forward_step(iter([batch]), chunk, shape=(1, packs.TOTAL))

    changed = [*loader(lengths[:first]), *map(_replacing, loader(lengths[first:]))]
    wanted = {name: x.clone() for name, x in run(chunks, [iter(changed)], len(lengths)).items()}
    with _with_remote_offsets():
        found = run(chunks, [_as_megatron_loads(lengths)], len(lengths), forward=forward)
    return all(torch.equal(x, found[name]) for name, x in wanted.items())


def check_a_script_that_replaces_offsets_late_keeps_its_own():
    chunks = _model({"layout": "balanced"}, cp=2, num_layers=1)
    assert _equals_a_run_on_other_offsets(chunks, _replacing, first=4)


def check_a_script_that_writes_to_offsets_late_keeps_its_own():
    chunks = _model({"layout": "balanced"}, cp=2, num_layers=1)
    in_place = _on_the_device(lambda x, other: x.copy_(other["cu_seqlens"]))
    computed = _on_the_device(lambda x, other: 0 * x + other["cu_seqlens"])
    for change in _editing_on_the_cpu, in_place, computed:
        assert _equals_a_run_on_other_offsets(chunks, change, first=4)


def check_a_script_that_receives_into_the_offsets_that_it_moved():
    chunks = _model({}, num_layers=1)
    assert _equals_a_run_on_other_offsets(chunks, _on_the_device(_receiving), first=0)


def check_a_late_write_that_torch_does_not_see_stops_the_run_unless_planning_is_off():
    def unseen(x, other):
        x.data.copy_(other["cu_seqlens"])
        return x

    with raises(RuntimeError, "without torch noticing"):
        _equals_a_run_on_other_offsets(_model({}, num_layers=1), _on_the_device(unseen), first=4)
    disable()
    chunks = _model({"plan_ahead": False}, num_layers=1)
    assert _equals_a_run_on_other_offsets(chunks, _on_the_device(unseen), first=4)


def check_without_the_key_a_script_gets_its_own_iterator_and_the_model_no_mode():
    def forward(data, chunk):
        assert data is source
        return packed_step.forward_step(data, chunk, shape=(1, packs.TOTAL))

    def note_modes(*_):
        modes.extend(torch.overrides._get_current_function_mode_stack())

    plain_next, modes = RerunDataIterator.__next__, []
    chunks = _model({}, cp=2, num_layers=1)
    chunks[0].decoder.register_forward_pre_hook(note_modes)
    for source in loader(own_packs()), _as_megatron_loads(own_packs()):
        with dealt.packs_trained_on(chunks[0]) as seen:
            run(chunks, [source], forward=forward)
        assert seen == list(own_packs())
    note_modes()
    assert not any(isinstance(mode, Moves) for mode in modes)
    disable()
    assert RerunDataIterator.__next__ is plain_next


def check_a_script_that_keeps_its_iterator_and_reads_one_batch_ahead():
    kept = []

    def forward(data, chunk):
        if not kept:
            kept.extend([data, next(data)])
        batch, kept[1] = kept[1], next(kept[0])
        return packed_step.forward_step(iter([batch]), chunk, shape=(1, packs.TOTAL))

    chunks = _model({"layout": "balanced"}, cp=2)
    as_read = {name: x.clone() for name, x in run(chunks, [loader(own_packs())]).items()}
    with _with_remote_offsets():
        found = run(chunks, [_as_megatron_loads(own_packs() * 2)], forward=forward)
    assert all(torch.equal(x, found[name]) for name, x in as_read.items())


def check_with_the_key_a_script_may_keep_state_for_each_iterator():
    data = _as_megatron_loads(own_packs())
    turns = {data: 0}

    def forward(given, chunk):
        assert isinstance(given, RerunDataIterator) and given.iterable is data.iterable
        turns[given] += 1
        return packed_step.forward_step(given, chunk, shape=(1, packs.TOTAL))

    run(_model({"balance_microbatches": True}, cp=2, num_layers=1), [data], forward=forward)
    assert turns == {data: 4}


def check_an_iterators_own_error_reaches_every_rank_in_its_turn():
    def ending():
        yield from loader(own_packs()[:2])
        raise LookupError("the epoch is over")

    chunks = _model({"balance_microbatches": True}, cp=2, num_layers=1)
    with dealt.packs_trained_on(chunks[0]) as seen, raises(LookupError, "the epoch is over"):
        run(chunks, [ending()], turns=4)
    assert len(seen) == 2
