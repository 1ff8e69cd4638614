"""One step's batches, as `balance_microbatches` deals them.

Each replica's leader reads the step, and the leaders find the deal. They tell it to their other
ranks, which apply it to an iterator once the script first reads that. So all stages follow one deal
whatever their batches hold, and an iterator that the script leaves alone is not advanced.
"""

from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist

from te_cp_attention.integrations.dealer import KEY, traded
from te_cp_attention.integrations.errors import SwitchError
from te_cp_attention.integrations.megatron.steps.objections import cannot_deal, reading_alone
from te_cp_attention.integrations.megatron.steps.packs import Pack, pack_in, rows_in
from te_cp_attention.integrations.megatron.steps.parcels import Parcel
from te_cp_attention.integrations.megatron.steps.replicas import Replica
from te_cp_attention.plan.runs import Ints

Shape = tuple[int, int] | None  # None where pipeline stages need not know it beforehand


def _read(source: Any, count: int) -> tuple[list[Parcel], Exception | None]:
    """With what the iterator raised, if it did, for the script to get in its own turn.

    Never more than the step, so that a checkpoint's place in the data stays right.
    """
    if not hasattr(source, "__next__"):
        what = f"the first stage's data_iterator is {type(source).__name__}, and not an iterator"
        raise cannot_deal(what, "Pass the batches through it")
    parcels: list[Parcel] = []
    while len(parcels) < count:
        try:
            batch = next(source)
        except SwitchError:
            raise
        except Exception as error:
            return parcels, error
        parcels.append(Parcel.of(batch))
    return parcels, None


class _Load(NamedTuple):
    """What a leader knows of one batch."""

    parcel: Parcel
    pack: Pack | None
    shape: Shape  # that its own replica's pipeline expects


class Deal:
    """All ranks make one together, as a step begins. `source` is the first chunk's iterator."""

    order: Ints | None  # None if the step runs as it came
    packs: list[Pack | None]  # for each turn of this replica

    def __init__(self, replica: Replica, source: Any, turns: int, shape: Shape) -> None:
        self._replica, self._turns = replica, turns
        self._waiting: dict[int, deque[Parcel]] = {}  # by the iterator that they came from
        self._endings: dict[int, Exception] = {}
        found: Any = None
        if dist.get_rank() == replica.leader:
            try:
                found = self._lead(source, shape)
            except SwitchError as error:
                found = error
        if isinstance(found := replica.from_leader(found), SwitchError):
            raise found
        self.order, self.packs = found

    def _lead(self, source: Any, shape: Shape) -> tuple[Ints | None, list[Pack | None]]:
        dealer = self._replica.dealer
        try:
            with reading_alone(self._replica.waiting):
                parcels, ending = _read(source, self._turns)
            self._endings |= {} if ending is None else {id(source): ending}
            loads = [_Load(x, pack_in(x.on_cpu()), shape) for x in parcels]
            work = [self._work_of(load) for load in loads]
        except SwitchError:
            dealer.order_for([])  # The other leaders are waiting in that call.
            raise
        if (order := dealer.order_for(work)) is not None:
            loads = traded(loads, order, dealer.group)
        if others := [load.shape for load in loads if load.shape != shape]:
            what = f"replicas differ in (micro_batch_size, seq_length), as {shape} and {others[0]}"
            raise cannot_deal(what, "Set variable_seq_lengths=True")
        self._waiting[id(source)] = deque(load.parcel for load in loads)
        return order, [load.pack for load in loads]

    def _work_of(self, load: _Load) -> float:
        if (pack := load.pack or rows_in(load.parcel.on_cpu())) is None:
            what = "a batch has neither cu_seqlens nor tokens of [rows, length] to weigh it by"
            raise cannot_deal(what, "Have the data iterator give them in a dict")
        if load.pack is None and not self._replica.has_seen_rows:
            self._replica.has_seen_rows = True
            if (say := self._replica.dealer.say) is not None:
                say(f"{KEY} finds no cu_seqlens in a batch, and takes each row for one document")
        return self._replica.work.of_pack(np.diff(pack.stored))

    def pack_for(self, turn: int) -> Pack | None:
        return self.packs[turn] if turn < len(self.packs) else None

    def next_from(self, source: Any) -> Any:
        if self.order is not None and id(source) not in self._waiting:
            self._waiting[id(source)] = deque(self._followed(source, self.order))
        if waiting := self._waiting.get(id(source)):
            return waiting.popleft().opened()
        if id(source) in self._endings:
            raise self._endings.pop(id(source))
        if self.order is not None and len(self.order) == self._turns:
            what = f"one data iterator is read too often for a step of {self._turns} microbatches"
            raise cannot_deal(what, "Give each chunk its own, with one batch for each microbatch")
        return next(source)

    def _followed(self, source: Any, order: Ints) -> list[Parcel]:
        parcels, ending = _read(source, len(order))
        if len(parcels) < len(order):
            what = (
                f"a data iterator of rank {dist.get_rank()} ends after {len(parcels)} of the "
                f"{len(order)} batches that the first stage has in this step"
            )
            raise cannot_deal(what, "Give all stages the same batches") from ending
        return traded(parcels, order, self._replica.dealer.group)

    def check_turn(self, turn: int, reads: int, offsets: Ints | None, needs_data: bool) -> None:
        """After a forward step, whose model got `offsets`. Other data would not be dealt."""
        pack = self.pack_for(turn)
        is_other = pack is not None and offsets is not None and not pack.lies_at(offsets)
        # Other offsets show that a middle stage needs data too.
        if reads > 1 or (
            not reads and (needs_data or is_other) and self._replica.is_first_of_stage
        ):
            what = f"the forward step took {reads} batches from its data_iterator"
            raise cannot_deal(what, "Take one for each microbatch, on each stage that needs data")
        # A script may join a pack's documents into one, which proves nothing.
        earlier = (x for x in self.packs[:turn] if x is not None and len(x.stored) > 2)
        if is_other and offsets is not None and any(x.lies_at(offsets) for x in earlier):
            what = "the forward step ran a batch that it had kept from an earlier turn"
            raise cannot_deal(what, "Prefetch inside the data iterator")
