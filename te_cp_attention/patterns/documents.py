"""Documents that see only themselves: within a band or a chunk, and with spans and sink tokens."""

from typing import Any, NamedTuple

import numpy as np

from ..arguments import refusal
from ..offsets import MOST_TOKENS, entries_of, host_integers
from ..plan.runs import Ints, Runs, expand_runs
from ..plan.slices import UNBOUNDED, Slices
from .limits import check_slices


class Documents(NamedTuple):
    """The sequences of the queries or of the keys. Everything outside them is padding."""

    offsets: Ints  # [n + 1] bounds of each one's storage
    starts: Ints  # [n] where its first real token is stored
    lengths: Ints  # [n] real tokens

    @staticmethod
    def one(tokens: int) -> "Documents":
        offsets = np.array([0, tokens])
        return Documents(offsets, offsets[:1], offsets[1:])


def reach(side: int) -> int:
    """Of one side of a window, where -1 is unbounded."""
    return side if 0 <= side <= MOST_TOKENS else UNBOUNDED


def checked_spans(spans: Any, documents: Documents) -> Runs:
    """In order, and without the empty ones."""
    wanted = "pairs of global positions, such as [(4, 260), (300, 556)]"
    check_slices("spans", entries_of(spans) // 2)
    values = host_integers("spans", spans, wanted)
    if values.size and values.shape[1:] != (2,):
        raise refusal("spans", spans, wanted)
    values = values.reshape(-1, 2)
    tokens = int(documents.offsets[-1])

    def refuse(faulty: Any, fault: str) -> None:
        if faulty.any():
            raise ValueError(f"spans has {tuple(values[faulty.argmax()].tolist())}, {fault}")

    refuse(values[:, 1] < values[:, 0], "which is reversed. Pass each as (start, stop).")
    refuse(((values < 0) | (values > tokens)).any(1), f"which is not within the {tokens} tokens.")
    values = values[values[:, 1] > values[:, 0]]
    values = values[values[:, 0].argsort(kind="stable")]
    start, stop = values.T
    if len(overlaps := (start[1:] < stop[:-1]).nonzero()[0]):
        following = tuple(values[overlaps[0] + 1].tolist())
        refuse(start[1:] < stop[:-1], f"which overlaps {following}. Join them, or part them.")
    at = documents.offsets.searchsorted(start, "right") - 1
    refuse(stop > documents.offsets[at + 1], "which lies across two documents. Cut it in two.")
    refuse(
        stop > (documents.starts + documents.lengths)[at],
        "which reaches into padding. Positions count the padding of earlier documents.",
    )
    return Runs(start, stop)


def _chunks(documents: Documents, chunk: int) -> tuple[Runs, Ints]:
    """With the document of each."""
    counts = -(-documents.lengths // chunk)
    check_slices(f"chunk={chunk}", int(counts.sum()))
    owner = np.arange(len(counts)).repeat(counts)
    start = documents.starts[owner] + chunk * expand_runs(0 * counts, counts).astype(np.int64)
    ends = documents.starts + documents.lengths
    return Runs(start, np.minimum(start + chunk, ends[owner])), owner


def slices_of_documents(
    documents: Documents, sides: tuple[int, int], chunk: int | None, spans: Runs | None, sinks: int
) -> Slices:
    """The band, and then whatever spans and sink tokens add to it.

    So a span costs a triangle of its own size, however long its document is.
    """
    left, right = map(reach, sides)
    chunks, owner = _chunks(documents, min(chunk or MOST_TOKENS, MOST_TOKENS))
    rows = chunks.start, chunks.stop
    parts = [Slices.of(*rows, *rows, -left, right, owner)]
    if spans is not None:
        _, at, start, stop = chunks.meeting(spans.start, spans.stop)
        parts.append(Slices.of(start, stop, start, stop, right + 1, UNBOUNDED, owner[at]))
    if sinks:
        first = documents.starts[owner]
        last = first + min(sinks, MOST_TOKENS)
        in_earlier_chunks = first, np.minimum(last, chunks.start), -UNBOUNDED, UNBOUNDED
        behind_the_window = chunks.start, np.minimum(last, chunks.stop), -UNBOUNDED, -left - 1
        parts.append(Slices.of(*rows, *in_earlier_chunks, owner).joined())
        parts.append(Slices.of(*rows, *behind_the_window, owner))
    return Slices.union(parts)
