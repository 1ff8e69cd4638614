"""What cannot follow another layout than zigzag. Each is refused by name as the model is built."""

from typing import Any

from torch.nn import Module

from te_cp_attention.adapters import megatron as adapter
from te_cp_attention.integrations.megatron.errors import SwitchError, cannot_follow
from te_cp_attention.layout import BALANCED, ZIGZAG

NOTE = "te_cp_objection"  # on a mixer or a sparse attention: why it was left to Megatron

_CUTS_BY_ITSELF = "cuts each microbatch in zigzag by itself"
# Fields of a TransformerConfig, with the reason why they must be unset.
_SCHEDULERS = dict.fromkeys(
    ("dynamic_context_parallel", "hybrid_context_parallel"), _CUTS_BY_ITSELF
)
_FEATURES = {
    "sequence_packing_scheduler": _CUTS_BY_ITSELF,
    "mtp_hsm": "shifts hidden states as they lie in zigzag",
    "mrope_section": "asks for multimodal RoPE, which assumes zigzag",
}

_NEEDS_ONE_ORDER = {
    "mtp_num_layers": "takes each token's successor from the next row",
    "experimental_attention_variant": "brings linear or sparse attention, which takes no mask",
    "mrope_section": "asks for multimodal RoPE, which has positions of its own",
}

_OTHER_MIXER = (
    f"only the GatedDeltaNet, KimiDeltaAttention and MambaMixer of megatron-core {adapter.RELEASE} "
    "run through convolve and recur, if they are built after the switch is on and not subclassed"
)
_BUILT_EARLY = "it was built before the switch was on"
_MULTIMODAL = "multimodal models cut their sequences in zigzag by themselves"
# Classes, with their subclasses.
_CLASSES = {
    **dict.fromkeys(("LLaVAModel", "MimoModel"), _MULTIMODAL),
    **dict.fromkeys(("BertModel", "T5Model"), "its batches are not checked"),
    "MultimodalRotaryEmbedding": "multimodal RoPE assumes zigzag",
}
# The only classes that may fill these slots. A subclass may work out positions by itself.
_SLOTS = {
    "core_attention": ("CoreAttention", "DSAttention"),
    "indexer": ("DSAIndexer",),
    "self_attention": (
        *("SelfAttention", "MLASelfAttention", "FusedMLASelfAttention", "IdentityOp"),
        "AbsorbedMLASelfAttention",
        *adapter.SERVED[adapter.DELTA_RULES],
    ),
    "mixer": adapter.SERVED[adapter.MAMBA],
    "cross_attention": ("IdentityOp",),
}


def framework_layout(config: Any) -> str:
    return getattr(config, "attention_cp_layout", ZIGZAG)


def has_dynamic_cp(config: Any) -> bool:
    return any(getattr(config, name, False) for name in _SCHEDULERS)


def is_imposed(layout: str, config: Any) -> bool:
    """Whether this model needs our patches to work in `layout`."""
    return getattr(config, "context_parallel_size", 1) > 1 and layout != framework_layout(config)


def refuse_config(layout: str, config: Any) -> None:
    if layout == framework_layout(config):
        return
    _refuse_fields(layout, config, _SCHEDULERS)  # These form groups even if the CP size is 1.
    if not is_imposed(layout, config):
        return
    if framework_layout(config) != ZIGZAG:
        what = f"attention_cp_layout={framework_layout(config)!r}"
        raise cannot_follow(layout, what, "Leave that at its default")
    _refuse_fields(layout, config, _FEATURES)
    variant = getattr(config, "experimental_attention_variant", None)
    if variant and not adapter.serves_variant(variant):
        what = f"experimental_attention_variant={variant!r} assumes zigzag in this release"
        raise cannot_follow(layout, what, f"Use 'gdn' or 'dsa' in megatron-core {adapter.RELEASE}")
    if layout == BALANCED and not config.calculate_per_token_loss:
        what = (
            "calculate_per_token_loss=False: the loss would be a mean of the ranks' means, and "
            "whole documents give ranks very unequal numbers of tokens to learn from"
        )
        raise cannot_follow(layout, what, "Set it to True")


def _refuse_fields(layout: str, config: Any, reasons: dict[str, str]) -> None:
    for name, reason in reasons.items():
        if value := getattr(config, name, None):
            raise cannot_follow(layout, f"{name}={value!r} {reason}", "Turn it off")


def refuse_own_positions(config: Any) -> None:
    """For a batch whose rows do not simply follow one another, as in a tree."""
    for name, reason in _NEEDS_ONE_ORDER.items():
        if value := getattr(config, name, None):
            raise SwitchError(
                f"The batch has a tree or positions of its own, but {name}={value!r} {reason}. "
                "Turn it off, or pack each sequence whole."
            )


def refuse_part(layout: str, owner: Module, name: str, part: Module | None) -> None:
    """`part` is, or is about to be, the submodule `name` of `owner`."""
    config = getattr(owner, "config", None)
    if part is None or not hasattr(config, "calculate_per_token_loss"):
        return
    refuse_config(layout, config)
    _refuse_conversions(layout, config, part)
    if not is_imposed(layout, config):
        return
    # A sparse attention is judged as it enters its slot, and not while it is being built.
    for module in [part] if adapter.is_sparse(owner) else [owner, part]:
        if reason := _why_not(module):
            raise cannot_follow(layout, f"the model has a {type(module).__name__}, and {reason}")
    kind = type(part)
    is_known = kind.__module__.startswith(("megatron.core.", "te_cp_attention."))
    if name in _SLOTS and not (is_known and kind.__name__ in _SLOTS[name]):
        what = f"the model's {name} is a {kind.__name__}, which may assume zigzag"
        raise cannot_follow(layout, what, "Build it with Megatron's own class, after the switch")


def why_left_alone(layer: Module) -> str | None:
    """Of a mixer or a sparse attention. None if it runs through our functions."""
    usual = _OTHER_MIXER if adapter.is_mixer(layer) else _BUILT_EARLY
    return None if isinstance(layer, adapter.Served) else vars(layer).get(NOTE, usual)


def _why_not(module: Module) -> str | None:
    if adapter.is_mixer(module) or adapter.is_sparse(module):
        reason = why_left_alone(module)
        return reason and f"Megatron's own code for it assumes zigzag: {reason}"
    if adapter.derives_from(module, *adapter.HYBRIDS) and not adapter.is_known_release():
        return f"its state-space layers assume zigzag, except in megatron-core {adapter.RELEASE}"
    if adapter.has_custom_layers(module):
        return "the layers that its configs name by layer_type may assume zigzag"
    return next((why for name, why in _CLASSES.items() if adapter.derives_from(module, name)), None)


def _refuse_conversions(layout: str, config: Any, part: Module) -> None:
    """A hybrid stack would take our rows for those of its own layouts, and reorder them."""
    others = adapter.layouts_in(part) - {framework_layout(config)}
    if others and config.context_parallel_size > 1:
        what = f"the model converts its rows to {min(others)} for some layers"
        raise cannot_follow(layout, what, "Make linear_cp_layout and attention_cp_layout equal")
