"""What a hybrid gets when it asks transformers for its mixers' mask.

Our functions neither read a cache nor fill one. So generation keeps the model's own, and with them
its own mask. A cache that a pack's forward makes by default stays empty, and cannot be continued.
"""

from typing import Any

import torch
from torch import Tensor

from ....adapters.transformers import NGRAM_LAYERS, cache_in, has_state
from ..batches import Batch
from ..callers import unseen_markers, unseen_masks
from ..forwards import NAME, Tally, current
from ..host import host_function, on_host
from ..inputs import Call
from ..markers import Documents, documents_in, packed_lengths, unflattened
from ..masks import CausalMask, Request, binding_of
from ..predicates import Rule

_UNFILLED = "_te_cp_unfilled"


class NgramMask(CausalMask):
    """Qwen4 hides the ids of padding from its n-grams. Ours never read those."""

    def __init__(self, mask: CausalMask) -> None:
        super().__init__(mask.request, mask.is_for_decoder)
        self.binding = mask.binding

    def bool(self) -> Tensor:
        return torch.tensor(True, device="cpu")


def mixer_mask(
    plain: Call, /, config: Any, inputs_embeds: Tensor, attention_mask: Any, **others: Any
) -> Any:
    if config._attn_implementation == NAME:
        mask = documents_mask(inputs_embeds, attention_mask, others, is_for_mixers=True)
        if mask is not None:
            if (cache := cache_in(others)) is not None:
                note_unfilled(cache)
            return NgramMask(mask) if getattr(config, NGRAM_LAYERS, None) else mask
    return plain(config, inputs_embeds, attention_mask, **others)


def note_unfilled(cache: Any) -> None:
    setattr(cache, _UNFILLED, True)


def documents_mask(
    inputs_embeds: Tensor, attention_mask: Any, others: dict[str, Any], is_for_mixers: bool
) -> CausalMask | None:
    """For mixers or for sparse layers. None if they are to read and fill a cache."""
    shape = inputs_embeds.size(0), inputs_embeds.size(1)
    is_described = isinstance(attention_mask, CausalMask)
    padding = attention_mask.request.padding if is_described else attention_mask
    forward = current()
    if forward is not None and forward.source is not None:
        source, tally = forward.source, forward.tally
    else:
        source, tally = _unseen_documents(others.get("position_ids"), shape), Tally()
    cache = cache_in(others)
    if cache is not None and _uses_cache(cache, source, padding, shape, is_for_mixers):
        return None
    padding = None if padding is None else padding.to(inputs_embeds.device, torch.bool)
    request = Request(Rule(), padding, shape, history=0, keys=shape[1], needs_places=False)
    mask = CausalMask(request, is_for_decoder=False)
    mask.binding = binding_of(request, source, tally)
    return mask


def _unseen_documents(position_ids: Tensor | None, shape: tuple[int, int]) -> Documents:
    """Those of a decoder whose `forward` was called directly."""
    if torch.compiler.is_compiling():
        raise NotImplementedError(
            "Mixers and sparse layers cannot find their documents in a compiled call of the "
            "decoder's forward. Compile the model or its decoder."
        )
    given = {} if position_ids is None else {"position_ids": position_ids}
    return documents_in(unseen_markers() | given, [shape], unseen_masks())


def _uses_cache(
    cache: Any,
    source: Batch | Documents,
    padding: Tensor | None,
    shape: tuple[int, int],
    is_for_mixers: bool,
) -> bool:
    """Whether the layers are to read and fill it, as they do in generation."""
    if isinstance(source, Batch):
        raise NotImplementedError(
            "A cache cannot be used under context parallelism. Leave it out, or to generate, first "
            "call set_context_parallel_group(model, None)."
        )
    if getattr(cache, _UNFILLED, False):
        raise NotImplementedError(
            "The cache holds nothing of the model's mixers or sparse layers: it comes from packed "
            "documents, or from a forward with gradients. Give each document a row of its own, and "
            "fill the cache under torch.no_grad()."
        )
    if not (has_state(cache) if is_for_mixers else cache.get_seq_length()):
        if not is_for_mixers and torch.is_grad_enabled():  # Their own functions build a square.
            return False
        if source.seq_idx is not None or source.offsets() is not None:
            return False
        if not torch.compiler.is_compiling():
            return not len(packed_lengths(source, padding, shape))
        if torch.is_grad_enabled():  # A graph cannot ask whether its batch is a pack.
            return False
    if shape[1] > 1:
        on_host(_refuse_pack_in_cache, 0, padding, *shape, *source.flat())
    return True


@host_function
def _refuse_pack_in_cache(padding: Tensor | None, rows: int, tokens: int, *markers: Any) -> None:
    if len(packed_lengths(unflattened(markers), padding, (rows, tokens))):
        raise NotImplementedError(
            "The batch packs documents, and a cache does not keep documents apart. Pass "
            "use_cache=False, or give each document a row of its own."
        )
