"""What the planner hands over: one rank's steps, over numbered buffers.

Overlap is only the order of the steps. The interpreter, the cost model and `plan` all read them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from .problem import Strategy, Tensors
from .runs import Rows
from .tile import Shape
from .tiling import Call

# The buffers that the operator provides. Steps number theirs from GIVEN on.
Q, K, V, BIAS, SINKS, HIDDEN, SLOPES, SEED, MAX_LOGIT, DOUT, DLSE, DSINKS = range(12)
HEAD_GROUP, KEY_GROUP, GIVEN = range(12, 15)


class Place(NamedTuple):
    """A `[tokens, batch, heads, dim]` tensor, or a part of one. An LSE has a `dim` of 0."""

    buffer: int
    tokens: int
    batch: int
    heads: int
    dim: int
    dtype: str = "input"  # or "sum", which is at least fp32; "bias"; "bool"
    rows: Rows | None = None  # None is all
    first_head: int = 0
    column: int | None = None  # in a message, whose rows hold several tensors side by side

    @property
    def selected(self) -> int:
        return self.tokens if self.rows is None else self.rows.count

    def at(self, rows: Rows) -> "Place":
        return tuple.__new__(Place, (*self[:6], rows, *self[7:]))  # `_replace` is slow.

    def half(self, which: int) -> "Place":
        return self._replace(heads=self.heads // 2, first_head=which * self.heads // 2)


class Deal(NamedTuple):
    """Each of `heads`, `repeat` times, then zeros, dealt to `ranks` ranks in blocks of `slots`."""

    heads: int
    repeat: int
    ranks: int
    slots: int

    @property
    def is_exact(self) -> bool:
        return self.heads == self.ranks * self.slots


class New(NamedTuple):
    target: Place


class Fill(NamedTuple):
    target: Place
    value: float


class Copy(NamedTuple):
    """Rows that the target repeats are summed in fp32, in order, and rounded once."""

    target: Place
    source: Place
    add: bool = False


class Spread(NamedTuple):
    """Fill a message with each rank's slots of `x` from `first_slot` on; or, `back`, undo it."""

    message: Place
    x: Place
    deal: Deal
    first_slot: int
    back: bool = False


class Post(NamedTuple):
    """Start an all-to-all, among the ranks that trade heads or those that trade keys."""

    message: Place
    arrived: Place
    sent: list[int]  # rows, by rank
    received: list[int]
    by_heads: bool
    transfer: int  # the buffer that holds its handle


class Wait(NamedTuple):
    """It names both buffers, so that neither is freed before."""

    message: Place
    arrived: Place
    transfer: int


class Attend(NamedTuple):
    """One kernel call. It makes the buffers `out` and `lse`."""

    call: Call
    number: int  # for dropout's seed; the same in both passes
    first_head: int  # of the caller's
    out: Place
    lse: Place
    q: Place
    k: Place
    v: Place
    bias: Place | None = None
    hidden: Place | None = None


class AttendBackward(NamedTuple):
    """It makes `dq`, `dk` and `dv`, and adds to `dbias`. `out` and `lse` are the merged ones."""

    call: Call
    number: int
    first_head: int
    dq: Place
    dk: Place
    dv: Place
    dbias: Place | None
    dout: Place
    q: Place
    k: Place
    v: Place
    out: Place
    lse: Place
    dlse: Place | None = None
    bias: Place | None = None
    hidden: Place | None = None


class Merge(NamedTuple):
    """Fold attention over further keys into `out` and `lse`, computing in fp32."""

    out: Place
    lse: Place
    other_out: Place
    other_lse: Place


class Sink(NamedTuple):
    """A sink is one more key with a value of zero. With `dout`, add to its gradient instead."""

    first_head: int
    out: Place
    lse: Place
    dout: Place | None = None
    dlse: Place | None = None


Step = New | Fill | Copy | Spread | Post | Wait | Attend | AttendBackward | Merge | Sink


@dataclass(frozen=True, eq=False)
class Program:
    strategy: Strategy
    tensors: Tensors
    forward: list[Step]
    out: Place
    lse: Place | None  # if this rank's rows ever have one
    saved: list[Place]  # what `backward` reads of what `forward` got or made
    # A shape, query heads and K/V heads. They stand for every rank's calls, so all refuse alike.
    demands: list[tuple[Shape, int, int]]
    write_backward: Callable[[], tuple[list[Step], list[Place]]]

    @cached_property
    def _backward(self) -> tuple[list[Step], list[Place]]:
        """Written when first needed: a GPU waits for a new pack's forward, but not for this."""
        return self.write_backward()

    @property
    def backward(self) -> list[Step]:
        return self._backward[0]

    @property
    def gradients(self) -> list[Place]:
        """Of Q, K, V and perhaps the bias."""
        return self._backward[1]
