"""Run Megatron's recurrent layers through `convolve` and `recur`, in the attention's layout."""

from functools import partial
from typing import Any

import torch
from torch.nn import Module

from te_cp_attention import convolve, recur
from te_cp_attention.adapters import megatron as adapter
from te_cp_attention.config import Config
from te_cp_attention.integrations.foreign import foreign_origin
from te_cp_attention.integrations.megatron.batches import pack_of
from te_cp_attention.integrations.megatron.groups import microbatch_cp_group
from te_cp_attention.integrations.megatron.layouts import cuts, objections
from te_cp_attention.integrations.megatron.layouts.layers import check_layout
from te_cp_attention.layout import ZIGZAG
from te_cp_attention.runtime.agreement import sharing_errors
from te_cp_attention.runtime.groups import Ranks, ranks_of
from te_cp_attention.te.boundaries import Frame, boundaries_of, documents_of


def become_served(
    stock: Any,
    subclass: Any,
    settings: Config,
    original: Any,
    mixer: Module,
    /,
    config: Any,
    submodules: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    """In place of a stock constructor. Without CP, Megatron's own kernels do all that is needed."""
    if type(mixer) is stock and config.context_parallel_size > 1:
        objection = adapter.why_not_served(stock.__name__, config, submodules)
        if objection := objection or _foreign_patch(stock):
            vars(mixer)[objections.NOTE] = objection
        else:
            object.__setattr__(mixer, "__class__", subclass)
            vars(mixer)["operations_for"] = partial(_operations, settings)
            subclass.__init__(mixer, config, submodules, *args, **kwargs)
            return
    original(mixer, config, submodules, *args, **kwargs)


def _foreign_patch(stock: Any) -> str | None:
    """The subclass would go round another library's code, whatever that computes."""
    for name, method in adapter.methods_of(stock).items():
        if origin := foreign_origin(method, ("megatron", "torch")):
            return f"its {name} is patched with {origin}"
    return None


@torch._disable_dynamo
def _operations(
    settings: Config, mixer: adapter.Served, layer_group: Any, params: Any, rows: int
) -> adapter.Operations:
    scheduled = getattr(params, "cp_group", None)
    with sharing_errors(ranks_of(scheduled or layer_group), settings.check_ranks):
        cut, group = cut_and_group(settings, mixer, layer_group, params, rows)
        part = cut.partition.on(group)
    shared: dict[str, Any] = {"part": part, "check_ranks": settings.check_ranks}
    return adapter.Operations(partial(convolve, **shared), partial(recur, **shared))


def cut_and_group(
    settings: Config, layer: adapter.Served, layer_group: Any, params: Any, rows: int
) -> tuple[cuts.Cut, Any]:
    """Of the microbatch that a served layer is called with."""
    layout, pack = settings.layout or ZIGZAG, None if params is None else pack_of(params)
    group = microbatch_cp_group(params, layer_group, "auto")
    ranks = ranks_of(group)
    check_layout(
        layout,
        params,
        pack,
        ranks,
        rows,
        is_megatrons=layout == ZIGZAG,
        has_checked_batches=layer.has_checked_batches,
    )
    cut = pack.cut if pack else _cut_of(params, layout, ranks, rows, id(layer))
    cut.check_rows(rows)
    return cut, group


def _cut_of(params: Any, layout: str, ranks: Ranks, rows: int, reader: int) -> cuts.Cut:
    """Padding counts as the end of its document, as in Megatron. No real token reads it."""
    offsets, tokens = cuts.storage_offsets(params), rows * ranks.size
    if offsets is None:
        return cuts.dense_cut(layout, tokens, ranks.size, ranks.rank)
    if ranks.size > 1 and cuts.layout_behind(offsets, layout) != ZIGZAG:
        return cuts.cut_behind(offsets, layout, rows)
    # These are the attention's own arguments, so one read from the GPU serves all layers.
    names = "cu_seqlens_q", "cu_seqlens_q" if params.cu_seqlens_kv is None else "cu_seqlens_kv"
    queries, keys = (
        boundaries_of(name, getattr(params, name), getattr(params, f"{name}_padded"))
        for name in names
    )
    sides = documents_of(queries, keys, Frame((tokens, tokens), 0, ranks.size, layout), reader)
    return cuts.Cut.of(layout, sides.queries.offsets, ranks.size, ranks.rank)
