"""Put our attention into a trainer's model, and say so."""

from functools import partial
from typing import Any
from weakref import WeakSet

from ....adapters import trl
from ....config import Config
from ....layout import BALANCED, ZIGZAG
from ...errors import SwitchError
from ...megatron.inventory import announce
from ..forwards import NAME, is_mixer
from ..hybrids import take_over_mixers
from ..objections import decoder_of, mixers_of, refuse_own_attention, refuse_shards
from ..registration import install
from ..sparse import take_over_sparse_layers
from . import checks, sharing
from .patched import refuse_patched_attention


def head_of(model: Any) -> Any:
    """The model of transformers inside PEFT's, FSDP's or the compiler's wrappers, or None."""
    from transformers import PreTrainedModel

    return next((x for x in model.modules() if isinstance(x, PreTrainedModel)), None)


def _nothing_swapped(model: Any, cause: str) -> SwitchError:
    return SwitchError(
        f"cp_attention is enabled, but nothing was swapped: {type(model).__name__} {cause}. Train "
        "a causal language model of transformers, or set cp_attention.enabled to false."
    )


def attention_layers(decoder: Any) -> list[Any]:
    named = (x for x in decoder.modules() if "Attention" in type(x).__name__)
    layers = (x for x in named if hasattr(x, "is_causal") or hasattr(x, "layer_idx"))
    return [x for x in layers if not is_mixer(x)]


def _checked_again(layers: WeakSet[Any], before: str, prepare_inputs: Any, inputs: Any) -> Any:
    """A library may patch attention after the trainer was built, or only around each step."""
    refuse_patched_attention(layers, before)
    return prepare_inputs(inputs)


def swap_attention(trainer: Any, model: Any, settings: Config, is_reference: bool = False) -> None:
    if (head := head_of(model)) is None:
        raise _nothing_swapped(model, "holds no model of transformers")
    decoder = decoder_of(head)
    before = decoder.config._attn_implementation
    take_over_mixers(decoder)
    take_over_sparse_layers(decoder)
    layers, mixers = attention_layers(decoder), mixers_of(decoder)
    if not layers and not mixers:
        raise _nothing_swapped(head, "has no attention layer, and no mixer that can be swapped")
    refuse_own_attention(decoder.config)
    refuse_patched_attention(layers, before)
    install(settings)
    # Towers keep the attention that the script chose for them.
    parts = (
        name for name in head.config.sub_configs if getattr(head.config, name) is decoder.config
    )
    head.set_attn_implementation(dict.fromkeys(("", *parts), NAME))
    decoder.set_attn_implementation({"": NAME})
    if decoder.config._attn_implementation != NAME:
        raise _nothing_swapped(head, f"cannot change its attention from {before!r}")
    how = f"backend={settings.backend or 'auto'}, cp_size={checks.cp_size_of(trainer)}"
    if checks.cp_size_of(trainer) > 1:
        checks.refuse_under_cp(trainer, list(checks.objections_in_adapters(model)))
        # A reward model's head reads the whole sequence, and is given it.
        is_pooled = trl.kind_of(trainer) == trl.REWARD and not head.config.is_encoder_decoder
        refuse_shards(decoder if is_pooled else head)
        how += f", layout={settings.layout or f'{BALANCED} for packs, else {ZIGZAG}'}"
    if settings.share_prefixes:
        if reasons := list(sharing.objections_in_model(head, model)):
            raise sharing.cannot_share(reasons)
        how += ", share_prefixes"
    # Weakly, since `model_init` replaces the model.
    check = partial(_checked_again, WeakSet(layers), before, trainer._prepare_inputs)
    trainer._prepare_inputs = check
    if trainer.accelerator.is_main_process:
        counts = {"attention layers": len(layers), "mixers": len(mixers)}
        swapped = " and ".join(f"{count} {kind}" for kind, count in counts.items() if count)
        name = "the reference " * is_reference + type(head).__name__.removeprefix("FSDP")
        announce(
            f"rank 0 swapped {swapped} of {name} in "
            f"{type(trainer).__name__}: {before} -> {NAME}({how})"
        )
