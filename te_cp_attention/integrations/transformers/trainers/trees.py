"""A trainer's rows as one tree of their shared prefixes, dealt to the ranks of a group.

Only the decoder sees the tree. The model around it puts pictures among the tokens, and derives
positions and masks from them, on whole rows as ever.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ....adapters.transformers import MARKERS, TOKEN_TYPES
from ....layout import BALANCED, Layout
from ....mask import Mask
from ....partition import Partition
from ....plan.runs import Ints, expand_runs
from ....plan.slices import UNBOUNDED, Slices
from ....prefixes import LEAST_SHARE, PrefixTree, prefix_tree
from ....runtime.groups import ranks_of
from ....uploads import beside
from ..batches import Batch, encoded_pack
from ..pictures import beside_text
from ..predicates import Rule
from ..rows import Row
from ..targets import ignored_in, padding_after_text, real_tokens
from .batches import placeholders_in, read_batch, summary_of
from .cuts import ownership_of
from .sharing import cannot_share


@dataclass(frozen=True)
class TreeCut:
    """As a `BatchCut`, but shards are `[1, tokens, ...]`. Indices count the rows end to end."""

    partition: Partition
    batch: Batch
    padding: Tensor  # [rows, tokens]: True on the batch's own padding, where it follows a text
    positions: Tensor | None  # of whole rows, for a decoder that is handed none
    held: Ints  # [local tokens] where each lies in the batch, or -1 for the tree's padding
    real: Ints  # [real tokens] where each lies in the batch
    places: Ints  # [real tokens] where each lies in the tree

    def own(self, x: Tensor, filler: int) -> Tensor:
        held = beside(x, self.held)
        is_padding = (held < 0).view(-1, *[1] * (x.dim() - 2))
        return x.flatten(0, 1)[held].masked_fill(is_padding, filler)[None]

    def is_shard(self, x: Tensor) -> bool:
        return x.shape[:2] == (1, len(self.held))

    def whole(self, x: Tensor) -> Tensor:
        """Each row's own results, and 0 for padding. A shared token's gradient sums the rows'."""
        tree = self.partition.gather(x[0])
        rows = tree.new_zeros(self.padding.numel(), *tree.shape[1:])
        rows[beside(x, self.real)] = tree[beside(x, self.places)]
        return rows.unflatten(0, self.padding.shape)


