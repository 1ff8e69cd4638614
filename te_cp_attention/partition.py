"""This batch on this rank: a mask, a layout and a context-parallel (CP) group."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from . import arguments as check
from . import sharding
from .encoding import content_of
from .layout import (
    BALANCED,
    NAMES,
    Layout,
    check_fit,
    layout_by_work,
    layout_named,
    ownership_in,
    rank_of,
    size_of,
)
from .mask import Contents, Mask
from .offsets import MOST_TOKENS
from .plan.routes import Shift, shift_for
from .runtime import route
from .runtime.groups import address_of, group_at, group_of, groups_in, ranks_of


@lru_cache(maxsize=64)
def _shift(mask: bytes, layout: bytes, rank: int, by: int) -> Shift:
    """Labels, loss masks and each layer of a model shift alike."""
    return shift_for(Contents.of(mask).real_tokens, [by], ownership_in(layout), rank)


def _single(group: Any) -> dist.ProcessGroup | None:
    return check.optional_group("group", group_of("group", group))


class Partition:
    """Make one for each batch, from the same arguments on every rank. That sends nothing.

    Cut every tensor with `shard`, and pass the partition to attention in place of its mask. The
    two then cannot disagree. It is no dataclass, which FSDP2 would take apart in each layer.
    """

    mask: Mask
    layout: Layout
    group: dist.ProcessGroup | None
    cp_size: int
    cp_rank: int

    def __init__(
        self,
        mask: Mask,
        group: Any = None,
        layout: Layout | str = BALANCED,
        *,
        top_k: int | None = None,
    ) -> None:
        """`"balanced"` weighs the mask's own work, so it may differ from `Layout.balanced`.

        With `top_k` it weighs that of sparse attention, where a row attends to so many tokens.
        """
        self.group = _single(group)
        ranks = ranks_of(self.group)
        self._deal(mask, ranks.size, ranks.rank, layout, top_k)

    @staticmethod
    def of_rank(
        mask: Mask,
        cp_size: int,
        cp_rank: int,
        layout: Layout | str = BALANCED,
        *,
        top_k: int | None = None,
    ) -> "Partition":
        """For a process without the group, such as a data loader's. `on` adds the group later."""
        part, size = object.__new__(Partition), size_of(cp_size)
        part.group = None
        part._deal(mask, size, rank_of(cp_rank, size), layout, top_k)
        return part

    def _deal(
        self, mask: Mask, size: int, rank: int, layout: Layout | str, top_k: int | None
    ) -> None:
        self.mask = check.instance("mask", mask, Mask, "a Mask, such as Mask.documents([0, 64])")
        self.cp_size, self.cp_rank = size, rank
        if top_k is not None:
            top_k = check.integer("top_k", top_k, 1, MOST_TOKENS)
            if layout != BALANCED:
                raise check.refusal("layout", layout, f"{BALANCED!r}, as no other weighs top_k")
        if isinstance(layout, Layout):
            self.layout = layout
            if not torch.compiler.is_compiling():  # A graph cannot read them, but attention will.
                check_fit(layout.ownership, size, mask.tokens)
        elif check.choose("layout", layout, NAMES) == BALANCED:
            self.layout = layout_by_work(mask, size, top_k)
        else:
            self.layout = layout_named(layout, mask, size)

    def with_mask(self, other: Mask) -> "Partition":
        """The same rows under another layer's mask."""
        part = Partition.of_rank(other, self.cp_size, self.cp_rank, self.layout)
        part.group = self.group
        return part

    def on(self, group: Any) -> "Partition":
        """The same rows, with the group that holds the others."""
        return Partition(self.mask, self.checked_group("group", _single(group)), self.layout)

    def checked_group(self, name: str, group: Any) -> Any:
        """The group to send over: `group`, if a call has one for these ranks, and else its own."""
        if group is None:
            if self.group is None and self.cp_size > 1:
                raise ValueError(
                    f"This Partition is for CP rank {self.cp_rank} of {self.cp_size}, but has no "
                    "group to reach the others. Use partition.on(group)."
                )
            return self.group
        ranks = ranks_of(group)
        if (ranks.rank, ranks.size) != (self.cp_rank, self.cp_size):
            raise ValueError(
                f"In {name} this is CP rank {ranks.rank} of {ranks.size}, but the Partition holds "
                f"the rows of rank {self.cp_rank} of {self.cp_size}. Build it with that group."
            )
        if self.group is not None and group is not self.group:
            own = dist.get_process_group_ranks(self.group)
            given = [x for each in groups_in(group) for x in dist.get_process_group_ranks(each)]
            if any(x not in own for x in given):
                raise ValueError(
                    f"{name} has the global ranks {given}, but the Partition's group has {own}. "
                    "Build it with that group."
                )
        return group

    @property
    def indices(self) -> Tensor:
        """Each row's global position, as int64 on the CPU."""
        return self.layout.indices(self.cp_rank)

    @property
    @torch._disable_dynamo
    def positions(self) -> Tensor:
        """Each row's place in its document, or on its path in a tree, as int64 on the CPU."""
        positions = self.mask.contents.position_of(self.layout.ownership.indices(self.cp_rank))
        return torch.from_numpy(positions.astype(np.int64))

    def shard(self, x: Tensor, seq_dim: int = 0) -> Tensor:
        """This rank's rows of the whole tensor `x`. Differentiable."""
        seq_dim = self._axis_of(x, seq_dim, is_whole=True)
        return sharding.shard(x, self.cp_size, self.cp_rank, seq_dim=seq_dim, layout=self.layout)

    def gather(self, x: Tensor, seq_dim: int = 0) -> Tensor:
        """The whole tensor, on every rank. The gradient of `x` is the sum over all ranks' uses."""
        seq_dim, group = self._axis_of(x, seq_dim), self.checked_group("group", None)
        return sharding.gather(x, group, seq_dim=seq_dim, layout=self.layout)

    @torch._disable_dynamo
    def shift(self, x: Tensor, by: int, fill: float = 0, seq_dim: int = 0) -> Tensor:
        """For each row, the token `by` later in its own document, or `fill`. Differentiable.

        `by` may be negative. Padding gets `fill`, and is never read.
        """
        seq_dim, group = self._axis_of(x, seq_dim), self.checked_group("group", None)
        by = check.integer("by", by, -MOST_TOKENS, MOST_TOKENS, "a number of tokens, such as 1")
        if self.mask.is_tree:
            raise ValueError(
                "shift cannot follow a tree, where a token may have several successors. Shift "
                "each path before you lay out the nodes, and shard the result."
            )
        contents = content_of(self.mask.encoded), content_of(self.layout.encoded)
        shift, fill = _shift(*contents, self.cp_rank, by), check.filler("fill", fill, x)
        return route.shifted(x.movedim(seq_dim, 0), shift, fill, group).movedim(0, seq_dim)

    @torch._disable_dynamo
    def _axis_of(self, x: Tensor, seq_dim: int, is_whole: bool = False) -> int:
        seq_dim = check.axis("seq_dim", seq_dim, check.tensor("x", x))
        tokens = self.layout.ownership.tokens // (1 if is_whole else self.cp_size)
        if x.size(seq_dim) != tokens:
            what = "all" if is_whole else "this rank's"
            raise check.refusal("x", x, f"{what} {tokens} tokens along seq_dim={seq_dim}")
        return seq_dim

    def to(self, *args: Any, **kwargs: Any) -> "Partition":
        """Itself, as it serves every device. Loops over a batch call this on each value."""
        return self

    cuda = to

    def __deepcopy__(self, memo: Any) -> "Partition":
        return self  # It never changes, and a group cannot be copied.

    def __getstate__(self) -> dict[str, Any]:
        """A DataLoader's worker sends it to a process that has the same group."""
        return vars(self) | {"group": address_of(self.group)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, group=group_at(state["group"]))

    def __repr__(self) -> str:
        return f"Partition({self.mask!r}, CP rank {self.cp_rank} of {self.cp_size})"


torch.serialization.add_safe_globals([Partition])
