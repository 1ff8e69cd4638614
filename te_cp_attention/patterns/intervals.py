"""Any ranges of keys, given for each query."""

from typing import Any

import numpy as np

from ..arguments import refusal
from ..offsets import check_total, host_integers, shape_of
from ..plan.runs import Ints
from ..plan.slices import Slices
from .limits import check_ranges, check_slices
from .staircases import factored, overhead

NAMES = "starts and stops"


def checked_intervals(starts: Any, stops: Any) -> tuple[Ints, Ints]:
    wanted = "integer positions of shape [intervals, tokens]"
    shape = shape_of(starts)
    if len(shape) != 2 or 0 in shape:
        raise refusal("starts", starts, wanted)
    if shape_of(stops) != shape:
        raise refusal("stops", stops, f"the shape of starts, {shape}")
    count, tokens = shape
    check_ranges(NAMES, count)
    check_total(f"{NAMES} describe", tokens)
    start, stop = host_integers("starts", starts, wanted), host_integers("stops", stops, wanted)
    is_faulty = (start < 0) | (stop < start) | (stop > tokens)
    if is_faulty.any():
        at = divmod(int(is_faulty.argmax()), tokens)
        raise ValueError(
            f"starts{list(at)}={start[at]} and stops{list(at)}={stop[at]} are out of range. They "
            f"need 0 <= start <= stop <= {tokens}; an unused interval has start == stop."
        )
    return start, stop


def _without_overlaps(start: Ints, stop: Ints) -> tuple[Ints, Ints]:
    """Each query's intervals in order, and each without the keys of those before it."""
    if len(start) == 1:
        return start, stop
    order = np.where(start < stop, start, start.shape[1]).argsort(0, kind="stable")
    start, stop = np.take_along_axis(start, order, 0), np.take_along_axis(stop, order, 0)
    start[1:] = np.maximum(start[1:], np.maximum.accumulate(stop[:-1]))
    return start, stop


def _trapezoids(start: Ints, stop: Ints) -> Slices:
    """One for each run of queries over which both ends stand still, or move with the query."""
    tokens, start, stop = start.shape[1], start.ravel(), stop.ravel()
    is_used, left, right = start < stop, np.diff(start), np.diff(stop)
    is_smooth = ((left | right) >> 1 == 0) & is_used[1:] & is_used[:-1]
    is_smooth[tokens - 1 :: tokens] = False
    goes_on = is_smooth.copy()
    goes_on[1:] &= ~is_smooth[:-1] | ((left[1:] == left[:-1]) & (right[1:] == right[:-1]))
    (first,) = (is_used & np.append(True, ~goes_on)).nonzero()
    check_slices(NAMES, len(first))
    (last,) = (is_used & np.append(~goes_on, True)).nonzero()
    top, bottom = first % tokens, last % tokens
    band = start[last] - bottom, stop[first] - 1 - top
    return Slices.of(top, bottom + 1, start[first], stop[last], *band, 0)


def slices_of_intervals(start: Ints, stop: Ints) -> Slices:
    """Many masks are causal but for a few later keys, and simplest when cut along the diagonal."""
    x = _trapezoids(*_without_overlaps(start, stop))
    halves = x._replace(hi=np.minimum(x.hi, 0)), x._replace(lo=np.maximum(x.lo, 1))
    ways = [x], [half.trimmed() for half in halves]
    return min((Slices.union([factored(y.joined()) for y in way]) for way in ways), key=overhead)