def _is_doubled(x: Any) -> bool:
    """Whether its second half repeats its first."""
    if not isinstance(x, Tensor | list | tuple) or getattr(x, "ndim", 1) == 0 or len(x) % 2:
        return False
    first, second = x[: len(x) // 2], x[len(x) // 2 :]
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return torch.equal(first, second)
    return summary_of(first) == summary_of(second)


def _pictures_of_rows(batch: dict[str, Any], ids: Tensor, config: Any) -> Tensor:
    """`[rows, 1]` numbers, which are equal only for rows that are known to have the same pictures.

    Each family lays pictures out in its own way, but all hand them to the placeholders in order. A
    batch of pairs has the chosen rows first, and then the rejected ones with the pictures again.
    """
    pictures = [x for name, x in beside_text(batch).items() if name not in TOKEN_TYPES]
    numbers = torch.arange(len(ids))[:, None]
    if not pictures:
        return 0 * numbers
    counts = [(ids == token).sum(1) for token in placeholders_in(config)]
    is_paired = any(x.any() for x in counts) and all(map(_is_doubled, [*counts, *pictures]))
    return numbers % (len(ids) // 2) if is_paired else numbers


def _begin_apart(batch: dict[str, Any]) -> bool:
    """Whether a glance shows that nothing is shared. Reading the documents takes far longer."""
    ids, mask = batch["input_ids"], batch.get("attention_mask")
    is_marked = any(name in batch for name in ("position_ids", *MARKERS))
    if is_marked or not isinstance(mask, Tensor) or mask.shape != ids.shape:
        return False
    real = mask.cpu().numpy()
    if not real[:, 0].all() or real.max() > 1:  # padding on the left, or numbered documents
        return False
    starts = ids[:, : math.ceil(LEAST_SHARE * real.sum(1).min())].tolist()
    return len(set(map(tuple, starts))) == len(starts)


def tree_cut_of(
    batch: dict[str, Any],
    targets: Tensor | None,
    head: Any,
    group: dist.ProcessGroup | None,
    layout: str | None,
) -> TreeCut | None:
    """None if nothing is shared. `batch` comes from `with_flat_mask`, and `targets` are shifted."""
    if "input_ids" not in batch or _begin_apart(batch):
        return None
    pack, positions = read_batch(batch, head)
    if len(pack.starts) < 2:
        return None
    ids = batch["input_ids"].cpu()
    # Beside its id, these decide a token's results. Without positions, a model counts columns.
    tables: list[Any] = [torch.arange(ids.size(1)) if positions is None else positions]
    tables += [_pictures_of_rows(batch, ids, head.config), targets, *map(batch.get, TOKEN_TYPES)]
    planes = [x.cpu().long().expand(*x.shape[:-2], *ids.shape) for x in tables if x is not None]
    keys = torch.cat([x.reshape(-1, ids.numel()) for x in planes]).numpy().T
    real, is_real = expand_runs(pack.starts, pack.lengths).astype(np.int64), real_tokens(pack)
    if targets is not None and (targets.cpu().numpy().ravel()[~is_real] != ignored_in(batch)).any():
        return None  # The tree has no place for padding on the left that predicts a first token.
    ranks = ranks_of(group)
    multiple = 2 * ranks.size if ranks.size > 1 else 1
    tree = prefix_tree(ids.numpy().ravel()[real], pack.lengths, keys=keys[real], multiple=multiple)
    if not tree.is_shared:
        return None

    tokens = len(tree.sources)
    ownership = ownership_of(tree.mask, layout or BALANCED, ranks.size, top_k=None)
    part = Partition(tree.mask, group, Layout.of(ownership))
    held = np.where(tree.counts > 0, real[tree.sources], -1)[ownership.indices(ranks.rank)]
    encoded = encoded_pack(Row(ownership, np.array([0]), np.array([tokens])), tokens)
    return TreeCut(
        part,
        Batch(encoded, 1, tokens, True, ranks, tree=partial(_under_rule, tree, part, real)),
        torch.from_numpy(padding_after_text(is_real.reshape(ids.shape))),
        positions,
        held,
        real,
        tree.places,
    )


def _under_rule(tree: PrefixTree, part: Partition, real: Ints, rule: Rule) -> Mask | Partition:
    """For one kind of layer."""
    if rule.chunk is not None or rule.parts is not None:
        raise cannot_share(["the model's mask cuts its rows into chunks or parts"])
    mask = tree.mask
    if rule.window is not None:
        mask = Mask.tree(tree.lengths, tree.parents, window_size=(rule.window - 1, 0))
    if rule.blocks is not None:
        mask = _with_blocks(mask, tree, rule.blocks.cpu().numpy().ravel()[real], rule)
    return mask if part.cp_size == 1 else part.with_mask(mask)


def _with_blocks(mask: Mask, tree: PrefixTree, blocks: Ints, rule: Rule) -> Mask:
    """In a block, such as a picture of Gemma 3, a token also sees the later ones.

    `blocks` numbers each input token's block in its row, or is -1.
    """
    contents = mask.contents
    positions = contents.position_of(tree.places)
    continues = (blocks[1:] >= 0) & (blocks[1:] == blocks[:-1]) & (positions[1:] > 0)
    is_in_node = (np.diff(tree.places) == 1) & (np.diff(tree.counts[tree.places]) == 0)
    edges = np.diff(continues.astype(np.int8), prepend=0, append=0)
    first, last = (edges > 0).nonzero()[0], (edges < 0).nonzero()[0]
    rows = (positions == 0).cumsum()
    is_broken = np.unique(np.stack([rows[first], blocks[first]]), axis=1).shape[1] < len(first)
    window = UNBOUNDED if rule.window is None or rule.window_cuts_blocks else rule.window
    if (continues & ~is_in_node).any() or is_broken or (last - first >= window).any():
        raise cannot_share(
            [
                "the model lets a block of tokens see each other that reaches the end of a shared "
                "prefix, has a gap, or is longer than a window"
            ]
        )
    start, stop = np.unique(np.stack([tree.places[first], tree.places[last] + 1]), axis=1)
    document: Any = contents.query_offsets.searchsorted(start, "right") - 1
    later = Slices.of(start, stop, start, stop, 1, UNBOUNDED, document)
    return Mask.of(contents._replace(slices=Slices.union([contents.slices, later])))
