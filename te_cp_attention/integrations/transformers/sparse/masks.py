"""What a model gets when it asks transformers for its sparse layers' mask, of running counts."""

from typing import Any

import torch
from torch import Tensor

from ....mixers.sparse.pooling import Groups
from ..forwards import NAME
from ..hybrids.masks import documents_mask
from ..inputs import Call
from ..masks import CausalMask


class CountsMask(CausalMask):
    """DeepSeek-V4 reads its last columns, for its positions if it was given none."""

    def __init__(self, mask: CausalMask, device: torch.device) -> None:
        super().__init__(mask.request, mask.is_for_decoder)
        self.binding, self._like = mask.binding, torch.empty(0, device=device)

    @torch.compiler.disable
    def __getitem__(self, index: Any) -> Any:
        """Of `[rows, 1 + tokens]`: 0, and then each token's count in its document."""
        assert self.binding is not None
        (rows, tokens), part = self.binding.shape, self.binding.translation.mask
        counts = Groups(part, 1).counts(self._like).long().view(-1, tokens).expand(rows, -1)
        return torch.nn.functional.pad(counts, (1, 0))[index]


def counts_mask(
    plain: Call,
    is_read: bool,
    /,
    config: Any,
    inputs_embeds: Tensor,
    attention_mask: Any,
    **others: Any,
) -> Any:
    """`is_read` says that the model indexes it."""
    if config._attn_implementation == NAME:
        mask = documents_mask(inputs_embeds, attention_mask, others, is_for_mixers=False)
        if mask is not None:
            return CountsMask(mask, inputs_embeds.device) if is_read else mask
    return plain(config, inputs_embeds, attention_mask, **others)


def window_as_tensor(mask: CausalMask, like: Tensor) -> Tensor:
    """For generation, in which a layer joins it to the mask of its pooled keys."""
    from transformers.masking_utils import eager_mask, sliding_window_causal_mask_function

    (rows, tokens), x = mask.request.shape, mask.request
    sizes = rows, tokens, x.keys, x.history, x.history + tokens - x.keys
    rule = sliding_window_causal_mask_function(window_of(mask))
    return eager_mask(*sizes, rule, x.padding, like.dtype, device=like.device)


def window_of(mask: Any) -> int:
    rule = mask.request.rule if isinstance(mask, CausalMask) else "a mask that was made outside it"
    if isinstance(rule, str) or rule.window is None or rule.chunk or rule.blocks is not None:
        raise NotImplementedError(
            f"attn_implementation={NAME!r} can join pooled keys only to a causal window, but the "
            f"model has {rule}. Use attn_implementation='eager', without context parallelism."
        )
    return rule.window
