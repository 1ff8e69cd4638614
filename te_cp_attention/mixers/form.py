"""What autograd and the compiler must know of a mixer's call without running it."""

from typing import NamedTuple

import torch
from torch import Tensor


class Form(NamedTuple):
    shape: tuple[int, ...]  # of the output
    dtype: torch.dtype
    gradients: int  # The first so many operands have one.
    saves_output: bool = False  # Backward then finds it after all else that was saved.


def unsaved(operand: Tensor) -> Tensor:
    """Saved in the place of an operand that backward does not need."""
    return operand.new_empty(0, 0)
