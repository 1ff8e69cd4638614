"""Bring a microbatch's `Pack` from the model's door to each attention module.

It is a keyword argument all the way, so a recompute finds its own microbatch.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module

from ...adapters import automodel as adapter
from ...layout import ZIGZAG
from ...mask import Mask
from ...partition import Partition
from ...te.settings import window_of
from ..errors import SwitchError
from ..megatron.errors import cannot_follow

# Keys of a batch: all its microbatches' packs, and which of them this one is.
PACKS, TURN = "te_cp_packs", "te_cp_turn"
# Keywords inside the model: that microbatch's pack, and the rows that were joined into it.
_PACK, _ROWS = "te_cp_pack", "te_cp_rows"
_DOOR = "te_cp_door"
# TE's arguments for what a partition already says.
_DESCRIPTIONS = {"pad_between_seqs", "max_seqlen_q", "max_seqlen_kv"} | {
    f"cu_seqlens_{side}{suffix}" for side in ("q", "kv") for suffix in ("", "_padded")
}
Call = tuple[tuple[Any, ...], dict[str, Any]]


class Pack:
    """One microbatch on this rank. It is no dataclass, which FSDP2 would take apart."""

    def __init__(self, masks: Callable[..., Mask], cp_mesh: Any, layout: str) -> None:
        self.partition = Partition(masks(), cp_mesh, layout)
        self._masks, self._by_window = masks, {(-1, 0): self.partition}

    def under(self, window: tuple[int, int]) -> Partition:
        if window not in self._by_window:
            self._by_window[window] = self.partition.with_mask(self._masks(window_size=window))
        return self._by_window[window]


@dataclass(eq=False)
class _Door:
    """The hooks of one model, or of one pipeline stage."""

    layout: str
    has_attention: bool
    sends_packs_as_masks: bool
    has_attended: bool = False  # to a pack, since the latest forward began

    @torch._disable_dynamo
    def enter(self, _model: Module, args: Any, kwargs: dict[str, Any]) -> Call:
        kwargs, self.has_attended = dict(kwargs), False
        if PACKS in kwargs:
            kwargs[_PACK] = kwargs.pop(PACKS)[int(kwargs.pop(TURN, 0))]
            if self.sends_packs_as_masks:
                kwargs["causal_mask_mapping"] = {"full_attention": kwargs[_PACK]}
        return args, kwargs

    @torch._disable_dynamo
    def leave(self, model: Module, _args: Any, kwargs: dict[str, Any], _output: Any) -> None:
        if _PACK in kwargs and self.has_attention and not self.has_attended:
            raise SwitchError(
                f"{type(model).__name__} got a pack, but did not hand it to its attention, so its "
                "documents would see each other. Leave the batches unpacked."
            )

    @torch._disable_dynamo
    def attend(self, module: Any, args: Any, kwargs: dict[str, Any]) -> Call:
        is_packed = kwargs.get("qkv_format") == "thd"
        self.has_attended |= is_packed or _PACK in kwargs
        if _PACK not in kwargs:
            if is_packed and self.layout != ZIGZAG:
                what = "the attention got a pack that the switch did not cut"
                raise cannot_follow(self.layout, what, "Use Automodel's ContextParallelSharder")
            return args, kwargs
        kwargs = {name: x for name, x in kwargs.items() if name not in _DESCRIPTIONS}
        if kwargs.get("attn_mask_type") == "padding_causal":  # The module refuses any other.
            del kwargs["attn_mask_type"]
        window = window_of(kwargs.get("window_size") or module.window_size, "causal")
        part = kwargs.pop(_PACK).under(window)
        return args, kwargs | {"mask": part, "qkv_format": "thd", "window_size": (-1, -1)}


def route_packs(model: Module, attentions: list[Module], layout: str) -> None:
    """The first hooks come before FSDP2's, and before Automodel's, which drop the mask."""
    door = _Door(layout, bool(attentions), adapter.hands_down_only_masks(model))
    vars(model)[_DOOR] = door
    model.register_forward_pre_hook(door.enter, with_kwargs=True, prepend=True)
    model.register_forward_hook(door.leave, with_kwargs=True)
    for attention in attentions:
        attention.register_forward_pre_hook(door.attend, with_kwargs=True)
    for name, module in model.named_modules():
        if name.endswith("self_attn") and adapter.packs_only(module):
            module.register_forward_pre_hook(_join_rows, with_kwargs=True, prepend=True)
            module.register_forward_hook(_part_rows, with_kwargs=True)


def takes_packs(model: Module) -> bool:
    """A wrapper may have been put around it since."""
    return any(_DOOR in vars(module) for module in model.modules())


def pass_on_the_pack(proceed: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    """Automodel turns a layer's keywords into TE's, and keeps only those that it knows."""
    *tensors, keywords = proceed()
    if _PACK in arguments["kwargs"]:
        keywords = keywords | {_PACK: arguments["kwargs"][_PACK]}
    return *tensors, keywords


@torch._disable_dynamo
def _join_rows(_owner: Module, args: Any, kwargs: dict[str, Any]) -> Call:
    """Show `[rows, tokens, hidden]` as a pack to an attention that calls TE only on those.

    It gets that shape from a dense batch, and in a pipeline also from a pack.
    """
    mask = kwargs.get("attention_mask")
    pack = mask if isinstance(mask, Pack) else kwargs.get(_PACK)
    if pack is None or kwargs.get("qkv_format") == "thd":
        return args, kwargs
    rows = len(kwargs["hidden_states"])
    joined = functools.partial(_joined, rows)
    return args, kwargs | {
        "hidden_states": joined(kwargs["hidden_states"]),
        "position_embeddings": tuple(map(joined, kwargs["position_embeddings"][:2])),
        "attention_mask": None,
        "past_key_values": None,
        "qkv_format": "thd",
        _PACK: pack,
        _ROWS: rows,
    }


def _joined(rows: int, x: torch.Tensor) -> torch.Tensor:
    return x.expand(rows, -1, -1).flatten(0, 1)


def _part_rows(_owner: Module, _args: Any, kwargs: dict[str, Any], output: Any) -> Any:
    if _ROWS not in kwargs:
        return output
    return output[0].unflatten(0, (kwargs[_ROWS], -1)), *output[1:]
