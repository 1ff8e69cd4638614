"""Cut Automodel's packs by a `Partition`, which then travels in the batch to every layer."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...adapters import automodel as adapter
from ...config import Config
from ...layout import BALANCED, ZIGZAG
from ...mask import Mask
from ...plan.runs import Ints
from ..errors import SwitchError
from ..megatron.errors import cannot_follow
from . import layers
from .layers import PACKS, TURN, Pack

_PER_TOKEN = "input_ids", "labels", "position_ids", "padding_mask"
_OF_THE_WHOLE_BATCH = "attention_mask", "causal_mask_mapping", "cu_seqlens_padded"
Batch = dict[str, Any]


def choose_sharder(settings: Config, proceed: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    """A model that cuts its batches by itself does so in zigzag, and calls us as it would TE."""
    model, turns, layout = arguments["model"], arguments["num_chunks"], settings.layout or ZIGZAG
    if model is None or arguments["model_sharder"] is not None or adapter.cuts_by_itself(model):
        return proceed()
    if not layers.takes_packs(model):
        raise SwitchError(
            f"cp_attention is enabled, but this {type(model).__name__} was not built by NeMo "
            "Automodel while the switch was on. Turn it on before the recipe's setup."
        )
    if arguments["is_thd"]:
        sharder, _ = adapter.sharder_types()
        return sharder(shard_batch=functools.partial(_cut_packs, layout, turns))
    sharder = proceed()
    sharder.shard_batch = functools.partial(_cut_rows, layout, turns, model, sharder.shard_batch)
    return sharder


def _cut_packs(
    layout: str,
    turns: int,
    cp_mesh: Any,
    _tp_mesh: Any,
    given: Batch,
    *,
    loss_mask: Tensor | None = None,
    padding_token_id: int = 0,
) -> tuple[Any, Batch, Any]:
    """With a pipeline, the rows of `given` are joined into one pack for each of its `turns`."""
    if loss_mask is not None:
        raise ValueError("A pack takes no loss_mask. Set its labels to -100 instead.")
    batch = adapter.JOIN_ROWS.function(given, num_chunks=turns, padding_token_id=padding_token_id)
    offsets = batch.get("cu_seqlens_padded", batch["cu_seqlens"])
    all_offsets = offsets.cpu().view(turns, -1).numpy()
    all_padding = batch["padding_mask"].cpu().view(turns, -1).numpy()
    packs = tuple(_pack_of(all_offsets[n], all_padding[n], cp_mesh, layout) for n in range(turns))
    first = packs[0].partition
    if first.cp_size > 1:
        batch = {key: x for key, x in batch.items() if key not in _OF_THE_WHOLE_BATCH}
        for key in _PER_TOKEN:
            rows = zip(packs, batch[key].view(turns, -1), strict=True)
            shares = torch.stack([pack.partition.shard(row) for pack, row in rows])
            batch[key] = shares if turns > 1 else shares[0]
        # As from Automodel's own cut: recurrent layers find their documents by these.
        longest = offsets.diff().amax(-1)
        batch.update(cu_seqlens=offsets, max_seqlen=longest)
        batch.update(cp_size=first.cp_size, cp_rank=first.cp_rank)
    placement = None
    if turns == 1:
        _, shard_layout = adapter.sharder_types()
        placement = shard_layout(
            local_token_global_indices=first.indices,
            padded_seq_len=first.mask.tokens,
            input_row_shape=tuple(given["input_ids"].shape),
        )
    return contextlib.nullcontext, _with_packs(batch, packs), placement


def _pack_of(offsets: Ints, is_padding: Any, cp_mesh: Any, layout: str) -> Pack:
    """Automodel counts the padding at a pack's end as part of its last document. We do not.

    With the offsets [0, 4, 8] and padding in rows 3, 6 and 7, the real ones are [0, 3, 5].
    """
    padded = np.append(offsets[offsets != adapter.UNUSED_OFFSET][:-1], len(is_padding))
    real = np.append(0, np.cumsum(~is_padding))[padded]
    return Pack(functools.partial(Mask.documents, real, cu_seqlens_padded=padded), cp_mesh, layout)


def _cut_rows(
    layout: str,
    turns: int,
    model: Any,
    cut: Callable[..., tuple[Any, Batch, Any]],
    cp_mesh: Any,
    tp_mesh: Any,
    given: Batch,
    **kwargs: Any,
) -> tuple[Any, Batch, Any]:
    """Automodel cuts each row of a dense batch in zigzag, which is also its balanced layout."""
    has_cp = cp_mesh is not None and cp_mesh.size() > 1
    if has_cp and layout not in (ZIGZAG, BALANCED):
        raise cannot_follow(layout, "Automodel cuts a dense batch in zigzag", "Pack the batches")
    if has_cp:
        _refuse_lost_mask(given)
    context, batch, placement = cut(cp_mesh, tp_mesh, given, **kwargs)
    if not any(map(adapter.packs_only, model.modules())):
        return context, batch, placement
    if not has_cp:
        if model.training:
            raise SwitchError(
                f"cp_attention is enabled, but without CP, {type(model).__name__} attends to a "
                "dense batch through transformers. Set packed_sequence.packed_sequence_size or "
                "distributed.cp_size, or set cp_attention.enabled to false."
            )
        return context, batch, placement
    rows = len(batch["labels"]) // turns
    masks = functools.partial(Mask.documents, np.arange(rows + 1) * placement.padded_seq_len)
    return context, _with_packs(batch, (Pack(masks, cp_mesh, ZIGZAG),)), placement


def _refuse_lost_mask(batch: Batch) -> None:
    """Automodel's cut drops the `attention_mask`, which is harmless only with right padding."""
    if adapter.NEAT_DOCUMENTS in batch:
        raise SwitchError(
            "Under CP, Automodel drops the mask of a pack with packing_strategy: neat, so its "
            "documents would see each other. Set packed_sequence.packing_strategy to thd."
        )
    mask = batch.get("attention_mask")
    if isinstance(mask, Tensor) and mask.dim() == 2 and (mask[:, 1:] > mask[:, :-1]).any():
        raise SwitchError(
            "Under CP, Automodel drops the attention_mask, and this one hides more than the end of "
            "a row. Pad on the right, and pack documents with packing_strategy: thd."
        )


def _with_packs(batch: Batch, packs: tuple[Pack, ...]) -> Batch:
    """A pipeline splits each tensor of the batch, and gives all microbatches everything else."""
    batch[PACKS] = packs
    if len(packs) > 1:
        batch[TURN] = torch.arange(len(packs), device="cpu")
    return batch
