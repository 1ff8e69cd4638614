"""Each token's log-probability, for a loss of one's own that never needs whole logits."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from ...arguments import refusal, tensor
from .inputs import shape_of
from .targets import IGNORED, targets_of

ON_SHARDS = "log_probs_from_shards"  # a method of the models that a trainer's step is given
_TOKENS_AT_ONCE = 1024


def token_log_probs(model: Any, /, labels: Tensor, **inputs: Any) -> Tensor:
    """`[rows, tokens - 1]` in fp32: the log-probability of `labels[:, 1:]`, and 0 for -100.

    `inputs` are the model's arguments, as whole rows. In the `compute_loss` of a trainer that was
    built with the switch on, logits stay on their ranks and only the result is gathered. Anywhere
    else this is a plain call of the model, so the script also runs without the switch.
    """
    shape = shape_of(inputs)
    if tensor("labels", labels).shape != shape or labels.is_floating_point():
        raise refusal("labels", labels, f"token ids in the shape of input_ids, {shape}")
    for name in "shift_labels", "logits_to_keep", "ignore_index":
        if inputs.get(name) is not None:
            raise refusal(name, inputs[name], f"only labels, with {IGNORED} for tokens to skip")
    targets = targets_of({"labels": labels.long()})
    assert targets is not None
    if (from_shards := getattr(model, ON_SHARDS, None)) is not None:
        return from_shards(inputs, targets)[:, :-1]
    return log_probs_of(model(**inputs).logits, targets)[:, :-1]


def _of_piece(logits: Tensor, targets: Tensor) -> Tensor:
    return -cross_entropy(logits.float(), targets, ignore_index=IGNORED, reduction="none")


def log_probs_of(logits: Tensor, targets: Tensor) -> Tensor:
    """In pieces that the backward computes again, so that no softmax is kept in fp32."""
    flat = logits.flatten(0, 1), targets.to(logits.device).flatten()
    pieces = zip(*(x.split(_TOKENS_AT_ONCE) for x in flat), strict=True)
    found = [checkpoint(_of_piece, *piece, use_reentrant=False) for piece in pieces]
    return torch.cat(found).view(targets.shape)
