"""The attention call that a command checks, plans or times."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import torch

from ..layout import ZIGZAG, Layout, layout_named
from ..mask import Mask

K = 1024
LENGTH_SPREAD = 1.2  # of the logarithm of a document's length
# The histogram of the 13.5M documents in MagiAttention's benchmark: bounds and running percentages.
WEB_BOUNDS = 0, 100, 200, 500, *(n * K for n in (1, 2, 4, 8, 16, 32, 64, 128, 192))
WEB_PERCENT = 8.33, 18.56, 46.75, 71.38, 87.03, 94.37, 97.42, 98.71, 99.56, 99.70, 99.86, 100


@dataclass(frozen=True)
class Workload:
    """Dense self-attention, or a pack whose documents are drawn or are given."""

    name: str
    tokens: int  # of the whole sequence; with the padding of given documents, but not of drawn ones
    heads: tuple[int, int] = (32, 8)
    window: int | None = None  # keys seen on a side, counting the query's own
    median_document: int | None = None  # of drawn documents
    long_document: int = 0  # one such document among the drawn ones
    cp_size: int = 8
    batch: int = 1
    dims: tuple[int, int] = (128, 128)
    lengths: tuple[int, ...] = ()  # of given documents; see `with_documents`
    causal: bool = True
    layout: str = ZIGZAG
    dtype: torch.dtype = torch.bfloat16
    softcap: float = 0.0
    sinks: bool = False
    web: bool = False  # Documents are drawn from the histogram, up to a quarter of the pack.
    rounded: bool = True  # Log-normal lengths are multiples of 2 x CP, so that zigzag pads none.
    pattern: Callable[["Workload", int], Mask] | None = None  # from a seed; None: only documents

    @property
    def is_packed(self) -> bool:
        return self.median_document is not None or self.web or bool(self.lengths or self.pattern)

    @property
    def window_size(self) -> tuple[int, int] | None:
        """As TransformerEngine writes it."""
        if self.window is None:
            return None
        return self.window - 1, 0 if self.causal else self.window - 1

    @property
    def multiple(self) -> int:
        """Of the lengths that the layout can cut."""
        return self.cp_size * (2 if self.layout == ZIGZAG and self.cp_size > 1 else 1)

    def for_cp_size(self, size: int) -> "Workload":
        """With the most tokens, up to its own, that `size` ranks can share."""
        tokens, longest = (n - n % (2 * size) for n in (self.tokens, self.long_document))
        return replace(self, cp_size=size, tokens=tokens, long_document=longest)

    def with_documents(self, lengths: Sequence[int]) -> "Workload":
        pack = replace(self, lengths=tuple(lengths), batch=1)
        return replace(pack, tokens=pack.offsets()[-1])

    def _drawn_length(self, rng: random.Random) -> int:
        if self.median_document is None:
            ((low, high),) = rng.choices(list(pairwise(WEB_BOUNDS)), cum_weights=WEB_PERCENT)
            return min(rng.randint(low + 1, high), self.tokens // 4)
        length = int(self.median_document * rng.lognormvariate(0, LENGTH_SPREAD))
        multiple = 2 * self.cp_size if self.rounded else 1
        return max(multiple, length - length % multiple)

    def documents(self, seed: int = 0) -> list[int]:
        """Real lengths. Drawn ones fill the pack."""
        if self.lengths or (self.median_document is None and not self.web):
            return list(self.lengths or [self.tokens])
        rng, lengths = random.Random(seed), [self.long_document] * bool(self.long_document)
        left = self.tokens - self.long_document
        while left:
            lengths.append(min(left, self._drawn_length(rng)))
            left -= lengths[-1]
        return lengths

    def offsets(self, seed: int = 0) -> list[int]:
        """`cu_seqlens_padded`, with the least padding that the layout needs."""
        each = self.multiple if self.layout == ZIGZAG else 1
        offsets = [0, *accumulate(length + -length % each for length in self.documents(seed))]
        offsets[-1] += -offsets[-1] % self.multiple
        return offsets

    def documents_mask(self, seed: int = 0, **more: Any) -> Mask:
        ends, band = [0, *accumulate(self.documents(seed))], self.window_size
        return Mask.documents(
            ends, cu_seqlens_padded=self.offsets(seed), causal=self.causal, window_size=band, **more
        )

    def mask(self, seed: int = 0) -> Mask:
        return _mask_of(self, seed)

    def layout_of(self, mask: Mask) -> Layout:
        return layout_named(self.layout, mask, self.cp_size)

    def __str__(self) -> str:
        length = f"{self.batch} x {self.tokens:,} tokens"
        if self.is_packed and not self.pattern:
            documents = self.documents()
            padding = self.tokens - sum(documents)
            length = f"{len(documents):,} documents in {self.tokens:,} tokens"
            length += f" ({padding:,} of them padding)" if padding else ""
        mask = "causal" if self.causal else "no mask"
        mask = self.name if self.pattern else mask
        mask += f", window {self.window_size}" if self.window else ""
        heads = "{}/{} heads of {}/{}".format(*self.heads, *self.dims)
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{length}, {mask}, {heads}, {dtype}, CP={self.cp_size}, {self.layout}"


@lru_cache(maxsize=16)
def _mask_of(workload: Workload, seed: int) -> Mask:
    return (workload.pattern or Workload.documents_mask)(workload, seed)
