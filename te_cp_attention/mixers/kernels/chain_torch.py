"""The chain in plain torch. It takes `q` and `k` decayed, and a natural logarithm by channel."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from ...plan.recurrence import CHUNK
from ...plan.runs import Ints
from .protocol import Scan, Walk


def _chunks(job: list[int], back: bool) -> Iterator[tuple[int, slice]]:
    start, length, first_chunk, _, _ = job
    for at in range(0, length, CHUNK)[:: -1 if back else 1]:
        yield first_chunk + at // CHUNK, slice(start + at, start + min(at + CHUNK, length))


def _read(rows: Tensor, state: Tensor) -> Tensor:
    return torch.einsum("thk,hvk->thv", rows, state)


def _written(values: Tensor, rows: Tensor) -> Tensor:
    return torch.einsum("thv,thk->hvk", values, rows)


def _step(walk: Walk, rows: slice, state: Tensor, values: Tensor | None) -> tuple[Tensor, Tensor]:
    """The state after a chunk, and the chunk's values or their gradient."""
    kept = state * walk.decay[rows.stop - 1, :, None].exp()
    if walk.q is None or walk.dout is None:
        assert values is not None
        values = values if walk.w is None else values - _read(walk.w[rows], state)
        return kept + _written(values, walk.k[rows]), values
    kept = kept + walk.scale * _written(walk.dout[rows], walk.q[rows])
    if walk.w is None or values is None:
        return kept, walk.dout[rows]
    values = values + _read(walk.k[rows], state)
    return kept - _written(values, walk.w[rows]), values


def summarize(walk: Walk, jobs: Ints, summaries: Tensor) -> None:
    """The map is what becomes of an identity below the state, for which all values are 0."""
    back, (_, _, height, key_dim) = walk.dout is not None, summaries.shape
    for job in jobs.tolist():
        state, extra = torch.zeros_like(summaries[:, 0]), 0
        if not back and walk.values is not None:
            extra = height - walk.values.size(2)
            state[:, -extra:] = 1 if walk.w is None else torch.eye(key_dim).to(state)
        for _, rows in _chunks(job, back):
            values = walk.values
            values = None if values is None else torch.nn.functional.pad(values[rows], (0, extra))
            state, _ = _step(walk, rows, state, values)
        summaries[:, job[3 if back else 4]] = state


def run(walk: Walk, jobs: Ints, first: Tensor | None, states: Tensor) -> None:
    back = walk.dout is not None
    for job in jobs.tolist():
        slot = job[4 if back else 3]
        state = torch.zeros_like(states[0]) if first is None or slot < 0 else first[:, slot]
        for chunk, rows in _chunks(job, back):
            states[chunk] = state
            values = None if walk.values is None else walk.values[rows]
            state, values = _step(walk, rows, state, values)
            if walk.w is not None and walk.values is not None:
                walk.values[rows] = values


def scan(
    target: Scan, source: Scan, summaries: Scan, documents: Ints, heads: int, back: bool
) -> None:
    def at(x: Scan, link: int) -> Tensor:
        first, step = x.places[link].tolist()
        return x.rows[first::step][:heads]

    value_dim = target.rows.size(1)
    for start, stop in pairwise(documents.tolist()):
        state = None
        for link in range(start, stop)[:: -1 if back else 1]:
            added = at(source, link)[:, :value_dim]
            if state is not None:  # The piece between two links gives at the later one.
                through = at(summaries, link + back)[:, value_dim:]
                is_diagonal = through.size(1) == 1
                through = through.mT if back and not is_diagonal else through
                added = added + (state * through if is_diagonal else state @ through)
            state = at(target, link).copy_(added)
