"""Rows that begin with the same tokens as one tree, so that a prompt is computed once.

Two rows share a token only if they agree up to it *and on the next one*. So each token of the tree
has one target, as in a plain batch: the prompt's last token is repeated at the start of each answer
and predicts that answer's first. The rows `1 2 3 4 5` and `1 2 3 6`, laid end to end, give

    tree tokens   1 2 | 3 4 5 | 3 6        lengths [2, 3, 2], parents [-1, 0, 0]
    sources       0 1   2 3 4   7 8
    counts        2 2   1 1 1   1 1
    places        0 1 2 3 4  and  0 1 5 6

`x[sources]` lays tokens, positions or targets out as the tree, and `y[places]` gives each row its
own results back. The gradient of the latter sums over the rows, as repeated prompts would.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from .arguments import integer, refusal
from .mask import Mask
from .offsets import Offsets, check_count, check_total, entries_of, host_integers
from .plan.runs import Ints, exclusive_sum, expand_runs

# A node costs the rows below it one more range of keys. A few tokens of a chat template do not
# repay that, so a stretch is shared only if it is at least this part of those rows' mean length.
LEAST_SHARE = 1 / 32


@dataclass(frozen=True, eq=False)
class PrefixTree:
    """*Input tokens* are the rows laid end to end. *Tree tokens* end with the padding, if any."""

    mask: Mask  # plain documents, in the order of the rows, if nothing is shared
    sources: Ints  # [tree tokens] an input token that each is; 0 for padding
    places: Ints  # [input tokens] the tree token of each
    counts: Ints  # [tree tokens] the rows that hold each; 0 for padding
    lengths: Ints  # [nodes] with `parents`, what `Mask.tree` takes; padding is a root of its own
    parents: Ints

    @property
    def is_shared(self) -> bool:
        return bool(self.counts.max() > 1)


class _Node(NamedTuple):
    rows: Ints
    start: int  # a position in each of its rows
    stop: int
    parent: int


def prefix_tree(
    tokens: Any, lengths: Offsets, *, keys: Any = None, multiple: int = 1
) -> PrefixTree:
    """`tokens` are the ids of rows with these `lengths`, laid end to end without padding.

    `keys`, `[tokens]` or `[tokens, n]` integers, must agree too for a token to be shared. They
    stand for all else that its results depend on, such as a digest of its picture.
    The tree is padded to a `multiple` of tokens, such as the CP size.
    """
    sizes, columns = _checked(tokens, lengths, keys)
    multiple, offsets = integer("multiple", multiple), exclusive_sum(sizes)
    nodes = list(_nodes([columns[start:stop] for start, stop in pairwise(offsets)]))
    if all(len(node.rows) == 1 for node in nodes):
        nodes.sort(key=lambda node: node.rows[0])
    widths = np.array([node.stop - node.start for node in nodes])
    bounds = exclusive_sum(widths)
    places = np.empty(len(columns), np.int64)
    for node, (first, last) in zip(nodes, pairwise(bounds), strict=True):
        for start in offsets[node.rows]:
            places[start + node.start : start + node.stop] = np.arange(first, last)
    sources = expand_runs(np.array([offsets[node.rows[0]] + node.start for node in nodes]), widths)
    parents, padding = np.array([node.parent for node in nodes]), int(-bounds[-1] % multiple)
    if padding:
        widths, parents = np.append(widths, padding), np.append(parents, -1)
    if len(sources) < len(places):
        mask = Mask.tree(widths, parents)
    else:
        mask = Mask.documents(exclusive_sum(widths))
    sources = np.pad(sources.astype(np.int64), (0, padding))
    counts = np.bincount(places, minlength=len(sources))
    return PrefixTree(mask, sources, places, counts, widths, parents)


def _checked(tokens: Any, lengths: Any, keys: Any) -> tuple[Ints, Ints]:
    """The lengths, and for each token a row of all that must agree."""
    wanted = "the ids of at least one token, with the rows laid end to end in one dimension"
    check_total("tokens holds", entries_of(tokens))
    ids = host_integers("tokens", tokens, wanted)
    if ids.ndim != 1 or not ids.size:
        raise refusal("tokens", tokens, wanted)
    wanted = f"each row's number of tokens, which sum to the {len(ids)} of tokens"
    check_count("lengths", entries_of(lengths))
    sizes = host_integers("lengths", lengths, wanted)
    if sizes.ndim != 1 or ((sizes < 0) | (sizes > len(ids))).any() or sizes.sum() != len(ids):
        raise refusal("lengths", lengths, wanted)
    if keys is None:
        return sizes, ids[:, None]
    wanted = f"integers of the shape [{len(ids)}] or [{len(ids)}, n]: one or several for each token"
    check_total("keys holds", entries_of(keys))
    extra = host_integers("keys", keys, wanted)
    if extra.ndim not in (1, 2) or len(extra) != len(ids):
        raise refusal("keys", keys, wanted)
    return sizes, np.column_stack([ids, extra])


def _shared_by(one: Ints, other: Ints) -> int:
    """How many tokens two rows can share."""
    both = min(len(one), len(other))
    differs = (one[:both] != other[:both]).any(1)
    if differs.any():
        return max(int(differs.argmax()) - 1, 0)
    return both if len(one) == len(other) else both - 1


def _nodes(rows: list[Ints]) -> Iterator[_Node]:
    """Depth first, so that a row's tokens lie close together. None is empty."""
    sizes = np.array([len(row) for row in rows])
    # Once the rows are sorted, any run of them shares what its least alike neighbours do.
    order = np.array(sorted(sizes.nonzero()[0], key=lambda row: rows[row].tobytes()))
    shared = np.array([_shared_by(rows[one], rows[other]) for one, other in pairwise(order)])
    pending, count = [(0, len(order), 0, -1)], 0
    while pending:
        first, last, start, parent = pending.pop()
        members, between = order[first:last], shared[first : last - 1]
        stop = int(between.min() if len(between) else sizes[members[0]])
        least = LEAST_SHARE * sizes[members].mean() if len(members) > 1 else 1
        if stop - start >= least:
            yield _Node(members, start, stop, parent)
            start, parent, count = stop, count, count + 1
        if len(members) > 1:
            cuts = [first, *(first + 1 + (between == stop).nonzero()[0]), last]
            pending += [(*run, start, parent) for run in pairwise(cuts)][::-1]
