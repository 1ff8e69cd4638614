"""Run each of Megatron's schedules with a forward step of ours around the script's."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from threading import get_ident
from typing import Any
from weakref import WeakKeyDictionary

from torch.nn import Module

from te_cp_attention.config import Config
from te_cp_attention.integrations.megatron.layouts.objections import framework_layout
from te_cp_attention.integrations.megatron.layouts.patching import replace_everywhere
from te_cp_attention.integrations.megatron.steps import expected, objections, progress
from te_cp_attention.integrations.megatron.steps.deals import Deal
from te_cp_attention.integrations.megatron.steps.feeds import Feed, feed_for
from te_cp_attention.integrations.megatron.steps.packs import Pack, offsets_in, pack_in
from te_cp_attention.integrations.megatron.steps.planning import plan_pack
from te_cp_attention.integrations.megatron.steps.replicas import Replica, replica_of
from te_cp_attention.integrations.megatron.steps.work import unwrapped

_SCHEDULES = (
    "forward_backward_no_pipelining",
    "forward_backward_pipelining_without_interleaving",
    "forward_backward_pipelining_with_interleaving",
)
# For each chunk and kind of pack. A script may treat padding or a short pack in its own way, which
# the other packs do not show.
Records = defaultdict[Any, expected.Record]


@dataclass
class _Step:
    forward_step: Callable[..., Any]  # the script's
    chunks: list[Module]
    layout: str
    records: Records
    deal: Deal | None
    plans_ahead: bool
    feeds: dict[int, Feed]  # It holds them, so that their identity lasts.
    turns: Counter[int] = field(default_factory=Counter)  # begun, by each chunk
    planned: set[Pack] = field(default_factory=set)

    def forward(self, source: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        turn, reads = self.turns[id(model)], 0
        self.turns[id(model)] += 1
        callers = {get_ident()}  # A script may keep its feed, and read on later or in a thread.

        plain_take = functools.partial(next if self.deal is None else self.deal.next_from, source)

        def take() -> Any:
            nonlocal reads
            reads += 1
            batch = plain_take()
            if get_ident() in callers:
                # The GPU is busy with the microbatch before, until the script first waits for it.
                if self.deal is None:
                    self._expect(pack_in(batch), model, scope)
                expected.watch(offsets_in(batch))
            return batch

        with ExitStack() as scope:
            scope.callback(callers.clear)
            if self.deal is not None:
                self._expect(self.deal.pack_for(turn), model, scope)
            feed = source
            if hasattr(source, "__next__"):
                feed = self.feeds[id(source)] = feed_for(source, take)
                # A feed that outlives its microbatch must not keep the model alive.
                scope.callback(feed_for, source, plain_take)
            result = self.forward_step(feed, model, *args, **kwargs)
        if self.deal is None:
            return result
        # Offsets that are not the dealt pack's show that a middle stage has other data.
        has_other_offsets = self._record_of(self.deal.pack_for(turn), model).has_differed
        self.deal.check_reads(reads, needs_data=_is_an_end(model) or has_other_offsets)
        self._plan(self.deal.pack_for(turn + 1), model)
        output, loss = result
        return output, loss and (lambda *x, **y: objections.require_a_count(loss(*x, **y)))

    def _expect(self, pack: Pack | None, model: Any, scope: ExitStack) -> None:
        self._plan(pack, model)
        record = self._record_of(pack, model)
        scope.enter_context(expected.expecting(pack, record, may_trust=self.plans_ahead))

    def _record_of(self, pack: Pack | None, model: Any) -> expected.Record:
        return self.records[id(model), pack and (pack.is_padded, pack.is_short)]

    def _plan(self, pack: Pack | None, model: Any) -> None:
        record = self._record_of(pack, model)
        is_due = self.plans_ahead and pack not in self.planned and not record.has_differed
        if is_due and pack and record.arrival:
            self.planned.add(pack)
            plan_pack(pack, record.arrival, self.layout, self.chunks)


def _is_an_end(model: Any) -> bool:
    """Whether this chunk takes the tokens, or gives the loss."""
    model = unwrapped(model)
    return getattr(model, "pre_process", True) or getattr(model, "post_process", True)


def _listed(x: Any) -> list[Any]:
    return x if isinstance(x, list) else [x]


class _Follower:
    def __init__(self, settings: Config) -> None:
        self.settings, self.is_on = settings, True
        self.replicas: WeakKeyDictionary[Module, Replica] = WeakKeyDictionary()
        self.feeds: dict[bool, dict[int, Feed]] = {}  # of the latest step, and evaluation
        self.records: defaultdict[Any, Records] = defaultdict(lambda: defaultdict(expected.Record))

    def around(self, schedule: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(schedule)
        def following(**arguments: Any) -> Any:
            if not self.is_on:  # Someone has kept this function past `disable`.
                return schedule(**arguments)
            with progress.in_step(is_training=not arguments.get("forward_only")):
                return schedule(**arguments | {"forward_step_func": self._step(arguments).forward})

        return following

    def _step(self, arguments: dict[str, Any]) -> _Step:
        from megatron.core.utils import get_model_config

        chunks, forward_step = _listed(arguments["model"]), arguments["forward_step_func"]
        config, forward_only = get_model_config(chunks[0]), bool(arguments.get("forward_only"))
        deal = None
        # An evaluation's caller may pair each output with the batch that it gave.
        if self.settings.balance_microbatches and not forward_only:
            deal = self._deal(arguments, chunks, config)
        # A script may make its function anew for each step, but not that function's code.
        function = getattr(forward_step, "func", forward_step)
        records = self.records[getattr(function, "__code__", type(function)), forward_only]
        layout = self.settings.layout or framework_layout(config)
        # Those of the step before stay only if this one has their iterators again.
        sources, before = (
            map(id, _listed(arguments["data_iterator"])),
            self.feeds.get(forward_only, {}),
        )
        feeds = self.feeds[forward_only] = {at: before[at] for at in sources if at in before}
        plans_ahead = self.settings.plan_ahead is not False
        return _Step(forward_step, chunks, layout, records, deal, plans_ahead, feeds)

    def _deal(self, arguments: dict[str, Any], chunks: list[Module], config: Any) -> Deal:
        objections.refuse_config(config)
        objections.refuse_step(arguments)
        if chunks[0] not in self.replicas:
            objections.refuse_layers(chunks)
            self.replicas[chunks[0]] = replica_of(chunks, arguments.get("pg_collection"))
        source = _listed(arguments["data_iterator"])[0]
        is_fixed = config.pipeline_model_parallel_size > 1 and not config.variable_seq_lengths
        shape = (arguments["micro_batch_size"], arguments["seq_length"]) if is_fixed else None
        return Deal(self.replicas[chunks[0]], source, arguments["num_microbatches"], shape)


def follow_steps(settings: Config, undo: ExitStack) -> None:
    from megatron.core.pipeline_parallel import schedules

    if settings.plan_ahead is False and not settings.balance_microbatches:
        return
    follower, originals = _Follower(settings), [getattr(schedules, name) for name in _SCHEDULES]
    replace_everywhere({original: follower.around(original) for original in originals}, undo)
    undo.callback(setattr, follower, "is_on", False)
    undo.enter_context(progress.awaiting_steps(bool(settings.balance_microbatches)))
