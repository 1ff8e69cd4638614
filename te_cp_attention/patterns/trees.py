"""Nodes of tokens that see themselves causally, and all of their ancestors."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..arguments import refusal
from ..offsets import MOST_TOKENS, check_total, entries_of, host_integers, shape_of
from ..plan.problem import Paths
from ..plan.runs import Ints, exclusive_sum, expand_runs
from ..plan.slices import UNBOUNDED, Slices
from .limits import MOST_RANGES, check_ranges, check_slices
from .staircases import factored

NAMES = "lengths and parents"


@dataclass(frozen=True)
class Forest:
    lengths: Ints
    parents: Ints

    @staticmethod
    def of(lengths: Any, parents: Any) -> "Forest":
        wanted = "each node's number of tokens, such as [4096, 1024, 1024]"
        check_slices("lengths", entries_of(lengths))
        sizes = host_integers("lengths", lengths, wanted)
        if sizes.ndim != 1 or not sizes.size or not 0 <= sizes.min() <= sizes.max() <= MOST_TOKENS:
            raise refusal("lengths", lengths, wanted)
        check_total("lengths describes", int(sizes.sum()))
        wanted = f"for each of the {len(sizes)} nodes, the number of its parent or -1"
        if shape_of(parents) != sizes.shape:
            raise refusal("parents", parents, wanted)
        above = host_integers("parents", parents, wanted)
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

    @cached_property
    def _trees(self) -> Ints:
        """Of each node, numbered in the order of the roots."""
        is_root = self.parents < 0
        own = (is_root.cumsum() - 1) * is_root
        return self._above(own) + own

    @property
    def paths(self) -> Paths:
        skipped, trees = self.bounds[:-1] - self.first_positions, self._trees
        (first,) = np.append(True, (np.diff(skipped) != 0) | (np.diff(trees) != 0)).nonzero()
        return Paths(self.bounds[first], skipped[first], trees[first])

    def _without_empty_nodes(self) -> tuple["Forest", Ints]:
        """With the old number of each node. The children of an empty one go to its parent."""
        (kept,), number = self.lengths.nonzero(), np.arange(len(self.lengths))
        heir = np.append(np.where(self.lengths > 0, number, self.parents), -1)
        while (heir != heir[heir]).any():
            heir = heir[heir]
        new_number = np.append((self.lengths > 0).cumsum() - 1, -1)
        return Forest(self.lengths[kept], new_number[heir[self.parents[kept]]]), kept

    def slices(self, left: int) -> Slices:
        """A window reaches `left` positions back along the path."""
        forest, kept = self._without_empty_nodes()
        if not len(kept):
            return Slices(*[kept] * len(Slices._fields))
        # Each tree is a document until here, so that no slice has rows of two.
        x = _slices_of_chains(forest, left, self._trees[kept])
        x = factored(x.take(np.lexsort((x.q0, x.k0))).joined())
        return Slices.union([x._replace(document=self.offsets.searchsorted(x.q0, "right") - 1)])


def _slices_of_chains(forest: Forest, left: int, trees: Ints) -> Slices:
    """A *chain* is a run of nodes that each follow their parent.

    It is one causal slice, and sees the start of one more chain for each fork on its way to the
    root, as far as the window reaches. With the parents [-1, 0, 0, 2], the chains are the nodes 0
    and 1, and 2 and 3; the second has a fork at node 0.
    """
    parents, bounds, position = forest.parents, forest.bounds, forest.first_positions
    number = np.arange(len(parents))
    is_head = (parents != number - 1) | (parents < 0)
    (heads,), head_of = is_head.nonzero(), np.maximum.accumulate(number * is_head)
    # Index -1 stands for no node: it has no fork, and no window reaches it.
    next_fork = np.append(parents[head_of], -1)
    last_position = np.append(position + forest.lengths - 1, -2 * UNBOUNDED)
    earliest_seen = position[heads] - left

    far_fork = next_fork
    for _ in range(MOST_RANGES.bit_length() - 1):  # Each round looks twice as far up.
        far_fork = far_fork[far_fork]
    check_ranges(NAMES, MOST_RANGES + (last_position[far_fork[heads]] >= earliest_seen).any())

    skipped, tree = bounds[:-1] - position, trees[heads]
    q0, q1 = bounds[heads], np.append(bounds[heads[1:]], bounds[-1])
    parts, count = [Slices.of(q0, q1, q0, q1, -left, 0, tree)], len(heads)
    chain, fork = np.arange(len(heads)), next_fork[heads]
    while (is_seen := last_position[fork] >= earliest_seen[chain]).any():
        chain, fork = chain[is_seen], fork[is_seen]
        check_slices(NAMES, count := count + len(chain))
        keys = bounds[head_of[fork]], bounds[fork + 1]
        lo = skipped[fork] - skipped[heads[chain]] - left
        parts.append(Slices.of(q0[chain], q1[chain], *keys, lo, 0, tree[chain]))
        fork = next_fork[fork]
    return Slices.union(parts)
