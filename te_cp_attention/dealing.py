"""Deal an optimizer step's packs to replicas and turns by their work. NumPy only; it sends nothing.

Let two replicas have packs that cost [9, 5] and [1, 3]. Dealt, the 9 runs beside the 5, and then
the 1 beside the 3. So the step takes 10 in place of 14, or 12 if they meet in every layer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import arguments as check
from .plan.runs import Ints
from .plan.schedule import Floats, step_time

# A step of more turns is dealt and judged in so many parts or blocks, which bounds the time.
_MOST_TURNS = 64


@dataclass(frozen=True)
class AttentionWork:
    """Some layers in which a token reads its document's earlier tokens."""

    layers: int
    heads: int
    qk_dim: int
    v_dim: int
    most_keys: int | None = None  # a window with the token itself, or a sparse layer's top k

    def flops(self, lengths: Floats) -> float:
        """Two matrix products in the forward, and five in the backward."""
        seen = lengths if self.most_keys is None else np.minimum(lengths, self.most_keys)
        pairs = (seen * (seen + 1) / 2 + (lengths - seen) * seen).sum()
        return float(self.layers * self.heads * 2 * (4 * self.qk_dim + 3 * self.v_dim) * pairs)


@dataclass(frozen=True)
class ModelWork:
    """A recurrent layer costs the same for each token, and so counts only by its parameters."""

    parameters: int  # that a token is multiplied with: of the experts, only those that it reaches
    attention: tuple[AttentionWork, ...] = ()

    def of_pack(self, lengths: Sequence[int] | Ints, tokens: int | None = None) -> float:
        """The FLOPs of its forward and backward. `tokens` counts its padding too."""
        documents = np.asarray(lengths, np.float64)
        rows = float(documents.sum()) if tokens is None else tokens
        return 6.0 * self.parameters * rows + sum(x.flops(documents) for x in self.attention)


def _checked(work: Any) -> Floats:
    wanted = "[turns, replicas] finite numbers, none below 0"
    try:
        costs = np.asarray(work, np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise check.refusal("work", work, wanted) from error
    if costs.ndim != 2 or not costs.size or not (np.isfinite(costs) & (costs >= 0)).all():
        raise check.refusal("work", work, wanted)
    return costs


def _side_by_side(costs: Floats) -> Ints:
    """From the heaviest turn on. The replica with the least work so far takes its heaviest pack."""
    order = (-costs.ravel()).argsort(kind="stable").reshape(costs.shape)
    dealt, loads = np.empty_like(order), np.zeros(costs.shape[1])
    starts = np.unique(np.linspace(0, len(order), _MOST_TURNS + 1).astype(int))
    totals = np.add.reduceat(costs.ravel()[order], starts[:-1])
    for start, stop, total in zip(starts, starts[1:], totals, strict=False):
        takers = loads.argsort(kind="stable")
        dealt[start:stop, takers] = order[start:stop]
        loads[takers] += total
    return dealt


def _heaviest_in_the_middle(order: Ints) -> Ints:
    """A pipeline fills on its first turns and drains on its last, so those should be short."""
    return np.concatenate([order[::2][::-1], order[1::2]])


def step_times(costs: Floats, stages: int) -> Floats:
    """Of `[turns, orders, replicas]`: for each order, with replicas apart and in lockstep."""
    if stages == 1 or len(costs) <= _MOST_TURNS:
        return np.stack(step_time(costs, stages), 1)
    whole = np.pad(costs, ((0, -len(costs) % _MOST_TURNS), (0, 0), (0, 0)))
    blocks = whole.reshape(-1, _MOST_TURNS, *costs.shape[1:]).swapaxes(0, 1)
    return np.stack(step_time(blocks, stages), 2).sum(0)


def deal_packs(work: Any, pipeline_stages: int = 1) -> Ints:
    """Which pack each replica should run in each turn, as `[turns, replicas]`.

    `work` has that shape too, with the cost of each pack as it came, in any unit. The result holds
    every pack once, as `turn * replicas + replica`. It is the given order unless another is faster,
    and is no slower whether or not the replicas meet in every layer.
    """
    costs, stages = _checked(work), check.integer("pipeline_stages", pipeline_stages, 1, 1024)
    given = np.arange(costs.size).reshape(costs.shape)
    at_home = np.take_along_axis(given, (-costs).argsort(0, kind="stable"), 0)
    # Among equals the first wins, in which the fewest packs travel.
    orders = np.stack([given, *map(_heaviest_in_the_middle, (at_home, _side_by_side(costs)))], 1)
    times = step_times(costs.ravel()[orders], stages)
    # Sums in another order differ in their last bits.
    times = (times / max(times.max(), np.finfo(float).tiny)).round(9)
    is_no_slower = (times <= times[0]).all(1)
    return orders[:, np.where(is_no_slower, times.sum(1), np.inf).argmin()]
