"""Swap the attention inside a model made of TransformerEngine's (TE's) layers."""

import logging
from collections.abc import Sequence
from typing import Any

import torch

from ..adapters import transformer_engine
from ..arguments import instance
from ..attention import CpGroup, DotProductAttention
from ..config import Config, ConfigError, ConfigSource, load_config
from ..layout import BALANCED
from ..te.settings import STRATEGIES, layout_of

__all__ = ["swap_attention"]

logger = logging.getLogger("te_cp_attention")


class SwappedAttention(DotProductAttention):
    """Stands where `original` stood, which is the `place[0]`-th of a model's `place[1]`."""

    def __init__(self, original: Any, settings: Config, place: tuple[int, int]) -> None:
        deterministic = settings.deterministic
        super().__init__(
            **transformer_engine.arguments_of(original),
            backend=settings.backend,
            follow_nvte=settings.backend is None,
            deterministic=original.deterministic or None
            if deterministic is None
            else deterministic,
            check_ranks=settings.check_ranks,
            link_gb_per_s=settings.link_gb_per_s,
        )
        self.settings, self.place = settings, place
        if self.softmax_type == "learnable":  # The same object, which an optimizer may hold.
            self.softmax_offset = original.softmax_offset
        self.train(original.training)
        self.set_context_parallel_group(*transformer_engine.cp_group_of(original))

    def set_context_parallel_group(
        self,
        cp_group: CpGroup,
        cp_global_ranks: Sequence[int] | None = None,
        cp_stream: Any = None,
        cp_comm_type: str = "auto",
        load_balancing_strategy: Any = "dual_chunk_swap",
    ) -> None:
        """The config's `cp_comm_type` wins, and "p2p", which TE's layers default to, is "auto"."""
        cp_comm_type = self.settings.layer_cp_comm_type(cp_comm_type, *self.place)
        layout = self.settings.layout
        if layout and cp_group is not None and layout != layout_of(load_balancing_strategy):
            raise ConfigError(
                f"cp_attention.layout is {layout}, but the model's load_balancing_strategy is "
                f"{load_balancing_strategy!r}. Pass {STRATEGIES[layout]!r} to "
                "set_context_parallel_group, or remove the layout key."
            )
        super().set_context_parallel_group(
            cp_group, cp_global_ranks, cp_stream, cp_comm_type, load_balancing_strategy
        )


def swap_attention(model: torch.nn.Module, config: ConfigSource | None = None) -> list[str]:
    """Replace, in place, each of TE's `DotProductAttention` modules in `model`; return their names.

    `config` is a `cp_attention` block. Parameters, groups and `state_dict` keys carry over.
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
    if reason := transformer_engine.why_unavailable():
        raise ImportError(f"swap_attention needs TransformerEngine, but {reason}.")
    theirs = transformer_engine.attention_class()
    found = {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if name and isinstance(module, theirs)
    }
    originals = {name: module for name, module in found.items() if type(module) is theirs}
    kept = ", ".join(f"{n} ({type(m).__name__})" for n, m in found.items() if n not in originals)
    note = f" Subclasses may compute something else, and are left alone: {kept}." if kept else ""
    if not originals:
        raise ValueError(
            f"model ({type(model).__name__}) holds no DotProductAttention of TransformerEngine to "
            f"swap. Pass the module that contains its TransformerLayers, once.{note}"
        )
    # All are built first, so that a refusal leaves the model as it was.
    distinct = list(dict.fromkeys(originals.values()))
    ours = {
        module: SwappedAttention(module, settings, (number, len(distinct)))
        for number, module in enumerate(distinct, 1)
    }
    for original, replacement in ours.items():
        replacement._delegate.adopt(replacement, original)
    for name, original in originals.items():
        parent, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(parent), attribute, ours[original])
    level = logging.WARNING if kept else logging.INFO
    logger.log(level, "Swapped %d attention modules for te_cp_attention's.%s", len(ours), note)
    return list(originals)
