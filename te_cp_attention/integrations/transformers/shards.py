"""What each rank tells the others once per forward, and the signs that their batches differ."""

from collections.abc import Mapping, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...adapters.transformers import TOKEN_TYPES
from ...arguments import optional_tensor
from ...plan.runs import Ints, expand_runs
from .rows import Row

EVIDENCE = "attention_mask", "cu_seq_lens_q", "num_items_in_batch", "input_ids", "shift_labels"
WHOLE = *EVIDENCE[:3], "pixel_values, or a tensor like it,"  # alike on all ranks
ABSENT = -1
ONE_BATCH = "Give every rank of the CP group the same batch, and shard it afterwards."
_SAMPLES = 1024  # of each picture tensor, which is too large to read on the host


class Shards(NamedTuple):
    tokens: Tensor  # [batch, tokens]; only its shape and device count
    position_ids: Tensor | None
    evidence: tuple[Any, ...]  # as `EVIDENCE` names it
    pictures: tuple[Tensor, ...]


def check_shapes(
    position_ids: Tensor | None, mask: Tensor | None, shape: tuple[int, ...], size: int
) -> None:
    """`shape` is this rank's `(batch, tokens)`."""
    batch, tokens = shape
    given = shape if position_ids is None else tuple(position_ids.shape)
    if len(given) > 3 or given[-2:] not in (shape, (1, tokens)):
        raise ValueError(
            f"position_ids has shape {given}, but the input is {shape}. Pass one position for "
            "each token, after any axes, and sharded as the input is."
        )
    if mask is not None and tuple(mask.shape) not in (shape, (batch, tokens * size)):
        raise ValueError(
            f"attention_mask has shape {tuple(mask.shape)}, but the input is {shape}. Pass a "
            "padding mask of that shape, and describe packed documents with position_ids."
        )


def shards_of(
    tokens: Tensor,
    given: Mapping[str, Any],
    known: Mapping[str, Any],
    others: Mapping[str, Any],
    size: int,
) -> Shards:
    """`known` adds the arguments of outer calls to `given`. `others` are those beside the text."""
    position_ids = optional_tensor("position_ids", given.get("position_ids"))
    mask = optional_tensor("attention_mask", given.get("attention_mask"))
    optional_tensor("cu_seq_lens_q", known.get("cu_seq_lens_q"))
    check_shapes(position_ids, mask, tuple(tokens.shape[:2]), size)
    names = [name for name in sorted(others) if name not in TOKEN_TYPES]
    pictures = [others[name] for name in names if isinstance(others[name], Tensor)]
    evidence = mask, *[known.get(name) for name in EVIDENCE[1:]]
    return Shards(
        tokens if tokens.dim() == 2 else tokens[..., 0], position_ids, evidence, (*pictures,)
    )


def _digest(value: Any) -> int:
    if value is None:
        return ABSENT
    numbers = torch.as_tensor(value).detach().cpu().double().numpy()
    return int.from_bytes(blake2b(numbers.tobytes(), digest_size=7).digest(), "big")


def message_of(
    tokens: Tensor, position_ids: Tensor, evidence: Mapping[str, Any], pictures: Sequence[Tensor]
) -> Tensor:
    """Digests of `WHOLE`; tokens, targets and padding; and each axis of the positions.

    Only shapes decide its size.
    """
    mask, shape, device = evidence["attention_mask"], tokens.shape, tokens.device
    is_sharded = mask is not None and mask.shape == shape
    samples = [_digest(x.flatten()[:: x.numel() // _SAMPLES | 1]) >> 8 for x in pictures]
    whole = None if is_sharded else mask, *(evidence[name] for name in EVIDENCE[1:3]), samples
    parts = [torch.tensor([_digest(x) for x in whole])]
    for x in evidence["input_ids"], evidence["shift_labels"]:
        fits = isinstance(x, Tensor) and x.shape == shape
        parts.append(x if fits else torch.full(shape, ABSENT, device=device))
    parts.append(mask != 0 if is_sharded else torch.ones(shape, device=device))
    axes = position_ids if position_ids.dim() == 3 else position_ids[None]
    parts.append(axes[: 1 if len(axes) > 3 else 3].expand(-1, *shape))  # The first of four counts.
    return torch.cat([part.to(device, torch.long).flatten() for part in parts])


def check_digests(digests: Ints) -> None:
    """`digests` is `[ranks, len(WHOLE)]`."""
    for name, values in zip(WHOLE, digests.T, strict=True):
        if len(set(values) - {ABSENT}) > 1:
            raise ValueError(
                f"{name} describes the whole batch, but differs between the CP ranks. {ONE_BATCH}"
            )


def check_seams(rows: list[Row], ids: Ints, targets: Ints) -> None:
    """Where a text passes to another rank, a target must be that rank's next token.

    `ids` and `targets` are `[batch, ranks, tokens]`. Targets need not be next tokens at all, so
    this judges only if they are everywhere else. One odd target is not evidence either.
    """
    inside, seams = [], []
    for row, row_ids, row_targets in zip(rows, ids, targets, strict=True):
        size, tokens = row_ids.shape
        stored = np.empty(size * tokens, np.int64)
        stored[row.stripes.order()] = np.arange(size * tokens)
        earlier = expand_runs(row.starts, row.lengths - 1)
        here, after = stored[earlier], stored[earlier + 1]
        target, following = row_targets.ravel()[here], row_ids.ravel()[after]
        judged, crosses = (target >= 0) & (following >= 0), here // tokens != after // tokens
        inside.append((target == following)[judged & ~crosses])
        seams.append((target != following)[judged & crosses])
    follows, broken = np.concatenate(inside), np.concatenate(seams).sum()
    if len(follows) and follows.all() and broken > 1:
        raise ValueError(
            f"The CP ranks hold shards of different texts: at {broken} places, shift_labels on one "
            f"rank is not the next token of input_ids on the other. {ONE_BATCH}"
        )
