"""A microbatch's rows as one pack under a `Partition`, in place of verl's own cut.

verl cuts each tensor by one function and joins each result by another. While a pack is in use, both
follow it: so do labels, temperatures, a teacher's top-k and recorded routes.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from te_cp_attention.arguments import refusal
from te_cp_attention.host_values import uploaded
from te_cp_attention.integrations.megatron import shard_masked_batch, shard_packed_batch
from te_cp_attention.integrations.megatron.batches import pack_of
from te_cp_attention.mask import Mask, tree_position_ids
from te_cp_attention.partition import Partition
from te_cp_attention.plan.runs import Ints, exclusive_sum
from te_cp_attention.prefixes import PrefixTree, prefix_tree
from te_cp_attention.uploads import beside, taken


@dataclass(frozen=True)
class Rows:
    """A batch's tokens on the CPU, laid end to end."""

    tokens: Ints
    lengths: Ints
    keys: Ints | None  # for each token, the bits of its row's own temperature

    @staticmethod
    def of(batch: Any) -> "Rows":
        ids, temperature = batch["input_ids"], batch.get("temperature", None)
        lengths, keys = ids.offsets().diff().cpu().numpy(), None
        if isinstance(temperature, Tensor) and temperature.dim():
            keys = temperature.float().cpu().view(torch.int32).numpy().repeat(lengths)
        return Rows(ids.values().cpu().numpy(), lengths, keys)


@dataclass(frozen=True)
class Pack:
    tree: PrefixTree
    part: Partition
    params: Any  # Megatron's `PackedSeqParams`
    # For each of this rank's rows: its place in the pack and in its sequence, the input token that
    # it is, and the one that it predicts. A sequence's last token, which has none, gets the first.
    indices: Ints
    positions: Ints
    sources: Ints
    targets: Ints

    @staticmethod
    def of(rows: Rows, shares: bool, layout: str, multiple: int, group: Any, device: Any) -> "Pack":
        if shares:
            tree = prefix_tree(rows.tokens, rows.lengths, keys=rows.keys, multiple=multiple)
        else:
            tree = _side_by_side(rows.lengths, multiple)
        positions = tree_position_ids(tree.lengths, tree.parents)
        # The model checks its input against these tokens.
        whole = {"tokens": uploaded(torch.from_numpy(rows.tokens[tree.sources])[None], device)}
        place = group.size(), group.rank()
        if tree.is_shared:
            masks = functools.partial(Mask.tree, tree.lengths, tree.parents)
            whole["position_ids"] = positions[None]
            _, params = shard_masked_batch(whole, masks, *place, layout=layout)
        else:
            ends = exclusive_sum(tree.lengths).tolist()
            _, params = shard_packed_batch(
                whole, ends, *place, cu_seqlens_padded=ends, layout=layout
            )
        tag = pack_of(params)
        assert tag is not None
        part = tag.cut.partition.on(group)
        indices = part.indices.numpy()
        sources, offsets = tree.sources[indices], exclusive_sum(rows.lengths)
        row = offsets.searchsorted(sources, "right") - 1
        targets = np.where(sources + 1 < offsets[row + 1], sources + 1, offsets[row])
        return Pack(tree, part, params, indices, positions.numpy()[indices], sources, targets)

    def shard(self, x: Tensor, is_target: bool) -> Tensor:
        """Nested `[rows, tokens, ...]` to this rank's `[1, tokens, ...]`."""
        values, tokens = x.values(), len(self.tree.places)
        if len(values) != tokens:
            raise refusal("input_ids", values, f"an entry for each of the batch's {tokens} tokens")
        return taken(values, 0, self.targets if is_target else self.sources)[None]

    def gather(self, x: Tensor, offsets: Tensor) -> Tensor:
        """The reverse. Each rank computes the whole loss, so only its own share gets a gradient."""
        whole = own = x[0]
        if self.part.cp_size > 1:
            whole = self.part.gather(own.detach()).index_copy(0, beside(own, self.indices), own)
        return torch.nested.nested_tensor_from_jagged(taken(whole, 0, self.tree.places), offsets)


def _side_by_side(lengths: Ints, multiple: int) -> PrefixTree:
    """Each row is a root, and so is the padding."""
    places, padding = np.arange(lengths.sum()), -lengths.sum() % multiple
    sizes = np.append(lengths, padding) if padding else lengths
    sources, counts = (np.pad(x, (0, padding)) for x in (places, np.ones_like(places)))
    mask = Mask.documents(exclusive_sum(sizes))
    return PrefixTree(mask, sources, places, counts, sizes, np.full_like(sizes, -1))


_in_use: ContextVar[Pack | None] = ContextVar("pack", default=None)


@contextmanager
def using(pack: Pack) -> Iterator[None]:
    token = _in_use.set(pack)
    try:
        yield
    finally:
        _in_use.reset(token)


def _preprocess(pack: Pack, call: dict[str, Any]) -> tuple[Tensor, Any, Tensor]:
    """The other arguments ask for padding, which the pack has from the same settings."""
    own = pack.shard(call["input_ids"], is_target=call.get("need_roll", False))
    return own, pack.params, beside(own, pack.positions)[None]


def _postprocess(pack: Pack, call: dict[str, Any]) -> Tensor:
    if not call.get("post_process", True):
        return call["output"]
    return pack.gather(call["output"], call["input_ids"].offsets())


def _following(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def following(*args: Any, **kwargs: Any) -> Any:
        if (pack := _in_use.get()) is None:
            return original(*args, **kwargs)
        return replacement(pack, signature.bind(*args, **kwargs).arguments)

    return following


def replacements(util: Any) -> dict[Callable[..., Any], Callable[..., Any]]:
    pairs = {util.preprocess_thd_engine: _preprocess, util.postprocess_thd_engine: _postprocess}
    return {original: _following(original, ours) for original, ours in pairs.items()}
