"""Pictures under CP: whole rows up to the decoder, and shards from there on.

A model puts its pictures among the tokens, and derives positions and masks from them, in many ways
that all assume whole rows. So each rank runs that part on whole rows, and keeps its own tokens of
the result. Its gradients then come from those tokens alone, and sum over the ranks like any other.
"""

from typing import Any

import torch
from torch import Tensor

from ...adapters.transformers import BYSTANDERS, PER_MARKED_TOKEN, PER_TOKEN, TOKEN_TYPES
from .batches import Batch, held_tokens, joined
from .markers import is_among

TEXT = "input_ids", "inputs_embeds", "position_ids", "attention_mask", *BYSTANDERS
_INTEGERS = "input_ids", "position_ids", "attention_mask", *TOKEN_TYPES


def beside_text(given: dict[str, Any]) -> dict[str, Any]:
    """Pictures, sounds, token types, and whatever describes them."""
    kinds = Tensor, list, tuple, dict
    return {name: x for name, x in given.items() if name not in TEXT and isinstance(x, kinds)}


def check_joinable(given: dict[str, Any], shape: tuple[int, int], size: int) -> None:
    if given.get("inputs_embeds") is not None:
        raise NotImplementedError(
            f"Under context parallelism, {next(iter(beside_text(given)))} cannot come with "
            "inputs_embeds. Pass this rank's input_ids instead."
        )
    for name in TOKEN_TYPES:
        x = given.get(name)
        if x is not None and not is_among(x.shape, [shape, (shape[0], shape[1] * size)]):
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}, but the input is {shape}. Shard it as "
                "input_ids is."
            )


def as_whole_rows(given: dict[str, Any], batch: Batch) -> dict[str, Any]:
    shards = [name for name in _INTEGERS if given.get(name) is not None]
    return given | {
        name: joined(given[name], batch) for name in shards if given[name].size(-1) != batch.tokens
    }


def as_shards(decoder: Any, given: dict[str, Any], batch: Batch, device: Any) -> dict[str, Any]:
    """The decoder's arguments."""
    held = held_tokens(batch).to(device)
    rows, places = torch.arange(batch.rows, device=device)[:, None], held % batch.tokens
    own = {}
    for name in [name for name in PER_TOKEN if given.get(name) is not None]:
        if tuple(given[name].shape[:2]) != (batch.rows, batch.tokens):
            raise NotImplementedError(
                f"{type(decoder).__name__} cannot run on shards: its {name} has shape "
                f"{tuple(given[name].shape)} for {batch.tokens} tokens, so the model adds or drops "
                "tokens. Run it without context parallelism."
            )
        own[name] = given[name][rows, places]
    for name, marks in PER_MARKED_TOKEN.items():
        if given.get(name) is not None:
            numbers = (given[marks].flatten().cumsum(0) - 1)[held][own[marks]]
            own[name] = [x[numbers] for x in given[name]]
    if (whole := given.get("position_ids")) is None:
        return given | own | {"position_ids": places}
    whole = whole.expand(*whole.shape[:-2], batch.rows, -1)
    return given | own | {"position_ids": whole[..., rows, places]}
