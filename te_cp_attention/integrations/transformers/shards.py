"""What each rank tells the others once per forward, and the signs that their batches differ."""

from collections.abc import Mapping, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...adapters.transformers import MARKERS, TOKEN_TYPES
from ...arguments import optional_tensor
from ...plan.runs import Ints
from .markers import Documents, documents_in, is_among, whole_numbers

_MARKERS = "attention_mask", *MARKERS
EVIDENCE = *_MARKERS, "input_ids", "shift_labels", "num_items_in_batch"
WHOLE = *_MARKERS, "num_items_in_batch", "pixel_values, or a tensor like it,"  # alike on all ranks
ABSENT = -1
ONE_BATCH = "Give every rank of the CP group the same batch, and shard it afterwards."
_SAMPLES = 1024  # of each picture tensor, which is too large to read on the host


class Shards(NamedTuple):
    tokens: Tensor  # [batch, tokens]; only its shape and device count
    position_ids: Tensor | None
    evidence: tuple[Any, ...]  # as `EVIDENCE` names it
    pictures: tuple[Tensor, ...]


class Planes(NamedTuple):
    """What the ranks have sent of one row. Each is `[ranks, local tokens]`."""

    ids: Ints
    targets: Ints
    mask: Ints
    seq_idx: Ints
    axes: Ints  # of the positions, so with one more dimension in front

    @classmethod
    def of(cls, row: Ints) -> "Planes":
        ids, targets, mask, seq_idx, *axes = row
        return cls(ids, targets, mask, seq_idx, np.stack(axes))


def check_shapes(
    position_ids: Tensor | None, mask: Tensor | None, shape: tuple[int, ...], size: int
) -> None:
    """`shape` is this rank's `(batch, tokens)`."""
    batch, tokens = shape
    given = shape if position_ids is None else tuple(position_ids.shape)
    if len(given) > 3 or not is_among(given[-2:], [shape, (1, tokens)]):
        raise ValueError(
            f"position_ids has shape {given}, but the input is {shape}. Pass one position for "
            "each token, after any axes, and sharded as the input is."
        )
    if mask is not None and not is_among(mask.shape, [shape, (batch, tokens * size)]):
        raise ValueError(
            f"attention_mask has shape {tuple(mask.shape)}, but the input is {shape}. Pass a "
            "mask of that shape, with 0 for padding, and 1 or the document's number elsewhere."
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
    rows, local = tokens.shape[:2]
    check_shapes(position_ids, mask, (rows, local), size)
    marked = documents_in(known, [(rows, local), (rows, local * size)])
    names = [name for name in sorted(others) if name not in TOKEN_TYPES]
    pictures = [others[name] for name in names if isinstance(others[name], Tensor)]
    markers = mask, marked.cu_seq_lens_q, marked.cu_seq_lens_k, marked.seq_idx
    evidence = *markers, *[known.get(name) for name in EVIDENCE[len(markers) :]]
    return Shards(
        tokens if tokens.dim() == 2 else tokens[..., 0], position_ids, evidence, (*pictures,)
    )


def whole_markers(evidence: Mapping[str, Any], tokens: int) -> Documents:
    """Those that are no shards. `tokens` is a whole row's."""
    tables = evidence["attention_mask"], evidence["seq_idx"]
    mask, seq_idx = (x if x is not None and x.size(1) == tokens else None for x in tables)
    masks = () if mask is None else (mask,)
    return Documents(None, evidence["cu_seq_lens_q"], evidence["cu_seq_lens_k"], seq_idx, masks)


def _digest(value: Any) -> int:
    if value is None:
        return ABSENT
    numbers = torch.as_tensor(value).detach().cpu().double().numpy()
    return int.from_bytes(blake2b(numbers.tobytes(), digest_size=7).digest(), "big")


def message_of(
    tokens: Tensor, position_ids: Tensor, evidence: Mapping[str, Any], pictures: Sequence[Tensor]
) -> Tensor:
    """Digests of `WHOLE`, and then `Planes`. Only shapes decide its size."""
    shape, device = tokens.shape, tokens.device
    shards = {name: x for name, x in evidence.items() if getattr(x, "shape", None) == shape}
    samples = [_digest(x.flatten()[:: x.numel() // _SAMPLES | 1]) >> 8 for x in pictures]
    whole = [None if name in shards else evidence[name] for name in WHOLE[:-1]]
    parts = [torch.tensor([_digest(x) for x in (*whole, samples)])]
    fillers = {"input_ids": ABSENT, "shift_labels": ABSENT, "attention_mask": 1, "seq_idx": 0}
    for name, filler in fillers.items():
        x = shards[name] if name in shards else torch.full(shape, filler, device=device)
        parts.append(whole_numbers(x))
    axes = position_ids if position_ids.dim() == 3 else position_ids[None]
    parts.append(axes[: 1 if len(axes) > 3 else 3].expand(-1, *shape))  # The first of four counts.
    return torch.cat([part.to(device, torch.long).flatten() for part in parts])


def check_digests(digests: Ints) -> None:
    """`digests` is `[ranks, len(WHOLE)]`."""
    for name, values in zip(WHOLE, digests.T, strict=True):
        # A rank that lacks a marker would find other documents. One that lacks a count has no loss.
        if len(set(values) - (set() if name in _MARKERS else {ABSENT})) > 1:
            raise ValueError(
                f"{name} describes the whole batch, but differs between the CP ranks. {ONE_BATCH}"
            )
