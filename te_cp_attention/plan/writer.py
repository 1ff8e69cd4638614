"""The parts that a program is written from: buffers, exchanges and running sums."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum
from typing import TypeVar

import numpy as np

from .program import GIVEN, Copy, Fill, Merge, New, Place, Post, Step, Wait
from .routes import Route
from .runs import Rows

Item = TypeVar("Item")
Posted = TypeVar("Posted")


class Writer:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.buffers = GIVEN

    def number(self) -> int:
        self.buffers += 1
        return self.buffers - 1

    def named(self, like: Place, tokens: int, dtype: str | None = None) -> Place:
        """For a step that makes its own buffer."""
        return Place(self.number(), tokens, like.batch, like.heads, like.dim, dtype or like.dtype)

    def new(self, like: Place, tokens: int, dtype: str | None = None) -> Place:
        place = self.named(like, tokens, dtype)
        self.steps.append(New(place))
        return place

    def copy(self, target: Place, source: Place, add: bool = False) -> Place:
        self.steps.append(Copy(target, source, add))
        return target

    def taken(self, x: Place, rows: Rows) -> Place:
        """`x[rows]` as a view: of `x` for ranges, and else of a copy."""
        if not rows.runs:
            return x.at(rows)
        copy = self.copy(self.new(x, rows.count), x.at(rows))
        return copy.at(Rows(rows.count, 0, rows.copies, rows.count // rows.copies))

    def converted(self, x: Place, dtype: str) -> Place:
        return x if x.dtype == dtype else self.copy(self.new(x, x.tokens, dtype), x)


class Exchange:
    """One message, with a part like each of `likes`. Fill `parts`, then `post`, then `wait`.

    Tensors share a message, because a second one would hold up the kernel queued behind it.
    """

    def __init__(self, w: Writer, route: Route, likes: Sequence[Place], back: bool = False) -> None:
        self.w, self.route, self.likes = w, route, likes
        self.sent = route.received if back else route.sent
        self.received = route.sent if back else route.received
        self.message, self.parts = self._allocate(sum(self.sent))

    def _allocate(self, tokens: int) -> tuple[Place, list[Place]]:
        number, (_, _, batch, _, _, dtype, *_) = self.w.number(), self.likes[0]
        parts, width = [], 0
        for x in self.likes:
            parts.append(Place(number, tokens, batch, x.heads, x.dim, dtype, None, 0, width))
            width += x.heads * (x.dim or 1)
        whole = Place(number, tokens, batch, 1, width, dtype, None, 0, 0)
        self.w.steps.append(New(whole))
        return whole, parts

    def post(self) -> "Exchange":
        self.arrived, self.parts = self._allocate(sum(self.received))
        self.transfer, by_heads = self.w.number(), self.route.order is not None
        post = Post(self.message, self.arrived, self.sent, self.received, by_heads, self.transfer)
        self.w.steps.append(post)
        return self

    def wait(self) -> list[Place]:
        self.w.steps.append(Wait(self.message, self.arrived, self.transfer))
        return self.parts


def one_ahead(
    items: Iterable[Item], post: Callable[[Item], Posted]
) -> Iterator[tuple[Item, Posted]]:
    """Yield each item once the next is posted too, so that its work hides the next transfer."""
    waiting: list[tuple[Item, Posted]] = []
    for item in items:
        waiting.append((item, post(item)))
        if len(waiting) == 2:
            yield waiting.pop(0)
    yield from waiting


class Overlap(Enum):
    """How a list of row selections covers a tensor, and so how their results add up."""

    NONE = "each row in one term: assign"
    SHALLOW = "each row is summed in one step: fp32 arithmetic, stored in the input's dtype"
    DEEP = "running sums: stored in fp32"


def overlap_of(terms: list[Rows], tokens: int, covering: bool = False) -> Overlap:
    """`covering`: every row is known to be in some term."""
    total = sum([rows.count for rows in terms])
    distinct = all(rows.distinct for rows in terms)
    if len(terms) == 1 and (covering or terms[0].covered == tokens):
        return Overlap.NONE
    if total == tokens and distinct and covering:
        return Overlap.NONE
    if len(terms) <= 2 and (total != tokens or not distinct):
        return Overlap.SHALLOW
    if total > 2 * tokens or not terms:
        return Overlap.DEEP
    start, length = np.concatenate([rows.flat() for rows in terms], 1)
    start, stop = np.sort(start), np.sort(start + length)
    if total == tokens and (start[1:] >= stop[:-1]).all():
        return Overlap.NONE
    return Overlap.SHALLOW if len(terms) <= 2 or (start[2:] >= stop[:-2]).all() else Overlap.DEEP


class Sum:
    """Of terms that each cover some rows of a tensor like `like`, perhaps `into` a given place."""

    def __init__(self, w: Writer, like: Place, overlap: Overlap, into: Place | None = None) -> None:
        self.w, self.like, self.overlap, self.into = w, like, overlap, into
        self.dtype = "sum" if overlap is Overlap.DEEP else like.dtype
        self.total: Place | None = None

    def started(self, fill: float | None) -> Place:
        if self.total is None:
            is_given = self.into is not None and self.into.dtype == self.dtype
            self.total = self.into if is_given else None
            self.total = self.total or self.w.new(self.like, self.like.tokens, self.dtype)
            if fill is not None and self.overlap is not Overlap.NONE:
                self.w.steps.append(Fill(self.total, fill))
        return self.total

    def takes_whole(self, rows: Rows) -> bool:
        return self.total is None and rows.is_all_of(self.like.tokens)

    def add(self, rows: Rows, term: Place) -> None:
        """May keep `term`, and later write to it."""
        if self.takes_whole(rows) and self.into is None and term.column is None:
            self.total = self.w.converted(term, self.dtype)
        elif rows.count:
            is_assigned = self.takes_whole(rows) or self.overlap is Overlap.NONE
            self.w.copy(self.started(None if is_assigned else 0).at(rows), term, not is_assigned)

    def result(self) -> Place:
        total = self.started(0)
        if self.into is None:
            return self.w.converted(total, self.like.dtype)
        return total if total is self.into else self.w.copy(self.into, total)


def merge(out: Sum, lse: Sum, rows: Rows, other_out: Place, other_lse: Place) -> None:
    """Attention over all keys is a sum too, with each term weighted by its LSE."""
    if out.takes_whole(rows) or out.overlap is Overlap.NONE:
        out.add(rows, other_out)
        lse.add(rows, other_lse)
    else:
        totals = out.started(0).at(rows), lse.started(-np.inf).at(rows)
        out.w.steps.append(Merge(*totals, other_out, other_lse))
