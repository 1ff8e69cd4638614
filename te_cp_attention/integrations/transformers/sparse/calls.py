"""See each call of a sparse layer through."""

from typing import Any

import torch

from ....adapters.transformers import SHARED_KEYS, SLIDING_LAYER, cache_in, without_caches
from ....adapters.transformers_sparse import CACHE, COUNTS, is_sparse, pool_of
from ..forwards import NAME
from ..hybrids.masks import note_unfilled
from ..inputs import Call, by_name
from ..masks import CausalMask, checked_binding
from ..shared_keys import as_first_seen, refuse_lost_gradients
from .masks import window_as_tensor, window_of
from .running import Attending, attending


def call_layer(layer: Any, plain: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if layer.config._attn_implementation != NAME or not is_sparse(layer):
        return plain(*args, **kwargs)
    return _call(layer, plain, by_name(layer.forward, args, kwargs))


@torch.compiler.disable
def _call(layer: Any, plain: Call, given: dict[str, Any]) -> Any:
    refuse_lost_gradients(layer)
    if SHARED_KEYS in given:
        given = given | {SHARED_KEYS: as_first_seen(layer, given[SHARED_KEYS])}
    masks, x = given["attention_mask"], given["hidden_states"]
    has_window = pool_of(layer) is not None
    mask = masks[COUNTS] if has_window else masks
    binding = checked_binding(layer, mask, "a sparse layer")
    if binding is None:  # It has transformers' own counts, as in generation.
        if has_window and isinstance(masks[SLIDING_LAYER], CausalMask):
            masks = masks | {SLIDING_LAYER: window_as_tensor(masks[SLIDING_LAYER], x)}
        return plain(**given | {"attention_mask": masks})
    if (cache := cache_in(given)) is not None:
        note_unfilled(cache)
    call = Attending(mask, x.dtype, window_of(masks[SLIDING_LAYER]) if has_window else None)
    if has_window:  # The layer joins this to the mask of its pooled keys, of which it gets none.
        masks = masks | {SLIDING_LAYER: x.new_empty(len(x), 1, x.size(1), 0)}
    with attending(call):
        return plain(**without_caches(given) | {"attention_mask": masks, CACHE: call})
