"""Combine the results of several kernel calls. All arithmetic is fp32."""

import torch
from torch import Tensor

from .. import rowops
from ..indexing import Rows
from .plan import Overlap


class RowSum:
    """The sum of gradients that each cover some rows of a tensor shaped like `like`."""

    def __init__(self, like: Tensor, overlap: Overlap, into: Tensor | None = None) -> None:
        self.like, self.overlap, self.into = like, overlap, into
        self.dtype = rowops.sum_dtype(like.dtype) if overlap is Overlap.DEEP else like.dtype
        self.total: Tensor | None = None

    def _start(self, is_assigned: bool = False) -> Tensor:
        total = self.into
        if total is None or total.dtype != self.dtype:
            total = rowops.empty_rows(self.like, self.like.shape, self.dtype)
        return total if is_assigned or self.overlap is Overlap.NONE else total.zero_()

    def add(self, rows: Rows, part: Tensor) -> None:
        """May keep `part` and later write to it."""
        is_first_and_all = self.total is None and rows.is_all_of(self.like.size(0))
        if is_first_and_all and self.into is None:
            self.total = rowops.end_to_end(part, rows.copies).to(self.dtype)
        elif len(rows):
            is_assigned = is_first_and_all or self.overlap is Overlap.NONE
            self.total = self._start(is_assigned) if self.total is None else self.total
            (rowops.put if is_assigned else rowops.add)(self.total, rows, part)

    def result(self) -> Tensor:
        total = self._start() if self.total is None else self.total
        if self.into is None:
            return total.to(self.like.dtype)
        if total is not self.into:
            rowops.put(self.into, Rows(0, total.size(0)), total)
        return self.into


class Merge:
    """Attention over all keys, from attention over disjoint sets of them."""

    def __init__(self, q: Tensor, v_dim: int, overlap: Overlap) -> None:
        self.q, self.v_dim, self.overlap = q, v_dim, overlap
        self.dtype = rowops.sum_dtype(q.dtype) if overlap is Overlap.DEEP else q.dtype
        self.total: tuple[Tensor, Tensor] | None = None

    def _start(self) -> tuple[Tensor, Tensor]:
        shape = self.q.shape[:3]
        out = rowops.empty_rows(self.q, (*shape, self.v_dim), self.dtype)
        lse = self.q.new_empty(shape, dtype=rowops.sum_dtype(self.q.dtype))
        return (out, lse) if self.overlap is Overlap.NONE else (out.zero_(), lse.fill_(-torch.inf))

    def add(self, rows: Rows, out: Tensor, lse: Tensor) -> None:
        if self.total is None and rows.is_all_of(self.q.size(0)):
            out, lse = (rowops.end_to_end(x, rows.copies) for x in (out, lse))
            self.total = out.to(self.dtype), lse
            return
        self.total = self.total or self._start()
        if self.overlap is Overlap.NONE:
            rowops.put(self.total[0], rows, out)
            rowops.put(self.total[1], rows, lse)
        else:
            rowops.merge(*self.total, rows, out, lse)

    def result(self, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        """A sink is one more key with a value of zero, so it enters here, once."""
        out, lse = self.total or self._start()
        if sinks is not None:
            # Empty rows stay 0 and -inf whatever the sinks hold, and `sink_gradient` skips them.
            is_empty = lse == -torch.inf
            out.mul_(torch.sigmoid(lse - sinks).masked_fill_(is_empty, 0).unsqueeze(-1))
            lse = torch.where(is_empty, lse, torch.logaddexp(lse, sinks))
        return out.to(self.q.dtype), lse


def sink_gradient(sinks: Tensor, dout: Tensor, out: Tensor, lse: Tensor) -> Tensor:
    terms = torch.exp(sinks - lse) * (out.to(lse.dtype) * dout).sum(-1)
    return -terms.masked_fill_(lse.isinf(), 0).sum((0, 1))
