"""Read how an indexer scores its keys, by handing it a symbol in place of them.

The symbol follows `sum over heads of weights * relu(q . k)`, in the ways that models spell it, and
refuses any other step. So a release that scores otherwise cannot be misread.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, NoReturn

import torch
from torch import Tensor


class Stage(Enum):
    """With the shape that the tensor would have."""

    KEYS = "[batch, keys, width]"
    TRANSPOSED = "[batch, width, keys]"
    BROADCAST = "[batch, 1, width, keys]"
    PRODUCTS = "[batch, rows, heads, keys]"
    RECTIFIED = "[batch, rows, heads, keys], after a ReLU"
    WEIGHTED = "[batch, rows, heads, keys], times weights"
    REDUCED = "[batch, rows, 1, keys]"
    SUMMED = "[batch, rows, keys]"


class UnknownStepError(NotImplementedError, AttributeError):
    """An AttributeError too, so that `hasattr` still answers."""


def _refuse(what: str) -> NoReturn:
    raise UnknownStepError(
        f"attn_implementation='te_cp' cannot follow this model's indexer, which {what}. Use "
        "transformers 5.27.1, or attn_implementation='eager' without context parallelism."
    )


@dataclass(frozen=True, eq=False)
class Scores:
    k: Tensor
    stage: Stage = Stage.KEYS
    q: Tensor | None = None
    weights: Tensor | None = None  # [batch, rows, heads]

    def __getattr__(self, step: str) -> NoReturn:
        _refuse(f"applies {step} to its scores")

    def _step(self, step: str, is_known: bool, stage: Stage, **found: Any) -> "Scores":
        if not is_known:
            _refuse(f"applies {step} to a tensor of {self.stage.value}")
        return replace(self, stage=stage, **found)

    def _has_weights(self, x: Any, axis: int) -> bool:
        """Whether `x` has one for each head of each row, and an axis of 1 there."""
        if self.stage is not Stage.RECTIFIED or not isinstance(x, Tensor) or self.q is None:
            return False
        return x.shape == self.q[..., 0].unsqueeze(axis).shape

    def float(self) -> "Scores":
        return self

    def transpose(self, *axes: int) -> "Scores":
        is_known = self.stage is Stage.KEYS and sorted(axes) == [-2, -1]
        return self._step("transpose", is_known, Stage.TRANSPOSED)

    def unsqueeze(self, dim: int) -> "Scores":
        return self._step("unsqueeze", (self.stage, dim) == (Stage.TRANSPOSED, 1), Stage.BROADCAST)

    def relu(self, inplace: bool = False) -> "Scores":
        return self._step("relu", self.stage is Stage.PRODUCTS and not inplace, Stage.RECTIFIED)

    def squeeze(self, dim: int) -> "Scores":
        return self._step("squeeze", self.stage is Stage.REDUCED and dim in (2, -2), Stage.SUMMED)

    def sum(self, dim: int) -> "Scores":
        is_known = self.stage in (Stage.RECTIFIED, Stage.WEIGHTED) and dim in (2, -2)
        return self._step("sum", is_known, Stage.SUMMED)

    def __mul__(self, x: Any) -> "Scores":
        if self._has_weights(x, -1):
            return replace(self, stage=Stage.WEIGHTED, weights=x.squeeze(-1))
        return self / x

    def __truediv__(self, x: Any) -> "Scores":
        """A positive factor changes no choice."""
        return self._step("a factor", isinstance(x, int | float) and x > 0, self.stage)

    def __add__(self, _: Any) -> NoReturn:
        _refuse("adds to its scores")

    def _after(self, x: Tensor) -> "Scores":
        if self._has_weights(x, -2):
            return replace(self, stage=Stage.REDUCED, weights=x.squeeze(-2))
        is_known = self.stage is Stage.BROADCAST and x.dim() == 4
        return self._step("matmul", is_known, Stage.PRODUCTS, q=x)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> "Scores":
        if function is torch.matmul and isinstance(args[0], Tensor) and not kwargs:
            return args[1]._after(args[0])
        if function in (torch.relu, torch.nn.functional.relu):
            return args[0].relu(**kwargs or {})
        _refuse(f"applies {function.__name__} to its scores")


def operands_of(scores: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The queries, keys and weights for `select_keys`."""
    if not isinstance(scores, Scores) or scores.stage is not Stage.SUMMED or scores.q is None:
        _refuse("chooses by other scores than a sum over its heads")
    weights = torch.ones_like(scores.q[..., 0]) if scores.weights is None else scores.weights
    return scores.q.detach(), scores.k.detach(), weights.detach()
