"""What marks documents beside `position_ids`: offsets, `seq_idx`, and a mask that numbers them.

Each becomes a number for every token, and a document starts wherever any of them changes. These
all describe a row of two documents, of three and two tokens, and one token of padding:

    cu_seq_lens_q   [0, 3, 5, 6]
    seq_idx         [0, 0, 0, 1, 1, 2]
    attention_mask  [1, 1, 1, 2, 2, 0]
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...adapters.transformers import OFFSETS
from ...arguments import optional_tensor, refusal
from ...offsets import preview
from ...plan.runs import Ints
from .documents import counted_by_number, numbered, starts_of

Flags = NDArray[np.bool_]


class Documents(NamedTuple):
    """All that a call says of them."""

    position_ids: Tensor | None
    cu_seq_lens_q: Tensor | None
    cu_seq_lens_k: Tensor | None
    seq_idx: Tensor | None
    masks: tuple[Tensor, ...]  # 2-D, as they were before transformers kept only their zeros

    def flat(self) -> tuple[Tensor | None, ...]:
        """For `on_host`, which takes no tuples."""
        return self.position_ids, self.cu_seq_lens_q, self.cu_seq_lens_k, self.seq_idx, *self.masks

    def offsets(self) -> Tensor | None:
        return self.cu_seq_lens_k if self.cu_seq_lens_q is None else self.cu_seq_lens_q


def unflattened(flat: Sequence[Any]) -> Documents:
    position_ids, cu_seq_lens_q, cu_seq_lens_k, seq_idx, *masks = flat
    return Documents(position_ids, cu_seq_lens_q, cu_seq_lens_k, seq_idx, tuple(masks))


def _integers(name: str, value: Any, dims: int, wanted: str) -> Tensor | None:
    if value is None:
        return None
    try:
        x = value if isinstance(value, Tensor) else torch.tensor(value, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise refusal(name, value, wanted) from None
    if x.dim() != dims or not x.numel() or x.is_floating_point() or x.is_complex():
        raise refusal(name, value, wanted)
    return x


def is_among(shape: Sequence[int], shapes: Sequence[Sequence[int]]) -> bool:
    """In torch 2.13, a compiled `in` misses a fixed shape among equal ones that are symbolic."""
    alike = [other for other in shapes if len(other) == len(shape)]
    return any(all(a == b for a, b in zip(shape, other, strict=True)) for other in alike)


def documents_in(
    given: Mapping[str, Any], shapes: Sequence[tuple[int, int]], masks: Sequence[Tensor] = ()
) -> Documents:
    """Checks no values, so it can be compiled. `shapes` are those that `seq_idx` may have."""
    q, k = (_integers(name, given.get(name), 1, "one row of integer offsets") for name in OFFSETS)
    wanted = f"an integer for each token, of shape {shapes[0]}"
    seq_idx = _integers("seq_idx", given.get("seq_idx"), 2, wanted)
    if seq_idx is not None and not is_among(seq_idx.shape, shapes):
        raise refusal("seq_idx", seq_idx, wanted)
    position_ids = optional_tensor("position_ids", given.get("position_ids"))
    return Documents(position_ids, q, k, seq_idx, tuple(masks))


def counted_by_markers(documents: Documents, shape: tuple[int, int], device: Any) -> Tensor | None:
    """Positions for a pack whose collator left them out. A mask leaves them to the model."""
    tables = [] if documents.seq_idx is None else [documents.seq_idx]
    if (offsets := documents.offsets()) is not None:
        tables.append(numbered(offsets, *shape))
    counts = [counted_by_number(x).to(device) for x in tables]
    return torch.stack(counts).amin(0) if counts else None


def plain_padding(mask: Tensor) -> Tensor:
    """Models add a mask's entries up, or compare them with 1, so they must see no numbers."""
    return (mask != 0).to(mask.dtype)


def whole_numbers(mask: Tensor) -> Tensor:
    """With -1 for each entry that is none, which `check_numbers` refuses."""
    numbers = mask.long()
    return torch.where(numbers == mask, numbers, -1) if mask.is_floating_point() else numbers


