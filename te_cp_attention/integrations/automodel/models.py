"""Judge a model while every rank has all of it, and swap its attention once it is parallel.

Automodel gives its groups only to instances of TransformerEngine's (TE's) class, and sets fields
that only TE reads. So TE's modules go through all of that, and then become ours where they stand.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch.nn import Module

from ...adapters import automodel as adapter
from ...adapters import transformer_engine
from ...config import Config, ConfigError
from ...layout import ZIGZAG
from ..errors import SwitchError
from ..megatron.errors import cannot_follow
from ..megatron.inventory import announce
from ..transformer_engine import swap_attention
from . import layers


def parallelized(model: Module, mesh: Any, settings: Config, parallelize: Callable[[], Any]) -> Any:
    """What `parallelize` makes of `model`: a module, or a pipeline with this rank's `parts`."""
    cp_size, layout = getattr(mesh, "cp_size", 1), settings.layout or ZIGZAG
    attentions = _attentions_in(model)
    _refuse(model, attentions, settings)
    if cp_size > 1 and layout != ZIGZAG:
        _refuse_layout(model, mesh, layout)
    types = {}
    for number, attention in enumerate(attentions, 1):
        attention.layer_number = number  # A pipeline stage is a copy, with only some of the layers.
        types[number] = settings.layer_cp_comm_type(None, number, len(attentions))
    name = type(model).__name__

    result, swapped = parallelize(), 0
    for part in getattr(result, "parts", [result]):
        if own := _attentions_in(part):
            listed = settings.cp_comm_type and tuple(types[each.layer_number] for each in own)
            # The layout arrives with each pack, so the modules themselves stay in zigzag.
            swap_attention(part, replace(settings, layout=None, cp_comm_type=listed))
        layers.route_packs(part, own, layout if cp_size > 1 else ZIGZAG)
        swapped += len(own)
    if not dist.is_initialized() or dist.get_rank() == 0:
        announce(
            f"rank 0 swapped {swapped} of the {len(attentions)} attention layers of {name}: "
            f"backend={settings.backend or 'auto'}, cp_size={cp_size}, layout={layout}"
        )
    return result


def _attentions_in(model: Module) -> list[Any]:
    if transformer_engine.why_unavailable():
        return []
    return [x for x in model.modules() if type(x) is transformer_engine.attention_class()]


def _refuse(model: Module, attentions: list[Any], settings: Config) -> None:
    if settings.balance_microbatches:
        raise ConfigError(
            "cp_attention.balance_microbatches is true, but the steps of NeMo Automodel are not "
            "dealt. Remove the key."
        )
    settings.refuse_to_share_prefixes("NeMo Automodel's recipe")
    if not attentions:
        raise SwitchError(
            f"cp_attention is enabled, but {type(model).__name__} has no attention of "
            "TransformerEngine's to swap. Install that, and set model.backend.attn to te in one of "
            "Automodel's own model classes; or set cp_attention.enabled to false."
        )
    if graphed := adapter.graphed_attention(model):
        raise SwitchError(
            f"cp_attention is enabled, but model.backend.cuda_graph.modules has {min(graphed)!r}, "
            "which captures TransformerEngine's attention. Remove that entry."
        )


def _refuse_layout(model: Module, mesh: Any, layout: str) -> None:
    if reason := next(adapter.parts_that_assume_zigzag(model), None):
        raise cannot_follow(layout, f"a part of the model may assume zigzag: {reason}")
    if adapter.has_a_router_loss_for_each_rank(model, mesh):
        what = (
            "each rank would compute the router's loss from its own tokens, which the cut decides"
        )
        raise cannot_follow(layout, what, "Set distributed.ep_size above 1")
