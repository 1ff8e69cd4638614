"""Layers that are not ours: a stock class that a library has changed, or a model's own class."""

from typing import Any

from torch.nn import Module

from te_cp_attention.adapters.megatron import Served, is_mixer
from te_cp_attention.encoding import content_of
from te_cp_attention.integrations.errors import SwitchError
from te_cp_attention.integrations.foreign import package_of, patched_forward
from te_cp_attention.integrations.megatron.batches import pack_of
from te_cp_attention.integrations.megatron.core_attention import CoreAttention
from te_cp_attention.mask import Mask


def refuse_patched(stock: Any) -> None:
    """`stock` has the name of one of Megatron's attention classes, and ours takes its place."""
    if not (isinstance(stock, type) and issubclass(stock, Module)):  # a placeholder for TE's
        return
    if package_of(stock.__module__) == "megatron":
        patch = patched_forward(stock)
    else:
        patch = f"{stock.__module__}.{stock.__name__} stands in for Megatron's class"
    if patch:
        raise SwitchError(
            f"cp_attention would take the place of Megatron's attention, but {patch}. That code "
            "would no longer run, be it another library's sequence parallelism or not. Turn it "
            "off, or set cp_attention.enabled to false."
        )


def guard_if_kept(slot: Module) -> None:
    is_ours = any(isinstance(part, CoreAttention | Served) for part in slot.modules())
    if not is_ours and _refuse_a_mask not in slot._forward_pre_hooks.values():
        slot.register_forward_pre_hook(_refuse_a_mask, with_kwargs=True)


def _refuse_a_mask(slot: Module, _inputs: Any, keywords: dict[str, Any]) -> None:
    pack = pack_of(keywords.get("packed_seq_params"))
    if pack is None or pack.cut.masks is None:
        return
    fix = "Build that layer with Megatron's own class, after the switch is on"
    if is_mixer(slot):  # It has no window, and follows the offsets by itself.
        given, plain = pack.cut.masks.for_window(None), Mask.documents(pack.cut.offsets)
        if content_of(given.encoded) == content_of(plain.encoded):
            return
        fix = "Pass causal documents"
    raise SwitchError(
        f"The batch carries a Mask, but the model's {type(slot).__name__} was left alone, and "
        f"would ignore it. {fix}, or cut the batch with shard_packed_batch."
    )