def check_numbers(mask: Ints) -> None:
    """`mask` is one whole row of `whole_numbers`."""
    if (mask < 0).any():
        raise ValueError(
            "attention_mask holds negative numbers or fractions, as a mask that is added to the "
            "scores would. Pass 0 for padding, and 1 or the document's number for a real token."
        )
    numbers = mask[mask != 0]
    runs = numbers[np.diff(numbers, prepend=0) != 0]
    if len(np.unique(runs)) < len(runs):
        raise ValueError(
            f"attention_mask numbers a row's documents {preview(runs)}, so one goes on after "
            "another. Keep each document's tokens together, under a number of its own."
        )


def offsets_in(documents: Documents, rows: int, tokens: int) -> Ints | None:
    """Into the rows laid end to end. `tokens` is a whole row's."""
    given = zip(OFFSETS, (documents.cu_seq_lens_q, documents.cu_seq_lens_k), strict=True)
    found = {name: x.cpu().numpy().astype(np.int64) for name, x in given if x is not None}
    for name, x in found.items():
        if x[0] != 0 or (np.diff(x) < 0).any() or x[-1] > rows * tokens:
            raise ValueError(
                f"{name}={preview(x)} must rise from 0 to the batch's {rows * tokens} tokens. "
                "Count the offsets over all whole rows, with their padding."
            )
    if len({np.unique(x).tobytes() for x in found.values()}) > 1:
        raise ValueError(
            f"{' and '.join(f'{name}={preview(x)}' for name, x in found.items())} differ, but a "
            "document's queries are its keys. Pass the same offsets as both."
        )
    return next(iter(found.values()), None)


def numbers_in(documents: Documents, rows: int, tokens: int) -> Ints:
    """`[rows, markers, tokens]`, from the markers of a whole batch."""
    tables = [] if documents.seq_idx is None else [documents.seq_idx.cpu().numpy()]
    if (offsets := offsets_in(documents, rows, tokens)) is not None:
        tables.append(numbered(torch.from_numpy(offsets), rows, tokens).numpy())
    for mask in documents.masks:
        numbers = whole_numbers(mask).cpu().numpy()
        if ((numbers == 0) | (numbers == 1)).all():
            continue
        for row in numbers:
            check_numbers(row)
        if numbers.shape != (rows, tokens):
            raise ValueError(
                f"attention_mask numbers the documents of {numbers.shape} tokens, but the decoder "
                f"got {(rows, tokens)}, as after a cache. Give each document a row of its own."
            )
        tables.append(numbers)
    return np.array(tables, np.int64).reshape(len(tables), rows, tokens).swapaxes(0, 1)


def marked_starts(numbers: Ints, real: Flags) -> Flags:
    """The real tokens of a row for which any of `[markers, tokens]` is not the last real one's."""
    kept, marked = numbers[:, real], np.zeros_like(real)
    marked[real] = (np.diff(kept, prepend=kept[:, :1]) != 0).any(0)
    return marked


def packed_lengths(documents: Documents, padding: Tensor | None, shape: tuple[int, int]) -> Ints:
    """The lengths of the documents that share a row with another. `padding` is a 2-D mask."""
    real, numbers = np.ones(shape, bool), numbers_in(documents, *shape)
    if padding is not None and padding.size(1) >= shape[1]:
        real = real & (padding[:, -shape[1] :] != 0).cpu().numpy()
    if documents.position_ids is not None:
        by_positions = starts_of(documents.position_ids).cumsum(1).cpu().numpy()
        numbers = np.concatenate([numbers, np.broadcast_to(by_positions, shape)[:, None]], 1)
    lengths = [np.zeros(0, np.int64)]
    for row, kept in zip(numbers, real, strict=True):
        if len(starts := np.flatnonzero(marked_starts(row, kept)[kept])):
            lengths.append(np.diff(starts, prepend=0, append=kept.sum()))
    return np.concatenate(lengths)
