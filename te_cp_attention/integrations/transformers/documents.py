"""Where positions start a document, and positions for the documents that a collator numbered."""

import torch
from torch import Tensor


def starts_of(position_ids: Tensor) -> Tensor:
    """`[rows, tokens]`, from positions of that shape or with axes before it."""
    if position_ids.dim() < 3 or len(position_ids) > 3:  # Of four axes, the first counts tokens.
        positions = position_ids[0] if position_ids.dim() == 3 else torch.atleast_2d(position_ids)
        return positions.diff(prepend=positions[:, :1]) < 1
    # Time, height and width stall and fall inside a picture, so only all three at 0 are a sign.
    # HunYuan-VL's first picture starts there too, but then only the first axis moves.
    first_moves = (position_ids[0] == 1) & (position_ids[1:] == 0).all(0)
    return (position_ids == 0).all(0) & ~first_moves.roll(-1, 1)


def _since(starts: Tensor) -> Tensor:
    index = torch.arange(starts.size(1), device=starts.device)
    return index - (index * starts).cummax(1).values


def counted(position_ids: Tensor) -> Tensor:
    """`[rows, tokens]`: each token's distance from the start of its document."""
    return _since(starts_of(position_ids))


def counted_by_number(numbers: Tensor) -> Tensor:
    """The same, from a number for each token's document, as in `seq_idx`."""
    return _since(numbers.diff(prepend=numbers[:, :1]) != 0)


def numbered(cu_seq_lens: Tensor, rows: int, tokens: int) -> Tensor:
    """As `seq_idx`, from offsets into the rows laid end to end."""
    index = torch.arange(rows * tokens, device=cu_seq_lens.device)
    return torch.bucketize(index, cu_seq_lens.long(), right=True).view(rows, tokens)
