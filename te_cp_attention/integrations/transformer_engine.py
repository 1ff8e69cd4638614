"""Swap the attention inside a model made of TransformerEngine's (TE's) layers."""

import logging
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from ..adapters import transformer_engine
from ..arguments import instance
from ..config import Config, ConfigError, ConfigSource, load_config
from ..layout import BALANCED
from ..runtime.groups import ranks_of
from ..te.settings import layout_of
from .foreign import patched_forward
from .te_module import SwappedAttention, convert, stale_methods

__all__ = ["swap_attention"]

logger = logging.getLogger("te_cp_attention")


def swap_attention(model: torch.nn.Module, config: ConfigSource | None = None) -> list[str]:
    """Turn each of TE's `DotProductAttention` modules in `model` into ours; return their names.

    `config` is a `cp_attention` block. Each module stays the same object, with its parameters,
    groups, hooks and `state_dict` keys. A refusal leaves the model as it was.
    """
    instance("model", model, torch.nn.Module, "the torch module that holds TE's layers")
    settings = Config() if config is None else load_config(config)
    if not settings.enabled:
        return []
    if settings.layout == BALANCED:
        raise ConfigError(
            "cp_attention.layout is balanced, but swap_attention changes only the attention, and "
            "the RoPE of TransformerEngine's layers assumes zigzag. Remove the layout key."
        )
    if settings.balance_microbatches:
        raise ConfigError(
            "cp_attention.balance_microbatches is true, but swap_attention changes only the "
            "attention, and sees no whole step. Remove the key, and call deal_packs in your loop."
        )
    settings.refuse_to_share_prefixes("swap_attention")
    if reason := transformer_engine.why_unavailable():
        raise ImportError(f"swap_attention needs TransformerEngine, but {reason}.")
    theirs = transformer_engine.attention_class()
    found = {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, theirs) and not isinstance(module, SwappedAttention)
    }
    originals = {name: module for name, module in found.items() if type(module) is theirs}
    kept = {module: name for name, module in found.items() if name not in originals}
    listed = ", ".join(f"{name} ({type(module).__name__})" for module, name in kept.items())
    note = f" Subclasses may compute something else, and are left alone: {listed}." if kept else ""
    if not originals:
        raise ValueError(
            f"model ({type(model).__name__}) holds no DotProductAttention of TransformerEngine to "
            f"swap. Pass the module that contains its TransformerLayers, once.{note}"
        )
    names = {module: name for name, module in originals.items()}
    if objection := next(_objections(model, names), None):
        raise ValueError(f"swap_attention has left the model as it was, since {objection}.")
    ours = {
        module: SwappedAttention(module, settings, (number, len(names)))
        for number, module in enumerate(names, 1)
    }
    for module, name in names.items():
        convert(module, ours[module], name)
    for module, name in kept.items():
        module.register_forward_pre_hook(partial(_require_the_same_layout, name, list(names)))
    level = logging.WARNING if kept else logging.INFO
    logger.log(level, "Swapped %d attention modules for te_cp_attention's.%s", len(ours), note)
    return list(originals)


def _objections(model: torch.nn.Module, names: Mapping[Any, str]) -> Iterator[str]:
    """What would keep TE's attention running after the swap, or would be lost with it."""
    for name, module in model.named_modules():
        # The forward that torch's and TE's make_graphed_callables leave on a module.
        is_graphed = "make_graphed_forward" in getattr(module.forward, "__qualname__", "")
        if is_graphed and any(part in names for part in module.modules()):
            yield (
                f"{name or 'the model'} replays a CUDA graph of TransformerEngine's attention. "
                "Swap before calling make_graphed_callables"
            )
    for module, name in names.items():
        for patch in filter(None, map(patched_forward, module.modules())):
            yield (
                f"in {name!r}, {patch}. The swap would drop that, be it another library's "
                "sequence parallelism or not. Remove the patch, or make it a hook"
            )
    for module, method in stale_methods(names):
        yield (
            f"something holds the bound method {names[module]}.{method}, which would go on running "
            "TransformerEngine's code. Swap before taking the method, or hold the module itself"
        )


def _require_the_same_layout(name: str, swapped: list[Any], kept: Any, _inputs: Any) -> None:
    """A subclass that was left alone sees the same tokens as the modules that were swapped."""
    group, *_, strategy = transformer_engine.cp_group_of(kept)
    for module in swapped:
        if ranks_of(module.cp_group).size == 1:
            continue
        layout = layout_of(module.load_balancing_strategy)
        # One without a group may belong to a tower that is not sharded.
        if layout == BALANCED or (group is not None and layout != layout_of(strategy)):
            raise ValueError(
                f"The swapped attention modules run in the {layout} layout, but {name} "
                f"({type(kept).__name__}) was left alone, and does not. Give all of them one "
                "load_balancing_strategy that TransformerEngine knows."
            )
