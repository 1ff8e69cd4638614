"""Slices that lie one below the other and see mostly the same keys.

A kernel's sequences cannot share keys, so `n` such steps would need `n` copies of them.
"""

import numpy as np

from ..plan.slices import UNBOUNDED, Slices

# Merging one more result into a row costs about as much as copying this many keys.
KEYS_PER_ROW = 4


def overhead(x: Slices) -> int:
    return int((KEYS_PER_ROW * (x.q1 - x.q0) + x.k1 - x.k0).sum())


def factored(x: Slices) -> Slices:
    """The same pairs. Neighbours give the keys that they share to one rectangle, level by level."""
    leftovers = []
    while x.size > 1:
        first, stop = x.shared_keys
        first, stop = np.maximum(first[:-1], first[1:]), np.minimum(stop[:-1], stop[1:])
        touches = (x.q1[:-1] == x.q0[1:]) & (x.document[:-1] == x.document[1:])
        pays = touches & (stop - first >= KEYS_PER_ROW * (x.q1[1:] - x.q0[:-1]))
        number = np.arange(len(pays))
        in_a_row = number - np.maximum.accumulate(np.where(pays, -1, number))
        (at,) = (in_a_row % 2).nonzero()  # A slice joins only one of its neighbours.
        if not len(at):
            break
        first, stop = first[at], stop[at]
        for part in x.take(at), x.take(at + 1):
            leftovers += [part._replace(k1=first).trimmed(), part._replace(k0=stop).trimmed()]
        columns = np.array(x)
        shared = x.q0[at], x.q1[at + 1], first, stop, -UNBOUNDED, UNBOUNDED, x.document[at]
        columns[:, at] = Slices.of(*shared)
        x = Slices(*np.delete(columns, at + 1, 1))
    return Slices.union([x, *leftovers])
