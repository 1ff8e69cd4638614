"""Running sums of terms that each cover some rows of a tensor."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import rowops
from ..plan.runs import Rows
from .context import Geometry


class Sum:
    """Each addition is computed in fp32. So is the total stored, if a row has over two terms.

    The first term that covers all rows becomes the total, which saves a pass over it.
    """

    def __init__(
        self,
        geometry: Geometry,
        like: Tensor,
        shape: Sequence[int],
        is_deep: Callable[[], bool],
        into: Tensor | None = None,
    ) -> None:
        """`like` gives the dtype and the device. The result is written `into` a given tensor."""
        self._geometry, self._like, self._shape = geometry, like.new_empty(0), shape
        self._is_deep, self._into = is_deep, into
        self._total: Tensor | None = None
        self._waiting: list[tuple[Rows, Tensor]] = []

    def _new(self, dtype: torch.dtype) -> Tensor:
        if self._into is not None and self._into.dtype == dtype:
            return self._into
        return self._geometry.new(self._like, self._shape, dtype)

    @property
    def _dtype(self) -> torch.dtype:
        return rowops.sum_dtype(self._like.dtype) if self._is_deep() else self._like.dtype

    def takes_whole(self, rows: Rows) -> bool:
        return self._total is None and self._into is None and rows.is_all_of(self._shape[0])

    def add(self, rows: Rows, term: Tensor, may_keep: bool = True) -> None:
        """If it `may_keep` the term, it may later write to it."""
        if may_keep and self.takes_whole(rows):
            self._total = term
        else:
            self._waiting.append((rows, term))
        # Small terms wait for a whole one, which may still come.
        waiting = sum(rows.count for rows, _ in self._waiting)
        if self._waiting and (self._total is not None or waiting >= self._shape[0]):
            self.running()

    def running(self, fill: float = 0) -> Tensor:
        """The total so far, in the dtype in which it is stored."""
        if self._total is None:
            self._total = self._new(self._dtype)
            if self._waiting and self._waiting[0][0].distinct_table[1] == self._shape[0]:
                rowops.put(self._total, *self._waiting.pop(0))
            else:
                self._total.fill_(fill)
        elif self._total.dtype != self._dtype:
            self._total = rowops.copy(self._new(self._dtype), self._total)
        while self._waiting:
            rowops.put(self._total, *self._waiting.pop(0), add=True)
        return self._total

    def result(self, fill: float = 0) -> Tensor:
        total = self.running(fill) if self._total is None else self._total
        if total.dtype != self._like.dtype:
            total = self._total = rowops.copy(self._new(self._like.dtype), total)
        return total


def merge(out: Sum, lse: Sum, rows: Rows, other_out: Tensor, other_lse: Tensor) -> None:
    """Attention over all keys is a sum too, with each term weighted by its LSE."""
    if out.takes_whole(rows):
        out.add(rows, other_out)
        lse.add(rows, other_lse)
    else:
        rowops.merge(out.running(), lse.running(-torch.inf), rows, other_out, other_lse)
