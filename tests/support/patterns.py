"""Random masks of each named kind, beside their meanings written pair by pair."""

from itertools import pairwise

import numpy as np

from te_cp_attention import Mask

from .shapes import cuts


def dense_documents(
    real, rooms, causal=True, window_size=None, spans=(), chunk=None, sink_tokens=0
):
    seen, span_of = np.zeros((rooms[-1], rooms[-1]), bool), np.full(rooms[-1], -1)
    for number, (start, stop) in enumerate(() if spans is None else spans):
        span_of[start:stop] = number
    left, right = (np.inf if side < 0 else side for side in window_size or (-1, -1))
    for start, length in zip(rooms, np.diff(real), strict=False):
        query, key = np.arange(length)[:, None], np.arange(length)
        span = span_of[start : start + length]
        block = key <= query + (0 if causal else right)
        block |= (span[:, None] == span) & (span >= 0)
        block &= key >= query - left
        block &= key // (chunk or length or 1) == query // (chunk or length or 1)
        block |= (key < sink_tokens) & (key <= query)
        seen[start : start + length, start : start + length] = block
    return seen


def paths_of(lengths, parents):
    """For each node, the tokens from the root to its end."""
    paths = []
    for (start, stop), parent in zip(pairwise(np.cumsum([0, *lengths])), parents, strict=True):
        paths.append((paths[parent] if parent >= 0 else []) + list(range(start, stop)))
    return paths


def dense_tree(lengths, parents, window_size=None):
    seen, left = np.zeros((sum(lengths), sum(lengths)), bool), (window_size or [sum(lengths)])[0]
    for path in paths_of(lengths, parents):
        for position, token in enumerate(path):
            seen[token, path[max(0, position - left) : position + 1]] = True
    return seen


def dense_intervals(starts, stops):
    key = np.arange(starts.shape[1])
    return ((starts[:, :, None] <= key) & (key < stops[:, :, None])).any(0)


def random_documents(rng, tokens, multiple=1):
    rooms = [multiple * cut for cut in cuts(rng, 0, tokens // multiple, 3)]
    lengths = [rng.choice([room, room, rng.randint(0, room)]) for room in np.diff(rooms)]
    spans = [
        span
        for start, length in zip(rooms, lengths, strict=False)
        for span in pairwise(cuts(rng, start, start + length, 6) if length else ())
        if rng.random() < 0.6
    ]
    rng.shuffle(spans)
    causal, some = rng.random() < 0.8, lambda: rng.randint(0, max(tokens // 4, 2))
    window = rng.choice([-1, some()]), 0 if causal else rng.choice([-1, some()])
    options = {
        "causal": causal,
        "window_size": rng.choice([None, window]),
        "spans": rng.choice([None, spans, spans]),
        "chunk": rng.choice([None, 1 + some()]),
        "sink_tokens": rng.choice([0, some()]),
    }
    real = np.cumsum([0, *lengths])
    mask = Mask.documents(real, cu_seqlens_padded=rooms, **options)
    return mask, dense_documents(real, rooms, **options)


def random_nodes(rng, tokens):
    bounds = sorted(rng.randint(0, tokens) for _ in range(rng.randint(0, 12)))
    lengths = np.diff([0, *bounds, tokens]).tolist()
    return lengths, [rng.choice([n - 1, rng.randint(-1, n - 1)]) for n in range(len(lengths))]


def random_tree(rng, tokens, multiple=1):
    nodes, window = random_nodes(rng, tokens), rng.choice([None, (rng.randint(0, tokens // 2), 0)])
    return Mask.tree(*nodes, window_size=window), dense_tree(*nodes, window)


def random_intervals(rng, tokens, multiple=1):
    """Ends that stand still, move with the query, climb in steps, or jump about."""
    query = np.arange(tokens)

    def end():
        step, shift = rng.randint(1, 9), rng.randint(-tokens // 3, tokens // 3)
        noise = [rng.randint(0, tokens) for _ in query]
        ways = 0 * query, query + 1, query + shift, (query // step + 1) * step, noise
        return np.clip(rng.choice([*ways, np.full(tokens, noise[0])]), 0, tokens)

    starts, stops = np.sort([[end() for _ in range(count)] for count in [rng.randint(1, 3)] * 2], 0)
    return Mask.intervals(starts, stops), dense_intervals(starts, stops)


PATTERNS = random_documents, random_tree, random_intervals


def named(kind, unit):
    """Of `96 * unit` tokens."""
    real, rooms = unit * np.array([[0, 37, 45, 93], [0, 40, 48, 96]])
    spans = unit * np.array([(2, 9), (9, 11), (20, 37), (41, 47), (50, 71), (80, 84)])
    if kind.startswith("tree"):
        nodes = unit * np.array([20, 9, 7, 11, 5, 14, 12, 18]), [-1, 0, 1, 1, 0, -1, 5, 5]
        window = (15 * unit, 0) if "window" in kind else None
        return Mask.tree(*nodes, window_size=window), dense_tree(*nodes, window)
    if kind == "block diffusion":  # The noisy half, and then the clean one; one row sees nothing.
        query, half, size = np.arange(96 * unit), 48 * unit, 6 * unit
        block, is_noisy = query % half // size * size, query < half
        starts = np.stack([block * is_noisy, 0 * query + half])
        stops = np.stack([(block + size) * is_noisy, np.where(is_noisy, half + block, query + 1)])
        stops[:, 5] = starts[:, 5]
        return Mask.intervals(starts, stops), dense_intervals(starts, stops)
    options = {
        "spans": {"spans": spans},
        "spans in a window": {"spans": spans, "window_size": (5 * unit, 0)},
        "chunks and sink tokens": {"chunk": 13 * unit, "sink_tokens": 3},
        "sink tokens and a window": {"window_size": (6 * unit, 0), "sink_tokens": 4},
    }[kind]
    mask = Mask.documents(real, cu_seqlens_padded=rooms, **options)
    return mask, dense_documents(real, rooms, **options)


KINDS = (
    *("spans", "spans in a window", "chunks and sink tokens", "sink tokens and a window"),
    *("tree", "tree in a window", "block diffusion"),
)
