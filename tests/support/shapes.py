"""Random masks and layouts of no named kind, each beside its plain meaning."""

from itertools import pairwise

import numpy as np

from te_cp_attention import Layout, Mask
from te_cp_attention.mask import Contents
from te_cp_attention.plan.ownership import Ownership
from te_cp_attention.plan.slices import Slices


def cuts(rng, first, stop, most):
    inner = rng.sample(range(first + 1, stop), min(rng.randint(0, most), stop - first - 1))
    return [first, *sorted(inner), stop]


def random_mask(rng, tokens):
    """A mask, and the dense `[queries, keys]` tensor that it stands for."""
    offsets, rows, dense = cuts(rng, 0, tokens, 3), [], np.zeros((tokens, tokens), bool)
    distance = np.arange(tokens) - np.arange(tokens)[:, None]
    for document, (first, stop) in enumerate(pairwise(offsets)):
        for _ in range(rng.randint(0, 6)):
            (q0, q1), (k0, k1) = (sorted(rng.randint(first, stop) for _ in "ab") for _ in "qk")
            if rng.random() < 0.3:
                q0, q1, k0, k1 = first, stop, first, stop
            lo, hi = sorted(rng.randint(k0 - q1, k1 - q0) for _ in "ab")
            lo, hi = rng.choice([lo, lo, -tokens]), rng.choice([hi, hi, 0, tokens])
            added = np.zeros_like(dense)
            added[q0:q1, k0:k1] = ((lo <= distance) & (distance <= hi))[q0:q1, k0:k1]
            if not (added & dense).any():
                dense |= added
                rows.append((q0, q1, k0, k1, lo, hi, document))
    slices = Slices(*np.array(rows, np.int64).reshape(-1, 7).T).trimmed()
    offsets, packed = np.array(offsets), rng.random() < 0.6
    return Mask.of(Contents(slices, offsets, offsets, 0 * offsets[1:], packed)), dense


def random_layout(rng, size):
    """A layout, and the positions of each rank."""
    stretches = []  # tokens, first rank, ranks, passes
    for _ in range(rng.randint(1, 3)):  # Each round gives every rank as many tokens.
        share, edges = rng.randint(1, 6), cuts(rng, 0, size, rng.choice([0, 0, 2, size]))
        for first, stop in pairwise(edges):
            for part in np.diff(cuts(rng, 0, share, 1)):
                passes = 2 if part % 2 == 0 and rng.random() < 0.7 else 1
                stretches.append((part * (stop - first), first, stop - first, passes))
    rng.shuffle(stretches)
    owners = []
    for tokens, first, ranks, passes in stretches:
        there = list(range(first, first + ranks))
        owners += np.repeat(there + there[::-1] * (passes - 1), tokens // ranks // passes).tolist()
    lengths, *rest = np.array(stretches).T
    layout = Layout.of(Ownership(size, np.append(0, lengths.cumsum()), *rest))
    return layout, [np.flatnonzero(np.array(owners) == rank) for rank in range(size)]
