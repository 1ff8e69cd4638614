"""Save a buffer whose size changes with each pack as pieces whose sizes are powers of two.

Megatron's offloading keeps pinned memory for every shape that it has ever seen, so a new shape for
each pack would fill the host. 1,000 elements are saved as 0:512, 512:768 and 744:1000, where the
last reaches back to have a size of 256. Pieces are views, so without a hook nothing is copied.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

_MOST_PIECES = 3  # The overlap then adds less than a seventh.


class Whole(NamedTuple):
    """How to put a buffer together again."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    starts: list[int]  # of its pieces, in elements


def _pieces_of(x: Tensor) -> tuple[list[Tensor], Whole]:
    span = 1 + sum([(n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True)])
    pieces, starts, covered = list[Tensor](), [], 0
    while (left := span - covered) > 0:
        size = 1 << (left.bit_length() - 1)
        if len(pieces) == _MOST_PIECES - 1 and size < left:
            size *= 2
        starts.append(min(covered, span - size))
        pieces.append(x.as_strided([size], [1], x.storage_offset() + starts[-1]))
        covered += size
    return pieces, Whole(x.shape, x.stride(), starts)


def _whole_of(pieces: Sequence[Tensor], whole: Whole) -> Tensor:
    first, placed = pieces[0], list(zip(pieces, whole.starts, strict=True))
    storage, offset = first.untyped_storage().data_ptr(), first.storage_offset()
    is_in_place = all(
        (x.untyped_storage().data_ptr(), x.storage_offset()) == (storage, offset + start)
        for x, start in placed
    )
    if is_in_place:
        return first.as_strided(whole.shape, whole.strides)
    flat = first.new_empty(whole.starts[-1] + len(pieces[-1]))
    for x, start in placed:
        flat[start : start + len(x)] = x
    return flat.as_strided(whole.shape, whole.strides)


def split(buffers: Sequence[Any], share: int) -> tuple[list[Tensor], list[Whole | None]]:
    """A multiple of the rank's `share` of rows is among a few shapes already, and stays whole."""
    found = [
        ([x], None) if x is None or len(x) % max(share, 1) == 0 else _pieces_of(x) for x in buffers
    ]
    return [piece for pieces, _ in found for piece in pieces], [whole for _, whole in found]


def rejoin(saved: Sequence[Any], wholes: list[Whole | None]) -> list[Any]:
    """Undo `split`, whose pieces are at the end of `saved`."""
    counts = [1 if whole is None else len(whole.starts) for whole in wholes]
    at = len(saved) - sum(counts)
    found = list(saved[:at])
    for whole, count in zip(wholes, counts, strict=True):
        found.append(saved[at] if whole is None else _whole_of(saved[at : at + count], whole))
        at += count
    return found
