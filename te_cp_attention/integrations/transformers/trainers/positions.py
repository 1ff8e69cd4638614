"""The positions that a model would count for itself, which it cannot do from a shard."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..obstacles import decoder_of

_GRIDS = "image_grid_thw", "video_grid_thw"


def _counts_otherwise(decoder: Any, mask: Tensor | None) -> str | None:
    embeddings = getattr(decoder, "embeddings", None)
    if hasattr(embeddings, "create_position_ids_from_input_ids"):
        return "counts its positions from its padding token"
    # OPT skips padding and GPT-2 counts it. With rotary positions it makes no difference.
    is_rotary = getattr(decoder.config, "rope_parameters", None) is not None
    if not is_rotary and mask is not None and not mask[:, 0].all():
        return "may or may not count the padding on the left"
    return None


def default_positions(head: Any, batch: Mapping[str, Any], text: Tensor) -> Tensor:
    if hasattr(head.base_model, "get_rope_index") and any(name in batch for name in _GRIDS):
        on_grids = head.base_model.get_rope_index
        takes = inspect.signature(on_grids).parameters
        return on_grids(**{name: x for name, x in batch.items() if name in takes})[0]
    if cause := _counts_otherwise(decoder_of(head), batch.get("attention_mask")):
        raise ValueError(
            f"The batch has no position_ids, and {type(head).__name__} {cause}. Under context "
            "parallelism, have the collator return them."
        )
    return torch.arange(text.size(1), device=text.device)[None]
