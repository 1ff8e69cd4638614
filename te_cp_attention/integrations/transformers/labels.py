"""Next-token targets, which must be made before sharding parts a token from its successor."""

import torch
from torch import Tensor


def shift_labels(
    labels: Tensor,
    position_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    *,
    ignore_index: int = -100,
) -> Tensor:
    """Each token's target, from whole `[batch, tokens]` tensors. Shard the result like the input.

    Padding and the last token of each row or packed document get `ignore_index`.
    """
    for name, x in ("position_ids", position_ids), ("attention_mask", attention_mask):
        if x is not None and x.size(-1) != labels.size(-1):
            raise ValueError(
                f"{name} has {x.size(-1)} tokens and labels has {labels.size(-1)}. Pass whole "
                "tensors, and shard afterwards."
            )
    targets = labels[..., 1:]
    if position_ids is not None:
        targets = targets.masked_fill(position_ids[..., 1:] == 0, ignore_index)
    if attention_mask is not None:
        padding = attention_mask == 0
        targets = targets.masked_fill(padding[..., 1:] | padding[..., :-1], ignore_index)
    return torch.nn.functional.pad(targets, (0, 1), value=ignore_index)
