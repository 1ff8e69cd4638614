"""Run each of Megatron's schedules with a forward step of ours around the script's."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from torch.nn import Module

from te_cp_attention.config import Config
from te_cp_attention.integrations.megatron.layouts.objections import framework_layout
from te_cp_attention.integrations.megatron.layouts.patching import replace_everywhere
from te_cp_attention.integrations.megatron.steps import expected, loaders, objections, progress
from te_cp_attention.integrations.megatron.steps.deals import Deal
from te_cp_attention.integrations.megatron.steps.feeds import lending
from te_cp_attention.integrations.megatron.steps.packs import Pack, pack_in
from te_cp_attention.integrations.megatron.steps.planning import plan_pack
from te_cp_attention.integrations.megatron.steps.replicas import Replica, replica_of
from te_cp_attention.integrations.megatron.steps.work import unwrapped

_SCHEDULES = (
    "forward_backward_no_pipelining",
    "forward_backward_pipelining_without_interleaving",
    "forward_backward_pipelining_with_interleaving",
)
Records = defaultdict[int, expected.Record]  # for each chunk


@dataclass
class _Step:
    forward_step: Callable[..., Any]  # the script's
    chunks: list[Module]
    layout: str
    records: Records
    deal: Deal | None
    plans_ahead: bool
    turns: Counter[int] = field(default_factory=Counter)  # begun, by each chunk
    planned: set[tuple[bytes, bytes]] = field(default_factory=set)

    def forward(self, source: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        def run(given: Any) -> tuple[Any, expected.Microbatch]:
            with expected.microbatch_of(model, self.records[id(model)], self.plans_ahead) as seen:
                return self.forward_step(given, model, *args, **kwargs), seen

        if self.deal is not None:
            return self._dealt(self.deal, source, model, run)
        # The GPU is busy with the microbatch before, until the script first waits for it.
        with loaders.listening(lambda batch: self._plan(pack_in(batch), model)):
            return run(source)[0]

    def _dealt(self, deal: Deal, source: Any, model: Any, run: Callable[[Any], Any]) -> Any:
        turn = self.turns[id(model)]
        self.turns[id(model)] += 1
        self._plan(deal.pack_for(turn), model)
        with lending(source, deal.next_from) as loan:
            (output, loss), seen = run(loan.feed)
        deal.check_turn(turn, loan.reads, seen.stored, needs_data=_is_an_end(model))
        self._plan(deal.pack_for(turn + 1), model)
        return output, loss and (lambda *x, **y: objections.require_a_count(loss(*x, **y)))

    def _plan(self, pack: Pack | None, model: Any) -> None:
        arrival = self.records[id(model)].arrival
        if not (self.plans_ahead and pack and arrival):
            return
        if (key := (pack.real.tobytes(), pack.stored.tobytes())) not in self.planned:
            self.planned.add(key)
            plan_pack(pack, arrival, self.layout, self.chunks)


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
        plans_ahead = self.settings.plan_ahead is not False
        return _Step(forward_step, chunks, layout, records, deal, plans_ahead)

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
    loaders.watch_loaders(undo)
    undo.enter_context(progress.awaiting_steps(bool(settings.balance_microbatches)))
