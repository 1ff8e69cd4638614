"""Pad a trainer's whole batch, cut this rank's shard from it, and rejoin the results."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from ....adapters.transformers import TOKEN_TYPES
from ....arguments import refusal
from ....layout import BALANCED, CONTIGUOUS, ZIGZAG
from ....runtime.fingerprints import RankMismatchError
from ....sharding import gather, shard
from ..documents import counted
from .positions import default_positions

IGNORED = -100
# What has an entry for each token, and its padding. All else, such as pixels, stays whole.
_FILLERS = dict.fromkeys(("labels", "shift_labels"), IGNORED) | dict.fromkeys(
    ("input_ids", "inputs_embeds", "attention_mask", *TOKEN_TYPES), 0
)
# The collator's account of the documents, which padding makes stale.
_STALE = "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"


def _summary(value: Any) -> str:
    if isinstance(value, Mapping):
        return str({name: _summary(x) for name, x in value.items()})
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_summary, value))}]"
    if not isinstance(value, Tensor):
        return repr(value) if isinstance(value, int | float | str | None) else type(value).__name__
    content: Any = value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
    return f"{tuple(value.shape)} with checksum {zlib.crc32(content):08x}"


def refuse_different_batches(batch: Mapping[str, Any], group: dist.ProcessGroup) -> None:
    """Goes first: after it, every rank raises the same errors and sends the same sizes."""
    summaries: list[Any] = [None] * group.size()
    dist.all_gather_object(summaries, {name: _summary(x) for name, x in batch.items()}, group=group)
    first = summaries[0]
    for rank, other in enumerate(summaries):
        for name in first | other:
            if first.get(name) != other.get(name):
                raise RankMismatchError(
                    f"The CP ranks were given different batches: {name} is {first.get(name)} on "
                    f"CP rank 0, and {other.get(name)} on CP rank {rank}. Seed the data and the "
                    "collator alike on all ranks, with dataloader_num_workers=0 if they are random."
                )


def _targets_of(batch: Mapping[str, Any]) -> Tensor | None:
    """Shifted exactly as the model's own loss would, so that the same tokens count."""
    if batch.get("shift_labels") is not None:
        return batch["shift_labels"]
    labels = batch.get("labels")
    if not isinstance(labels, Tensor) or labels.dim() != 2:
        return None
    return pad(labels[:, 1:], (0, 1), value=IGNORED)


def refuse_targets_in_padding(batch: Any) -> None:
    """In transformers' attention, padding sees the text before it. In ours it sees nothing."""
    if not isinstance(batch, Mapping):
        return
    mask, targets = batch.get("attention_mask"), _targets_of(batch)
    if isinstance(mask, Tensor) and targets is not None and mask.shape == targets.shape:
        follows_text = (mask == 0) & (mask.cumsum(1) > 0)
        if count := int((follows_text & (targets != IGNORED)).sum()):
            raise ValueError(
                f"labels train on {count} tokens of padding, whose logits mean nothing. Set labels "
                f"to {IGNORED} wherever attention_mask is 0."
            )


@dataclass(frozen=True)
class Cut:
    """How one batch is dealt to the ranks of a group."""

    group: dist.ProcessGroup
    layout: str
    tokens: int  # in a row, before padding
    held: Tensor  # [rows, ranks, local tokens]: places in the padded row
    offsets: Tensor  # of the documents, with the padded rows end to end

    def own(self, x: Tensor, filler: int) -> Tensor:
        """`x` is `[rows, tokens, ...]`."""
        missing = self.held[0].numel() - self.tokens
        padded = pad(x, (0, 0) * (x.dim() - 2) + (0, missing), value=filler)
        return _taken(padded, self.held[:, self.group.rank()])

    def is_shard(self, x: Tensor) -> bool:
        return x.shape[:2] == self.held[:, 0].shape

    def whole(self, x: Tensor) -> Tensor:
        """Undoes `own`, on every rank. The gradient of `x` is the sum of all ranks' uses."""
        joined = gather(x, self.group, seq_dim=1, layout=CONTIGUOUS)
        return _taken(joined, self.held.flatten(1).argsort(1)[:, : self.tokens])


def _taken(x: Tensor, index: Tensor) -> Tensor:
    return x[torch.arange(len(x), device=x.device)[:, None], index.to(x.device)]


