"""Packs are planned before their microbatch, and their offsets are not read from the device."""

import contextlib
import itertools
import sys
from unittest import mock

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel

from examples import packed_step
from te_cp_attention.integrations.megatron import disable, enable
from te_cp_attention.integrations.megatron.steps import expected
from te_cp_attention.mixers import convolution, recurrent
from te_cp_attention.runtime import plans
from te_cp_attention.te import boundaries
from tests.support.megatron_core import dealt, hybrids, packs, token_by_token
from tests.support.megatron_core.dealt import loaded, loader, own_packs, run
from tests.support.megatron_core.layers import raises

token_by_token.install()

CACHES = plans._packed_plan, boundaries._understood, convolution.plan_for, recurrent.plan_for
KNOWN = [[24, 40], [23, 41]]  # Zigzag cuts the second as a whole row.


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

    stack = contextlib.ExitStack()
    stack.enter_context(mock.patch.object(expected, "COMPARED_ON_HOST", len(KNOWN)))
    stack.enter_context(mock.patch.object(torch.Tensor, "cuda", lambda x, **_: remote(x.clone())))
    stack.enter_context(mock.patch.object(torch, "empty", lambda *x, **y: remote(empty(*x, **y))))
    return stack


def _late_work(chunks):
    """In a step on new packs that follows `KNOWN`: our reads, and plans made inside the model."""
    forward, late = GPTModel.forward, []

    def counting(*args, **kwargs):
        before = sum(cache.cache_info().misses for cache in CACHES)
        output = forward(*args, **kwargs)
        late.append(sum(cache.cache_info().misses for cache in CACHES) - before)
        return output

    with _with_remote_offsets():
        run(chunks, [loader(KNOWN) for _ in chunks], turns=len(KNOWN))
        for cache in CACHES:
            cache.cache_clear()
        Remote.reads = 0
        with mock.patch.object(GPTModel, "forward", counting):
            found = run(chunks, [loader(own_packs()) for _ in chunks])
    return Remote.reads, sum(late), found


def _model(block, **fields):
    enable(block)
    return packs.model_for(packs.config_for(**{"num_layers": 2} | fields))


def check_a_new_pack_is_neither_read_back_nor_planned_in_a_layer():
    fields = {"window_size": (5, 0), "window_attn_skip_freq": 2}
    chunks = _model({"layout": "balanced"}, cp=2, **fields)
    reads, late, found = _late_work(chunks)
    assert (reads, late) == (0, 0)
    # The same script, with batches in which nothing can find the offsets.
    hidden = [mock.MagicMock(__getitem__=lambda _, k, x=x: x[k]) for x in loader(own_packs())]
    with _with_remote_offsets():
        as_read = run(chunks, [iter(hidden)])
    assert Remote.reads >= 4
    assert all(torch.equal(x, found[name]) for name, x in as_read.items())


def check_zigzag_and_whole_rows():
    assert _late_work(_model({}, cp=2))[:2] == (0, 0)


def check_middle_stages_without_cp():
    assert _late_work(_model({}, num_layers=4, pp=2, vpp=2))[:2] == (0, 0)


def check_recurrent_layers():
    enable({"layout": "balanced"})
    chunks = hybrids.model_for("gpt:G*", hybrids.config_for("gpt:G*", cp=2))
    assert _late_work(chunks)[:2] == (0, 0)


def check_the_key_tells_tensor_parallel_ranks_that_read_no_data():
    for block in {}, {"balance_microbatches": True}:
        reads, late, _ = _late_work(_model(block, tensor_model_parallel_size=2))
        is_told = bool(block) or parallel_state.get_tensor_model_parallel_rank() == 0
        assert (reads == 0, late == 0) == (is_told, is_told)
        disable()


def _changing(first):
    """From microbatch `first` on, this script puts the offsets of another pack on the device."""
    count = itertools.count()

    def forward(data, chunk):
        batch = next(data)
        if next(count) >= first:
            batch = batch | packed_step.offsets_as_loaded([8, 56])
        return packed_step.forward_step(iter([batch]), chunk, shape=(1, packs.TOTAL))

    return forward


def check_offsets_that_change_later_stop_the_run():
    chunks, data = _model({}, num_layers=1), loader(KNOWN * 2)
    with _with_remote_offsets(), raises(RuntimeError, "not those that the data iterator gave"):
        run(chunks, [data], turns=2 * len(KNOWN), forward=_changing(len(KNOWN)))
    assert len(list(data)) == len(KNOWN) - 1


