"""What each rank tells the others once per forward, and the signs that their batches differ."""

from collections.abc import Mapping
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...arguments import optional_tensor, tensor
from ...layout import check_divisible
from ...plan.runs import Ints, expand_runs
from .rows import PADDING, Row

WHOLE = "attention_mask", "cu_seq_lens_q", "num_items_in_batch"  # alike on all ranks
ABSENT = -1
ONE_BATCH = "Give every rank of the CP group the same batch, and shard it afterwards."


class Shards(NamedTuple):
    positions: Tensor  # [batch, tokens], with PADDING where a sharded mask says so
    whole_mask: Tensor | None
    cu_seq_lens: Tensor | None
    evidence: Mapping[str, Any]  # the arguments that can show different batches
    layout: str


def shards_of(
    given: Mapping[str, Any],
    evidence: Mapping[str, Any],
    shape: tuple[int, ...],
    size: int,
    layout: str,
) -> Shards:
    """`shape` is this rank's `(batch, tokens)`. All that one rank can check is checked here."""
    batch, tokens = shape
    position_ids = tensor("position_ids", given["position_ids"])
    mask = optional_tensor("attention_mask", given.get("attention_mask"))
    cu_seq_lens = optional_tensor("cu_seq_lens_q", given.get("cu_seq_lens_q"))
    if position_ids.shape not in (shape, (1, tokens)):
        raise ValueError(
            f"position_ids has shape {tuple(position_ids.shape)}, but the input is {shape}. Pass "
            "one position for each token, sharded as the input is."
        )
    if mask is not None and mask.shape not in (shape, (batch, tokens * size)):
        raise ValueError(
            f"attention_mask has shape {tuple(mask.shape)}, but the input is {shape}. Pass a "
            "padding mask of that shape, and describe packed documents with position_ids."
        )
    whole = np.array([0, tokens * size])
    check_divisible(f"The input has {tokens} tokens per rank", whole, size, layout)
    positions = position_ids.long().expand(shape)
    if mask is not None and mask.shape == shape:
        positions, mask = positions.masked_fill(mask.to(positions.device) == 0, PADDING), None
    return Shards(positions, mask, cu_seq_lens, {**evidence, "attention_mask": mask}, layout)


def _digest(value: Any) -> int:
    if value is None:
        return ABSENT
    numbers = torch.as_tensor(value).detach().cpu().double().numpy()
    return int.from_bytes(blake2b(numbers.tobytes(), digest_size=7).digest(), "big")


def message_of(shards: Shards) -> Tensor:
    """Digests of `WHOLE`, then positions, tokens and targets. Only the shape decides its size."""
    positions = shards.positions
    parts = [
        positions.new_tensor([_digest(shards.evidence.get(name)) for name in WHOLE]),
        positions,
    ]
    for name in "input_ids", "shift_labels":
        x = shards.evidence.get(name)
        if not isinstance(x, Tensor) or x.shape != positions.shape:
            x = torch.full_like(positions, ABSENT)
        parts.append(x.to(positions))
    return torch.cat([part.flatten() for part in parts])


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
