"""A batch's `Mask` for each layer, and an `attention_mask` that does not mean what it seems to."""

import functools
import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from te_cp_attention.arguments import instance
from te_cp_attention.mask import Contents, Mask

Window = tuple[int, int] | None

# Looking at a mask waits for the device, so each layer does it on its first calls only.
INSPECTED_CALLS = 8


class LayerMasks:
    """Each is built once, for all layers and their recompute."""

    def __init__(self, given: Mask | Callable[..., Mask]) -> None:
        self._given = given
        self._known: dict[Window, Mask] = {} if callable(given) else {None: given}

    def for_window(self, window: Window) -> Mask:
        if window not in self._known:
            self._known[window] = self._built(window)
        return self._known[window]

    def _built(self, window: Window) -> Mask:
        if not callable(self._given):
            raise ValueError(
                f"A layer has window_size={window}, but the batch has one Mask for all layers. "
                "Give shard_masked_batch a function, such as partial(Mask.tree, lengths, parents)."
            )
        name = f"mask(window_size={window})"
        mask = instance(name, self._given(window_size=window), Mask, "a function that gives a Mask")
        found, first = mask.contents, self._known.get(None, mask).contents
        is_alike = np.array_equal(found.query_offsets, first.query_offsets)
        if not is_alike or not np.array_equal(found.weights, first.weights):
            raise ValueError(
                f"{name} has other documents than mask(window_size=None), by which the batch was "
                "cut. Let only the window differ."
            )
        return mask


def as_one_row(mask: Mask) -> Mask:
    """The same pairs within one document, so that zigzag means zigzag over the whole pack."""
    contents = mask.contents
    slices = contents.slices._replace(document=0 * contents.slices.document)
    whole = contents.query_offsets[[0, -1]]
    return Mask.of(Contents(slices, whole, whole, 0 * whole[1:], packed=True))


def warn_if_it_says_more(mask: object, mask_type: str) -> bool:
    """Warn, once in a process, if a mask about to be dropped hides more than `mask_type` does.

    Every query of a plain causal mask sees the first key, whichever rows a rank holds. A query in
    a later document does not, so one column tells. Returns False if it is a bad time to look.
    """
    if torch.compiler.is_compiling():
        return False
    if not isinstance(mask, Tensor) or mask.dim() != 4 or mask.dtype != torch.bool:
        return True
    if mask.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    if (mask[..., 0] if "causal" in mask_type else mask).any():
        _warn_once(mask_type)
    return True


@functools.cache
def _warn_once(mask_type: str) -> None:
    warnings.warn(
        f"attention_mask hides more than attn_mask_type='{mask_type}' does, as with "
        "--reset-attention-mask, but it is not read: tokens attend across documents, as they do "
        "in TransformerEngine's fused kernels. Pass packed_seq_params to keep documents apart.",
        stacklevel=1,
    )


def refuse_a_tokenizers_mask(mask: object) -> None:
    """Bridge's Qwen3-VL inverts its `[batch, tokens]` mask only for instances of TE's class."""
    if isinstance(mask, Tensor) and mask.dim() == 2:
        raise ValueError(
            f"attention_mask has shape {list(mask.shape)}, like a tokenizer's mask, where true "
            "keeps a token. Pass Megatron's form, [batch, 1, 1, tokens], where true hides it."
        )


def has_a_row_per_query(mask: object) -> bool:
    """BERT and T5 give the local attention their padding in this form."""
    return isinstance(mask, Tensor) and mask.dim() == 4 and mask.size(2) > 1
