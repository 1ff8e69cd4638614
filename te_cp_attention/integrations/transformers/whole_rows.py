"""A call without context parallelism: collect what marks its documents, for the decoder's masks."""

import inspect
from typing import Any

import numpy as np
from torch import Tensor

from ...adapters.transformers import cache_in, counts_from_its_padding_id
from ...arguments import refusal
from .caches import check_cache_position, note_filling, refuse_cached_pack
from .forwards import Forward
from .inputs import Call, known_to, restore_markers, shape_of, tokens_of
from .markers import counted_by_markers, documents_in, plain_padding
from .masks import bind_handed_masks
from .objections import has_only_mixers, other_layers, pack_objections, refuse_pack, refuse_unused
from .packs import refuse_dropped_pack
from .shards import check_shapes
from .squares import is_square, numbered_mask
from .targets import refuse_targets_in_padding


def with_plain_padding(model: Any, forward: Forward, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The model gets a mask of 0 and 1, and `forward` keeps what else that said."""
    given, outer = forward.given, forward.outer
    mask = given.get("attention_mask")
    if isinstance(mask, list | tuple | np.ndarray):
        raise refusal("attention_mask", mask, "a torch tensor")
    if outer is None and is_square(mask):
        mask = numbered_mask(model.config, given, shape_of(given))
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        return args, kwargs
    if outer is None or mask is not outer.given.get("attention_mask"):
        forward.mask, mask = mask, plain_padding(mask)
    given["attention_mask"] = mask
    if outer is None and model.can_generate():
        refuse_targets_in_padding(given)
    if "attention_mask" in kwargs:
        return args, kwargs | {"attention_mask": mask}
    at = list(given).index("attention_mask")
    return (*args[:at], mask, *args[at + 1 :]), kwargs


def decode_whole_rows(decoder: Any, forward: Forward, plain: Call, args: Any, kwargs: Any) -> Any:
    if has_only_mixers(decoder):
        restore_markers(forward)
    shape, known = shape_of(forward.given), known_to(forward)
    calls = [each.given for each in forward.outwards() if shape_of(each.given) == shape]
    positions = [each["position_ids"] for each in calls if each.get("position_ids") is not None]
    numbers = [each.mask for each in forward.outwards() if each.mask is not None]
    first = {"position_ids": positions[0] if positions else None}
    documents = documents_in(known | first, [shape], numbers)
    has_positions = forward.given.get("position_ids") is not None
    history = 0 if (cache := cache_in(known)) is None else int(cache.get_seq_length())
    check_cache_position(decoder, forward.given, history, shape[1])
    if history:
        refuse_cached_pack(cache, history)
    if calls[-1].get("position_ids") is None and not history:
        device = tokens_of(forward.given).device
        if (counts := counted_by_markers(documents, shape, device)) is not None:
            documents = documents._replace(position_ids=counts)
            takes = inspect.signature(decoder.forward).parameters
            if not has_positions and "position_ids" in takes:
                if counts_from_its_padding_id(decoder):
                    wanted = f"them, since {type(decoder).__name__} does not count documents from 0"
                    raise refusal("position_ids", None, wanted)
                has_positions, args, kwargs = True, (), forward.given | {"position_ids": counts}
    check_shapes(documents.position_ids, None, shape, 1)
    # A head may have turned the padding into masks by now.
    masks = [each.get("attention_mask") for each in calls]
    padding = next((x for x in masks if isinstance(x, Tensor) and x.dim() == 2), None)
    may_be_packed = shape[1] > 1 and any(x is not None for x in documents.flat())
    before = forward.tally.calls
    if may_be_packed:
        drops_positions = documents.position_ids is not None and not has_positions
        reasons = pack_objections(decoder, drops_positions, masks[0])
        refuse_pack(decoder, reasons, documents, padding, shape)
    refuse_dropped_pack(documents, padding, shape)
    bind_handed_masks(forward, documents)
    output = plain(*args, **kwargs)
    if not history:
        note_filling(output, documents, padding, shape)
    if may_be_packed and (reasons := other_layers(decoder, forward.tally, before, sharded=False)):
        if forward.tally.calls == before:
            refuse_unused(decoder)
        refuse_pack(decoder, reasons, documents, padding, shape)
    return output
