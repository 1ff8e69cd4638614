"""Deal a step's rows to replicas and microbatches, so that those with one prefix meet. NumPy only.

Take two prompts of 8 tokens with three answers of 1 each, and room for 12 tokens. Sorted, each row
has a *link*: the tokens that it shares with the row before. They are [0, 8, 8, 0, 8, 8]. The rows
are cut into *runs* at their weakest links, here into two of 11 tokens, and each microbatch takes
whole runs. Unshared, the same rows would fill six microbatches.
"""

import heapq
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from te_cp_attention.dealing import deal_packs
from te_cp_attention.plan.runs import Ints, exclusive_sum
from te_cp_attention.prefixes import prefix_tree

DIGESTS = (
    512  # of the longest row. Replicas compare these, as all tokens would be too many to send.
)
_WEIGHT_OF_A_TOKEN = 24576  # in pairs of a query and a key; verl balances by the same figure
_ODD = 0x9E3779B97F4A7C15

Run = tuple[int, int]


class Room(NamedTuple):
    """What one microbatch may hold."""

    size: int
    counts_rows: bool = False  # or else tokens


def digests_of(tokens: Ints, block: int) -> Ints:
    """One for each `block` tokens of a row. A collision would only spoil the deal."""
    blocks = np.pad(tokens + 1, (0, -len(tokens) % block)).reshape(-1, block).astype(np.uint64)
    return (blocks @ np.full(block, _ODD, np.uint64).cumprod() >> np.uint64(33)).astype(np.int32)


@dataclass(frozen=True)
class SortedRows:
    order: Ints
    lengths: Ints
    links: Ints  # [rows + 1], with 0 at both ends

    @staticmethod
    def of(digests: list[Ints], lengths: Ints, block: int) -> "SortedRows":
        ends = exclusive_sum(np.array([len(row) for row in digests]))
        places = prefix_tree(np.concatenate(digests), np.diff(ends)).places
        order = places[ends[1:] - 1].argsort(kind="stable")
        paths = [places[ends[row] : ends[row + 1]] for row in order]
        shared = [(a[: len(b)] == b[: len(a)]).sum() * block for a, b in pairwise(paths)]
        links = np.minimum([0, *shared], lengths[order])
        return SortedRows(order, lengths[order], np.append(links, 0))

    def tokens(self, run: Run) -> int:
        return int(self.lengths[slice(*run)].sum() - self.links[run[0] + 1 : run[1]].sum())

    def size(self, run: Run, room: Room) -> int:
        return run[1] - run[0] if room.counts_rows else self.tokens(run)

    def work(self, run: Run) -> float:
        return _work(self.lengths[slice(*run)]) - _work(self.links[run[0] + 1 : run[1]])

    def runs(self, room: Room) -> list[Run]:
        """Each takes the rows that fit, and gives back those after its weakest link."""
        runs, start = [], 0
        while start < len(self.order):
            stop = start + 1
            while self.links[stop] and self.size((start, stop + 1), room) <= room.size:
                stop += 1
            stop -= int(self.links[stop:start:-1].argmin())
            runs.append((start, stop))
            start = stop
        return runs

    def halves(self, run: Run) -> list[Run]:
        """At its weakest link, and of several at the one nearest to the middle."""
        cuts = range(run[0] + 1, run[1])
        cut = min(cuts, key=lambda at: (self.links[at], abs(2 * at - sum(run))))
        return [(run[0], cut), (cut, run[1])]


def _work(lengths: Ints) -> float:
    return float((lengths * (lengths + float(_WEIGHT_OF_A_TOKEN))).sum())


def _filled(sizes: dict[Run, int], count: int, room: int) -> list[list[Run]] | None:
    """From the largest run on, each goes to the emptiest microbatch. None if one overflows."""
    microbatches: list[list[Run]] = [[] for _ in range(count)]
    loads = [(0, at) for at in range(count)]
    for run in sorted(sizes, key=sizes.__getitem__, reverse=True):
        load, at = loads[0]
        if load + sizes[run] > room:
            return None
        microbatches[at].append(run)
        heapq.heapreplace(loads, (load + sizes[run], at))
    return microbatches


def _microbatches(rows: SortedRows, room: Room, step: int) -> list[list[Run]] | None:
    """As few as hold the rows, in a multiple of `step`. None may be empty."""
    sizes = {run: rows.size(run, room) for run in rows.runs(room)}
    least = -(-sum(sizes.values()) // (room.size * step)) * step
    for count in range(least, len(rows.order) + 1, step):
        while len(sizes) < count:
            largest = max((run for run in sizes if run[1] - run[0] > 1), key=sizes.__getitem__)
            del sizes[largest]
            sizes |= {run: rows.size(run, room) for run in rows.halves(largest)}
        if microbatches := _filled(sizes, count, room.size):
            return microbatches
    return None


def deal_rows(
    rows: SortedRows, homes: Ints, room: Room, multiple: int = 1, stages: int = 1
) -> list[list[Ints]] | None:
    """For each replica its microbatches, a `multiple` of them, as the numbers of their rows.

    `homes` has the replica that holds each row now. None if the step would get no faster.
    """
    replicas = int(homes.max()) + 1
    microbatches = rows.links.any() and _microbatches(rows, room, replicas * multiple)
    if not microbatches:
        return None
    work = np.array([sum(map(rows.work, runs)) for runs in microbatches])
    order = deal_packs(work.reshape(-1, replicas), stages)
    as_given = max(_work(rows.lengths[homes[rows.order] == home]) for home in range(replicas))
    if work[order].sum(0).max() >= as_given or len(microbatches) == len(homes):
        return None
    members = [np.concatenate([rows.order[slice(*run)] for run in runs]) for runs in microbatches]
    return [[members[at] for at in column] for column in order.T]
