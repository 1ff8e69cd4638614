"""What the planner hands to the executor: one rank's exchanges and kernel calls."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from ..backends.tile import Shape, Tile
from ..indexing import DeviceArray, HeadSplit, Rows


class Placement(NamedTuple):
    """How tokens lie on the ranks, and what the user allows. Only `rank` differs between ranks."""

    size: int = 1
    rank: int = 0
    layout: str = "zigzag"
    comm_type: str = "auto"
    a2a_size: int = 1  # of the inner group, for "a2a+p2p"
    link_gb_per_s: float = 350.0
    save_moved: bool = True  # False: save only tensors shaped like the caller's, for compilers


class Strategy(NamedTuple):
    head_ranks: int  # ranks that trade tokens for heads; 1 is no relayout
    peers_per_stage: int  # ranks whose keys are held at one time
    waves: int = 1  # parts of the relayout, so that one travels while another is computed
    teams: int = 1  # of the head ranks; each takes whole documents, and deals only their heads


class Overlap(Enum):
    """How a list of row selections covers a tensor, and so how their results add up."""

    NONE = "each row once: assign"
    SHALLOW = "each row is summed in one step: fp32 arithmetic, stored in the input's dtype"
    DEEP = "running sums: stored in fp32"


@dataclass(frozen=True, eq=False)
class PlannedCall:
    rows: Rows  # of the queries; several copies are equal tiles, and run as a batch
    keys: Rows  # of the stage's keys
    tile: Tile
    documents: DeviceArray | None = None  # of each segment, for ALiBi's slopes


@dataclass(frozen=True, eq=False)
class Fetch:
    """One all-to-all of K/V rows. Their gradients return along the same route."""

    send: Rows  # local keys, grouped by destination
    send_counts: list[int]
    receive_counts: list[int]
    overlap: Overlap  # of the calls' keys
    saved: bool = False  # so few that backward keeps them, instead of fetching them again


@dataclass(frozen=True, eq=False)
class Stage:
    fetch: Fetch | None  # None: this rank's own keys
    calls: list[PlannedCall]


@dataclass(frozen=True, eq=False)
class Schedule:
    """Attention for the queries that a rank holds after any relayout."""

    stages: list[Stage]
    row_overlap: Overlap
    key_overlap: Overlap
    shapes: list[Shape]  # stands for the calls of every rank, so all ranks refuse alike


@dataclass(frozen=True, eq=False)
class Move:
    """One all-to-all that trades this rank's tokens of all heads for all tokens of some heads."""

    split: HeadSplit
    rows: Rows  # of the local tokens
    slots: slice  # of each rank's block
    order: Rows  # arrived rows -> the merged shard


@dataclass(frozen=True, eq=False)
class Wave:
    schedule: Schedule
    heads: slice  # the query heads that this rank computes, counting padding heads
    kv_heads: int
    documents: DeviceArray | None = None  # their numbers in the pack; None is all, in order
    queries: Move | None = None
    keys: Move | None = None


@dataclass(frozen=True, eq=False)
class Plan:
    strategy: Strategy
    waves: list[Wave]
    # A relayout that duplicates nothing leaves each rank a share as large as its own, so backward
    # keeps that share instead of moving it again.
    saves_moved_queries: bool = False
    saves_moved_keys: bool = False

    def calls(self) -> Iterator[tuple[Wave, PlannedCall]]:
        for wave in self.waves:
            for stage in wave.schedule.stages:
                yield from ((wave, call) for call in stage.calls)
