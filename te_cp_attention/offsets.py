"""Running totals of lengths, such as `cu_seqlens`: their limits and their checks."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from .arguments import instance, refusal
from .host_values import known_on_host
from .plan.runs import Ints

MOST_DOCUMENTS = 1 << 18
MOST_RANKS = 1 << 12
MOST_TOKENS_PER_RANK = 1 << 24
MOST_TOKENS = 1 << 30  # Row indices are 32-bit.

Offsets = Tensor | Ints | Sequence[int]


def preview(values: Ints) -> str:
    return np.array2string(values, separator=", ", threshold=8, formatter={"int": str})


def check_total(what: str, tokens: int) -> None:
    if tokens > MOST_TOKENS:
        raise ValueError(f"{what} {tokens} tokens, and the limit is {MOST_TOKENS}. Use fewer.")


def check_count(name: str, documents: int) -> None:
    if documents > MOST_DOCUMENTS:
        raise ValueError(
            f"{name} describes {documents} documents, and the limit is {MOST_DOCUMENTS} per pack. "
            "Use smaller packs."
        )


def check_offsets(name: str, values: Ints) -> None:
    if values.ndim != 1 or len(values) < 2 or values[0] != 0:
        raise ValueError(
            f"{name}={preview(values)} must be a 1-D running total that starts at 0 and has an "
            "entry after each document, such as [0, 8, 24]."
        )
    (falls,) = (values[1:] < values[:-1]).nonzero()
    if len(falls):
        at = falls[0]
        raise ValueError(
            f"{name} is not sorted: entry {at + 1} is {values[at + 1]}, after {values[at]}. Pass "
            "running totals, not lengths; repeat the last total to fill unused entries."
        )


def check_padded(name: str, real: Ints, padded: Ints) -> None:
    check_offsets(f"{name}_padded", padded)
    if len(padded) != len(real):
        raise ValueError(
            f"{name} has {len(real)} entries and {name}_padded has {len(padded)}. Both need one "
            "entry per document, plus one."
        )
    (overfull,) = (np.diff(real) > np.diff(padded)).nonzero()
    if len(overfull):
        at = overfull[0]
        raise ValueError(
            f"Document {at} has {real[at + 1] - real[at]} tokens in {name} but room for only "
            f"{padded[at + 1] - padded[at]} in {name}_padded. Are the two swapped?"
        )


def shape_of(given: Any) -> tuple[int, ...]:
    """Without a copy: an expanded tensor or a range may stand for more than memory holds.

    Nested sequences are measured by their first entries, to three levels.
    """
    shape: list[int] = []
    while isinstance(given, Sequence) and len(shape) < 3:
        try:
            shape.append(len(given))
        except OverflowError:  # a range past 64 bits
            shape.append(sys.maxsize)
        given = next(iter(given), None)
    return (*shape, *given.shape) if isinstance(given, Tensor | np.ndarray) else tuple(shape)


def entries_of(given: Any) -> int:
    return math.prod(shape_of(given))


def host_integers(name: str, given: Any, wanted: str) -> Ints:
    """A copy, in 64 bits. The caller has checked its size."""
    instance(name, given, (Tensor, np.ndarray, Sequence), wanted)
    try:
        values = np.asarray(known_on_host(given).cpu() if isinstance(given, Tensor) else given)
    except (TypeError, ValueError, RuntimeError) as error:  # ragged, or of no NumPy dtype
        raise refusal(name, given, wanted) from error
    if values.size and values.dtype.kind not in "iu":
        raise refusal(name, given, wanted)
    return values.astype(np.int64)


def host_offsets(name: str, offsets: Any) -> Ints:
    check_count(name, entries_of(offsets) - 1)
    values = host_integers(name, offsets, "integer running totals, such as [0, 8, 24]")
    check_offsets(name, values)
    check_total(f"{name} describes", int(values[-1]))
    return values