def check_a_script_that_changes_offsets_early_keeps_its_own():
    chunks = _model({"layout": "balanced"}, cp=2)
    changed = [loaded(x) | packed_step.offsets_as_loaded([8, 56]) for x in (KNOWN * 2)[1:]]
    as_read = run(chunks, [iter([loaded(KNOWN[0]), *changed])])
    as_read = {name: x.clone() for name, x in as_read.items()}
    with _with_remote_offsets():
        found = run(chunks, [loader(KNOWN * 2)], forward=_changing(1))
    assert all(torch.equal(x, found[name]) for name, x in as_read.items())


def check_without_the_key_a_script_reads_its_own_iterator_as_before():
    class Source:
        def __init__(self):
            self.given, self.note = [], None

        def __next__(self):
            self.given.append(loaded(own_packs()[len(self.given)]))
            return self.given[-1]

    def forward(data, chunk):
        assert isinstance(data, Source) and data
        before = len(data.given)
        data.note = batch = next(data)
        assert batch is source.given[-1] is source.note and len(source.given) == before + 1
        turns.append(before)
        return packed_step.forward_step(iter([batch]), chunk, shape=(1, packs.TOTAL))

    chunks, source, turns = _model({}, cp=2), Source(), []
    with dealt.packs_trained_on(chunks[0]) as seen:
        run(chunks, [source], forward=forward)
    assert (seen, turns) == (list(own_packs()), [0, 1, 2, 3])


def check_a_script_that_keeps_its_iterator_and_reads_one_batch_ahead():
    kept = []

    def forward(data, chunk):
        if not kept:
            kept.extend([data, next(data)])
        batch, kept[1] = kept[1], next(kept[0], None)
        return packed_step.forward_step(iter([batch]), chunk, shape=(1, packs.TOTAL))

    chunks = _model({"layout": "balanced"}, cp=2)
    as_read = {name: x.clone() for name, x in run(chunks, [loader(own_packs())]).items()}
    with _with_remote_offsets():
        found = run(chunks, [loader(own_packs())], forward=forward)
    assert all(torch.equal(x, found[name]) for name, x in as_read.items())


def check_a_script_that_keeps_state_for_each_iterator():
    keys, data = [], loader(own_packs())

    def forward(given, chunk):
        assert given == data and given in {data} and not hasattr(given, "__len__")
        keys.append(id(given))
        return packed_step.forward_step(given, chunk, shape=(1, packs.TOTAL))

    chunks = _model({}, num_layers=1)
    for _ in range(2):
        run(chunks, [data], turns=2, forward=forward)
    assert keys == keys[:1] * 4


def _equals_a_run_that_reads_back(chunks, batches, forward):
    as_read = run(chunks, [iter(batches())], turns=4, forward=forward())
    as_read = {name: x.clone() for name, x in as_read.items()}
    with _with_remote_offsets():
        found = run(chunks, [iter(batches())], turns=4, forward=forward())
    return all(torch.equal(x, found[name]) for name, x in as_read.items())


def check_a_script_that_changes_offsets_later_may_turn_planning_off():
    for block in {}, {"balance_microbatches": True}:
        chunks = _model(block | {"plan_ahead": False}, num_layers=1)
        assert _equals_a_run_that_reads_back(
            chunks, lambda: loader(KNOWN[:1] * 4), lambda: _changing(3)
        )
        disable()


def check_a_late_change_in_place_and_a_late_short_pack_are_read_back():
    def editing():
        count = itertools.count()

        def forward(data, chunk):
            batch = next(data)
            if next(count) == 3:
                batch["cu_seqlens"][0, 1] += 2
            return packed_step.forward_step(iter([batch]), chunk, shape=(1, packs.TOTAL))

        return forward

    def extending():
        def forward(data, chunk):
            batch = next(data) | packed_step.offsets_as_loaded(KNOWN[0])
            return packed_step.forward_step(iter([batch]), chunk, shape=(1, packs.TOTAL))

        return forward

    def ending_short():
        short = loaded(KNOWN[0]) | packed_step.offsets_as_loaded([24, 30])
        return [*loader(KNOWN[:1] * 3), short]

    chunks = _model({}, num_layers=1)
    assert _equals_a_run_that_reads_back(chunks, lambda: loader(KNOWN[:1] * 4), editing)
    assert _equals_a_run_that_reads_back(chunks, ending_short, extending)


def check_an_iterators_own_error_reaches_every_rank_in_its_turn():
    def ending():
        yield from loader(own_packs()[:2])
        raise LookupError("the epoch is over")

    chunks = _model({"balance_microbatches": True}, cp=2, num_layers=1)
    with dealt.packs_trained_on(chunks[0]) as seen, raises(LookupError, "the epoch is over"):
        run(chunks, [ending()], turns=4)
    assert len(seen) == 2
