"""Nodes of tokens that see themselves causally, and all of their ancestors."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..arguments import refusal
from ..offsets import MOST_TOKENS, check_total, host_integers
from ..plan.runs import Ints, exclusive_sum, expand_runs
from ..plan.slices import Slices
from .limits import check_ranges, check_slices
from .staircases import factored

NAMES = "lengths and parents"


@dataclass(frozen=True)
class Forest:
    lengths: Ints
    parents: Ints

    @staticmethod
    def of(lengths: Any, parents: Any) -> "Forest":
        wanted = "each node's number of tokens, such as [4096, 1024, 1024]"
        sizes = host_integers("lengths", lengths, wanted)
        if sizes.ndim != 1 or not sizes.size or not 0 <= sizes.min() <= sizes.max() <= MOST_TOKENS:
            raise refusal("lengths", lengths, wanted)
        check_slices("lengths", len(sizes))
        check_total("lengths describes", int(sizes.sum()))
        wanted = f"for each of the {len(sizes)} nodes, the number of its parent or -1"
        above = host_integers("parents", parents, wanted)
        if above.shape != sizes.shape:
            raise refusal("parents", parents, wanted)
        is_faulty = (above < -1) | (above >= np.arange(len(above)))
        if is_faulty.any():
            at = is_faulty.argmax()
            raise ValueError(
                f"parents[{at}]={above[at]} cannot be used. A parent must come earlier than its "
                "child, or be -1 for a root."
            )
        return Forest(sizes, above)

    @cached_property
    def bounds(self) -> Ints:
        return exclusive_sum(self.lengths)

    def _above(self, values: Ints) -> Ints:
        """For each node, the sum over its ancestors. Each round looks twice as far up."""
        totals, up = np.append(values, 0), np.append(self.parents, -1)
        while up.max() >= 0:
            totals, up = totals + totals[up], up[up]
        return totals[:-1] - values

    @cached_property
    def first_positions(self) -> Ints:
        return self._above(self.lengths)

    def positions(self) -> Ints:
        """Of each token, on its path from the root."""
        return expand_runs(self.first_positions, self.lengths)

    @cached_property
    def _groups(self) -> Ints:
        """The first node of each run of nodes that is related to no other run."""
        number = np.arange(len(self.parents))
        earliest = np.where(self.parents < 0, number, self.parents)
        return (np.minimum.accumulate(earliest[::-1])[::-1] == number).nonzero()[0]

    @property
    def offsets(self) -> Ints:
        """Of its documents: single trees, or trees whose nodes are mixed."""
        return np.append(self.bounds[self._groups], self.bounds[-1])

    @property
    def weights(self) -> Ints:
        """For each document, the length of a causal one whose rows see as many keys."""
        twice = np.add.reduceat(
            self.lengths * (2 * self.first_positions + self.lengths), self._groups
        )
        return twice // np.maximum(np.diff(self.offsets), 1)

    def slices(self, left: int) -> Slices:
        """A window reaches `left` positions back along the path.

        A *chain* is a run of nodes that each follow their parent. It is one causal slice, and sees
        the start of one more chain for each fork on its way to the root.
        """
        number, bounds = np.arange(len(self.parents)), self.bounds
        is_head = (self.parents != number - 1) | (self.parents < 0)
        check_ranges(NAMES, int((self._above(is_head.astype(np.int64)) + is_head).max()))
        (heads,), head_of = is_head.nonzero(), np.maximum.accumulate(number * is_head)
        stored_later = bounds[:-1] - self.first_positions
        q0, q1 = bounds[heads], np.append(bounds[heads[1:]], bounds[-1])
        document = self._groups.searchsorted(heads, "right") - 1
        parts, count = [Slices.of(q0, q1, q0, q1, -left, 0, document)], len(heads)
        chain, fork = np.arange(len(heads)), self.parents[heads]
        while len(chain := chain[fork >= 0]):
            check_slices(NAMES, count := count + len(chain))
            fork = fork[fork >= 0]
            keys = bounds[head_of[fork]], bounds[fork + 1]
            lo = stored_later[fork] - stored_later[heads[chain]] - left
            parts.append(Slices.of(q0[chain], q1[chain], *keys, lo, 0, document[chain]))
            fork = self.parents[head_of[fork]]
        x = Slices.union(parts)
        return factored(x.take(np.lexsort((x.q0, x.k0))).joined())
