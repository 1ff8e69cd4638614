"""See each call of a mixer through, and refuse one that has mixed tokens without us."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....adapters.transformers import MIXER_MASK_ARGUMENTS, without_caches
from ..batches import pack_in
from ..forwards import MIXER, Mixing, mixing
from ..host import host_function, on_host
from ..inputs import Call
from ..masks import checked_binding


def call_mixer(mixer: Any, plain: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    from transformers import Cache

    key = next((x for x in MIXER_MASK_ARGUMENTS if x in kwargs), "")
    mask, name = kwargs.get(key), type(mixer).__name__
    binding = checked_binding(mixer, mask, "a mixer")
    if mask is None or binding is None:
        return plain(*args, **kwargs)
    # Our functions never read padding, but another library's would, on the rows that it may run.
    padding = None if binding.is_sharded else mask.request.padding
    call = Mixing(name, *binding.translation, keywords=tuple(kwargs))
    uncached = [None if isinstance(x, Cache) else x for x in args]
    with mixing(call):
        output = plain(*uncached, **without_caches(kwargs) | {key: padding})
    binding.tally.add()
    if bypassed := _bypassed(mixer, call):
        batch = binding.batch
        sizes = batch.rows, batch.tokens
        on_host(_refuse_bypass, 0, name, bypassed, binding.is_sharded, batch.encoded, *sizes)
    return output


def _bypassed(mixer: Any, call: Mixing) -> str:
    """What the mixer should have run through our functions and did not, or ""."""
    convolutions = sum(isinstance(x, torch.nn.Conv1d) for x in mixer.children())
    missing = {
        "convolution": call.convolutions < max(convolutions, 1),  # An adapter may have wrapped it.
        "recurrence": getattr(mixer, MIXER) and not call.recurrences,
    }
    return " and its ".join([name for name, is_missing in missing.items() if is_missing])


@host_function
def _refuse_bypass(
    mixer: str, bypassed: str, is_sharded: bool, encoded: Tensor, rows: int, tokens: int
) -> None:
    """Any kernel is right on whole rows of one document each."""
    if is_sharded or (np.diff(pack_in(encoded, rows * tokens).starts // tokens) == 0).any():
        raise NotImplementedError(
            f"{mixer} cannot run on {'shards' if is_sharded else 'packed documents'}: its "
            f"{bypassed} did not pass through te_cp, as when a hub kernel or another library has "
            "replaced it. Load the model without use_kernels=True, and without that library's "
            "patches."
        )
