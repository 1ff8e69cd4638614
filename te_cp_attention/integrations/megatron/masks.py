"""Notice an `attention_mask` that does not mean what the mask type will make of it."""

import functools
import warnings

import torch
from torch import Tensor

# Looking at a mask waits for the device, so each layer does it on its first calls only.
INSPECTED_CALLS = 8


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
