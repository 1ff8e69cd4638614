"""Layers that share K and V hand them on in a dict, of which a checkpoint knows nothing."""

from typing import Any

import torch

from ...adapters.transformers import shares_keys
from .forwards import current


def refuse_lost_gradients(layer: Any) -> None:
    """A reentrant checkpoint fills the dict without gradients, so none would reach the source."""
    if torch.is_grad_enabled() or not shares_keys(getattr(layer, "config", None)):
        return
    if (forward := current()) is not None and forward.has_gradients:
        raise NotImplementedError(
            f"{type(layer).__name__} runs without gradients in a model that has them, as under "
            "use_reentrant=True. Its layers share keys and values, whose gradients would be lost. "
            "Set gradient_checkpointing_kwargs={'use_reentrant': False}."
        )


def as_first_seen(layer: Any, shared: Any) -> Any:
    """The dict as `layer` found it in this forward, so that its recompute reads the same keys.

    With sources `[0, 0, 2, 2]`, layer 2 overwrites the entry that layer 1 read. The copy is an
    attribute of the dict, which lives as long as the forward's checkpoints.
    """
    if not (layer.is_kv_shared_layer and torch.is_grad_enabled()):
        return shared
    return vars(shared).setdefault(f"_te_cp_seen_by_{layer.layer_idx}", dict(shared))