def _document_starts(batch: Mapping[str, Any], shape: torch.Size) -> tuple[Tensor, bool]:
    """Where a document or padding begins, as `[rows, tokens]`, and whether that makes a pack."""
    positions = batch.get("position_ids", torch.arange(shape[1]))
    starts = (counted(positions) == 0).cpu().expand(shape)
    mask = batch.get("attention_mask")
    real = torch.ones(shape, dtype=torch.bool) if mask is None else mask.cpu() != 0
    edges = real != pad(real[:, :-1], (1, 0))
    is_pack = bool(((starts | edges) & real).sum(1).max() > 1)
    starts = (starts & real) | edges
    if (given := batch.get("cu_seq_lens_q")) is not None:
        # Kept, so that offsets which contradict the positions are still refused.
        starts.view(-1)[given[given < starts.numel()].cpu().long()] = True
    return starts, is_pack


def _cut(
    batch: Mapping[str, Any], shape: torch.Size, group: dist.ProcessGroup, layout: str | None
) -> Cut:
    size, tokens = group.size(), shape[1]
    starts, is_pack = _document_starts(batch, shape)
    layout = layout or (BALANCED if is_pack else ZIGZAG)
    padded = tokens + -tokens % (2 * size)
    bounds = pad(starts, (0, padded - tokens + 1))
    bounds[:, [0, tokens, padded]] = True
    places, held = torch.arange(padded), []
    for row in bounds:
        is_dealt = layout == BALANCED and "position_ids" in batch
        offsets = row.nonzero()[:, 0] if is_dealt else [0, padded]
        ranks = (
            shard(places, size, r, cu_seqlens_padded=offsets, layout=layout) for r in range(size)
        )
        held.append(torch.stack(list(ranks)))
    end_to_end = pad(bounds[:, :-1].flatten(), (0, 1), value=True).nonzero()[:, 0]
    return Cut(group, layout, tokens, torch.stack(held), end_to_end.int())


def _check_shapes(batch: Mapping[str, Any], shape: torch.Size) -> None:
    for name in _FILLERS.keys() - {"inputs_embeds"} & batch.keys():
        if not isinstance(batch[name], Tensor) or batch[name].shape != shape:
            raise refusal(name, batch[name], f"a tensor of shape {tuple(shape)}, like the input")
    positions = batch.get("position_ids")
    fitting = shape, (1, shape[1])
    if positions is not None and getattr(positions, "shape", ())[-2:] not in fitting:
        raise refusal(
            "position_ids", positions, f"a tensor of shape {tuple(shape)}, after any axes"
        )
    if "logits_to_keep" in batch:
        raise refusal("logits_to_keep", batch["logits_to_keep"], "a batch without it")


def sharded(
    batch: Mapping[str, Any], head: Any, group: dist.ProcessGroup, layout: str | None
) -> tuple[dict[str, Any], Cut]:
    """This rank's arguments for the model, with `shift_labels` in the place of `labels`."""
    whole = {name: x for name, x in batch.items() if x is not None}
    text = whole.get("input_ids", whole.get("inputs_embeds"))
    if not isinstance(text, Tensor) or text.dim() < 2:
        raise refusal("input_ids", text, "a [batch, tokens] tensor from the collator")
    shape = text.shape[:2]
    _check_shapes(whole, shape)
    if "position_ids" not in whole and (counts := default_positions(head, whole, text)) is not None:
        whole["position_ids"] = counts
    if (targets := _targets_of(whole)) is not None:
        whole["shift_labels"] = targets
    for name in "labels", *_STALE:
        whole.pop(name, None)
    cut = _cut(whole, shape, group, layout)
    if cut.held[0].numel() > cut.tokens:
        whole.setdefault("attention_mask", torch.ones(shape, dtype=torch.long, device=text.device))
    own = {name: cut.own(x, _FILLERS[name]) if name in _FILLERS else x for name, x in whole.items()}
    if (positions := whole.get("position_ids")) is not None:
        axes = [cut.own(x.expand(shape), 0) for x in positions.reshape(-1, *positions.shape[-2:])]
        own["position_ids"] = torch.stack(axes) if positions.dim() == 3 else axes[0]
        own["cu_seq_lens_q"] = cut.offsets
    return own, cut
