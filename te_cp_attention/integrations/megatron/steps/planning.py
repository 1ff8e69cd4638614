"""Do all that a new pack needs of the host, before its microbatch begins."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch.nn import Module

from te_cp_attention.adapters.megatron import Served, is_sparse
from te_cp_attention.ahead import plan_ahead
from te_cp_attention.capture import is_capturing
from te_cp_attention.integrations.megatron import sparse
from te_cp_attention.integrations.megatron.core_attention import CoreAttention
from te_cp_attention.integrations.megatron.errors import WHOLE_ROW
from te_cp_attention.integrations.megatron.layouts.cuts import Cut
from te_cp_attention.integrations.megatron.steps.expected import Arrival
from te_cp_attention.integrations.megatron.steps.packs import Pack
from te_cp_attention.layout import ZIGZAG
from te_cp_attention.mask import Mask
from te_cp_attention.te.boundaries import Boundaries, Frame
from te_cp_attention.uploads import beside

# A layer's config may refer to the model, which must stay free to go.
_kinds: WeakKeyDictionary[Module, WeakValueDictionary[Any, Module]] = WeakKeyDictionary()


def _kind_of(layer: Module) -> Any:
    if isinstance(layer, CoreAttention):
        return layer.window_size
    return "sparse" if is_sparse(layer) else "recurrent"


def _one_layer_of_each_kind(chunks: Sequence[Module]) -> dict[Any, Module]:
    for chunk in chunks:
        if chunk not in _kinds:
            layers = (x for x in chunk.modules() if isinstance(x, CoreAttention | Served))
            _kinds[chunk] = WeakValueDictionary({_kind_of(layer): layer for layer in layers})
    return {key: x for chunk in chunks for key, x in _kinds[chunk].items()}


def plan_pack(pack: Pack, arrival: Arrival, layout: str, chunks: Sequence[Module]) -> None:
    """For a pack that will arrive as the last one did. One that cannot be cut is refused later."""
    if is_capturing():
        return
    cut = Cut.of(layout, pack.stored, arrival.size, arrival.rank)
    if layout == ZIGZAG and cut.size > 1 and not cut.divides_for_zigzag:
        cut = replace(cut, layout=WHOLE_ROW)
    stored = torch.from_numpy(pack.stored)
    real = torch.from_numpy(pack.real) if arrival.has_real else stored
    offsets = Boundaries(real, stored if arrival.has_padded else None)

    def mask_of(layer: CoreAttention) -> Mask:
        if not cut.is_named:
            return Mask.documents(real, cu_seqlens_padded=stored, window_size=layer.window_size)
        return layer.mask_of_pack(offsets, Frame((cut.tokens, cut.tokens), 0, cut.size, layout))

    with suppress(ValueError):
        layers, part = _one_layer_of_each_kind(chunks), cut.partition
        if "sparse" in layers:
            if "recurrent" in layers:  # These take padding for tokens, so their mask may differ.
                plan_ahead(part, [])
            part = part.with_mask(sparse.mask_of_pack(offsets, cut, id(layers["sparse"])))
        plan_ahead(part, [mask_of(x) for x in layers.values() if isinstance(x, CoreAttention)])
        if cut.size > 1 and (like := next(chunks[0].parameters(), None)) is not None:
            beside(like, cut.partition.layout.ownership.indices(cut.rank))
            if cut.layout != ZIGZAG:  # There Megatron's RoPE finds the positions by itself.
                beside(like, cut.positions)
