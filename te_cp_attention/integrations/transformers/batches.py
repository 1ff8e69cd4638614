"""One forward's documents and the ranks that hold them, in a form that a graph can carry."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...encoding import content_of, decode, encode
from ...layout import Layout
from ...plan.ownership import Ownership
from ...runtime.groups import Ranks, name_of, ranks_named
from ...sharding import gather
from .host import host_function, on_host
from .rows import Row


class Batch(NamedTuple):
    encoded: Tensor  # a `Row`: all rows end to end, as one pack
    rows: int
    tokens: int  # of a whole row, with those that a cache has seen
    is_alike: bool  # The first row's documents are every row's.
    ranks: Ranks = Ranks()
    # If its one row is a tree of shared prefixes: what makes that tree's mask from a layer's rule.
    tree: Callable[[Any], Any] | None = None


def encoded_pack(pack: Row, tokens: int) -> Tensor:
    """Its note says that each row is one document."""
    x = pack.ownership
    is_dense = len(pack.starts) * tokens == x.tokens and (pack.lengths == tokens).all()
    arrays = [x.size], x.bounds, x.first, x.ranks, x.passes, pack.starts, pack.lengths
    return encode(arrays, note=int(is_dense))


def pack_in(encoded: Tensor, tokens: int) -> Row:
    """Its first `tokens`, which are some whole rows."""
    (size,), bounds, *columns, starts, lengths = decode(content_of(encoded))
    count, kept = bounds.searchsorted(tokens), starts < tokens
    ownership = Ownership(int(size), bounds[: count + 1], *(column[:count] for column in columns))
    return Row(ownership, starts[kept], lengths[kept])


def held_tokens(batch: Batch) -> Tensor:
    """`[rows, local tokens]`, on the CPU: where this rank's tokens lie in the rows end to end."""
    total, ranks = batch.rows * batch.tokens, batch.ranks
    return on_host(_held, total // ranks.size, batch.encoded, total, ranks.rank).view(
        batch.rows, -1
    )


@host_function
def _held(encoded: Tensor, total: int, rank: int) -> Tensor:
    return torch.from_numpy(pack_in(encoded, total).ownership.indices(rank)).long()


def joined(x: Tensor, batch: Batch) -> Tensor:
    """Integers of shape `[..., rows or 1, local tokens]`, as whole rows. One gather."""
    x = x.expand(*x.shape[:-2], batch.rows, -1)
    room = x.numel() * batch.ranks.size
    whole = on_host(_joined, room, x, batch.encoded, name_of(batch.ranks))
    return whole.view(*x.shape[:-1], batch.tokens).to(x.device, x.dtype)


@host_function
def _joined(x: Tensor, encoded: Tensor, groups: str) -> Tensor:
    ranks, shards = ranks_named(groups), x.flatten(-2).long()
    layout = Layout.of(pack_in(encoded, shards.size(-1) * ranks.size).ownership)
    return gather(shards, ranks.groups.keys, seq_dim=-1, layout=layout).cpu().flatten()
