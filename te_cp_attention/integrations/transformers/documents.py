"""Where documents start, from positions in any of the forms that models take."""

import torch
from torch import Tensor


def _starts(position_ids: Tensor) -> Tensor:
    if position_ids.dim() < 3:
        positions = torch.atleast_2d(position_ids)
        return positions.diff(prepend=positions[:, :1]) < 1
    if len(position_ids) > 3:  # The first axis counts the tokens.
        return position_ids[0] == 0
    # Time, height and width stall and fall inside a picture, so only all three at 0 are a sign.
    # HunYuan-VL's first picture starts there too, but then only the first axis moves.
    first_moves = (position_ids[0] == 1) & (position_ids[1:] == 0).all(0)
    return (position_ids == 0).all(0) & ~first_moves.roll(-1, 1)


def counted(position_ids: Tensor) -> Tensor:
    """`[rows, tokens]`: each token's distance from the start of its document."""
    starts = _starts(position_ids)
    index = torch.arange(starts.size(1), device=starts.device)
    return index - (index * starts).cummax(1).values


@torch.compiler.disable
def packed_lengths(position_ids: Tensor | None, padding: Tensor | None) -> list[int]:
    """The lengths of the documents that share a row with another. `padding` is a 2-D mask."""
    if position_ids is None or position_ids.size(-1) < 2:
        return []
    numbers = _starts(position_ids).cumsum(1).cpu()
    rows = list(numbers)
    if padding is not None and padding.size(1) >= numbers.size(1):
        real = padding[:, -numbers.size(1) :].cpu() != 0
        rows = [
            row[kept] for row, kept in zip(*torch.broadcast_tensors(numbers, real), strict=True)
        ]
    lengths = [row.unique_consecutive(return_counts=True)[1].tolist() for row in rows]
    return [length for row in lengths if len(row) > 1 for length in row]
