"""Deal a trainer's whole batch to the ranks of a group, and rejoin what they make of it."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from ....encoding import of_any_length
from ....layout import BALANCED, ZIGZAG, Layout
from ....mask import Mask
from ....partition import Partition
from ....plan.ownership import Ownership
from ....runtime.groups import ranks_of
from ..batches import Batch, encoded_pack
from ..rows import Row, mask_of
from ..targets import padding_after_text, real_tokens


class Cut(Protocol):
    """How whole rows, `[rows, tokens, ...]`, become this rank's shard, and the way back."""

    @property
    def batch(self) -> Batch: ...

    @property
    def padding(self) -> Tensor: ...

    def own(self, x: Tensor, filler: int) -> Tensor: ...

    def is_shard(self, x: Tensor) -> bool: ...

    def whole(self, x: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class BatchCut:
    """Its tensors are `[rows, tokens, ...]`, and its partition has the padded rows end to end."""

    partition: Partition
    batch: Batch  # the same, for the model
    padding: Tensor  # [rows, tokens]: True on the batch's own padding, where it follows a text

    @property
    def added_tokens(self) -> int:
        """The padding that each row gets, so that the layout can cut it."""
        return self.batch.tokens - self.padding.size(1)

    def padded(self, x: Tensor, filler: int) -> Tensor:
        return pad(x, (0, 0) * (x.dim() - 2) + (0, self.added_tokens), value=filler)

    def own(self, x: Tensor, filler: int) -> Tensor:
        shard = self.partition.shard(self.padded(x, filler).flatten(0, 1))
        return shard.unflatten(0, (self.batch.rows, -1))

    def is_shard(self, x: Tensor) -> bool:
        return x.shape[:2] == (self.batch.rows, self.batch.tokens // self.partition.cp_size)

    def whole(self, x: Tensor) -> Tensor:
        """Undoes `own`, on every rank. The gradient of `x` is the sum of all ranks' uses."""
        rows = self.partition.gather(x.flatten(0, 1)).unflatten(0, (self.batch.rows, -1))
        return rows[:, : self.padding.size(1)].contiguous()


def ownership_of(mask: Mask, layout: str, size: int, top_k: int | None) -> Ownership:
    """For one row. Zigzag cuts it whole, as its documents are not padded."""
    if layout != BALANCED:
        mask, top_k = Mask.documents([0, mask.tokens]), None
    return Partition.of_rank(mask, size, 0, layout, top_k=top_k).layout.ownership


def cut_of(
    pack: Row,
    shape: tuple[int, int],
    group: dist.ProcessGroup,
    layout: str | None,
    top_k: int | None = None,
) -> BatchCut:
    """Each row is dealt on its own, since every rank needs equally many tokens of each.

    With the `top_k` of a sparse model, the balanced layout weighs that kind of work.
    """
    size, (rows, tokens) = group.size(), shape
    padded, (row_of, starts) = tokens + -tokens % (2 * size), np.divmod(pack.starts, tokens)
    is_pack = bool((np.diff(row_of) == 0).any())
    layout = layout or (BALANCED if is_pack else ZIGZAG)
    masks = [mask_of(starts[row_of == n], pack.lengths[row_of == n], padded) for n in range(rows)]
    ownership = Ownership.end_to_end([ownership_of(x, layout, size, top_k) for x in masks])

    dealt = Row(ownership, row_of * padded + starts, pack.lengths)
    mask = mask_of(dealt.starts, dealt.lengths, ownership.tokens)
    encoded = of_any_length(encoded_pack(dealt, padded)).tensor
    return BatchCut(
        Partition(mask, group, Layout.of(ownership)),
        Batch(encoded, rows, padded, is_alike=rows == 1, ranks=ranks_of(group)),
        torch.from_numpy(padding_after_text(real_tokens(pack).reshape(shape))),
    )
