"""What makes a model unfit for this attention, for packed documents, or for shards.

Packs and shards ask the same of a model: tokens meet only in attention and in the mixers that we
run, and a token's place comes only from `position_ids`. `make sweep` checks these signs against
every model type of transformers.
"""

import inspect
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from ...adapters.transformers import (
    CONVOLUTION_LAYER,
    NGRAM_LAYERS,
    PARALLEL_LAYER,
    RECURRENT_LAYER,
)
from ...adapters.transformers_sparse import SPARSE_LAYERS, is_sparse
from .forwards import NAME, Tally, is_mixer
from .heads import has_stock_forward
from .host import host_function, on_host
from .markers import Documents, packed_lengths, unflattened

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_MIXER_LAYERS = {CONVOLUTION_LAYER, RECURRENT_LAYER, PARALLEL_LAYER}
_TOKENWISE_LAYERS = {"mlp", "moe"}
_WHOLE_SEQUENCE_HEADS = (
    "ForSequenceClassification",
    "ForQuestionAnswering",
    "ForMultipleChoice",
    "DoubleHeadsModel",
)


def decoder_of(model: Any) -> Any:
    from transformers import PreTrainedModel

    # In a few models, `get_decoder` finds the output projection.
    # Llama 4's `base_model` is the head itself.
    parts = model.get_decoder(), model.base_model, getattr(model, "model", None)
    candidates = *[each for each in parts if each is not model], model
    inner = next(each for each in candidates if isinstance(each, PreTrainedModel))
    if inner is model and not has_stock_forward(model):
        inner = _held_by(model)
    return model if inner is model else decoder_of(inner)


def _held_by(model: Any) -> Any:
    """The language model that `model` holds under a name of its own, or else `model` itself.

    A decoder may hold a model too, such as a vision tower, but has attention outside it.
    """
    from transformers import PreTrainedModel

    held = [x for x in model.modules() if x is not model and isinstance(x, PreTrainedModel)]
    if not held:
        return model
    inside = {id(x) for each in held for x in each.modules()}
    if any(_is_attention(type(x)) and id(x) not in inside for x in model.modules()):
        return model
    texts = [x for x in held if x.main_input_name == "input_ids"]
    return texts[0] if texts else model


def _is_attention(kind: Any) -> bool:
    is_module = isinstance(kind, type) and issubclass(kind, torch.nn.Module)
    return is_module and "Attention" in kind.__name__


def _bypassing(model_type: str, kind: type) -> NotImplementedError:
    return NotImplementedError(
        f"attn_implementation={NAME!r} cannot run {model_type} models: {kind.__name__} "
        "bypasses transformers' attention interface. Use attn_implementation='eager', without "
        "context parallelism."
    )


def refuse_own_attention(config: Any) -> None:
    """Refuse a model of transformers that defines attention but never looks up an implementation.

    Models defined elsewhere may inherit their layers, so `refuse_unused` judges them.
    """
    config = config.get_text_config(decoder=True)
    source = type(config).__module__.replace(".configuration_", ".modeling_")
    if not source.startswith("transformers.models.") or source not in sys.modules:
        return
    names = vars(sys.modules[source])
    own = [x for x in names.values() if _is_attention(x) and x.__module__ == source]
    if own and "ALL_ATTENTION_FUNCTIONS" not in names:
        raise _bypassing(config.model_type, own[0])


def refuse_unused(model: Any) -> None:
    """For a forward that never reached our attention. A model that has none may run."""
    if own := next((type(x) for x in model.modules() if _is_attention(type(x))), None):
        raise _bypassing(model.config.model_type, own)


def text_modules(module: torch.nn.Module, config: Any) -> Iterator[torch.nn.Module]:
    """Without the parts of our mixers, and models of another kind, such as an audio encoder."""
    from transformers import PreTrainedModel

    for child in module.children():
        if not isinstance(child, PreTrainedModel) or type(child.config) is type(config):
            yield child
            if not is_mixer(child):
                yield from text_modules(child, config)


def mixers_of(decoder: Any) -> list[torch.nn.Module]:
    return [x for x in text_modules(decoder, decoder.config) if is_mixer(x)]


def sparse_layers_of(decoder: Any) -> list[torch.nn.Module]:
    return [x for x in text_modules(decoder, decoder.config) if is_sparse(x)]


def has_only_mixers(decoder: Any) -> bool:
    """Such a decoder has no use for positions, but they still mark its documents."""
    return set(layer_types(decoder.config)) == {RECURRENT_LAYER} and len(mixers_of(decoder)) > 0


def layer_types(config: Any) -> list[str]:
    return list(getattr(config, "layer_types", None) or ())


def ropes_by_length(config: Any) -> list[Mapping[str, Any]]:
    parameters = getattr(config, "rope_parameters", None) or {}
    ropes = parameters, *(each for each in parameters.values() if isinstance(each, Mapping))
    return [rope for rope in ropes if rope.get("rope_type") in ("dynamic", "longrope")]


def _objections(decoder: Any) -> dict[str, object]:
    config = decoder.config.get_text_config()
    takes = inspect.signature(decoder.forward).parameters
    other_layers = set(layer_types(config)) - _ATTENTION_LAYERS - _TOKENWISE_LAYERS
    if mixers_of(decoder):
        other_layers -= _MIXER_LAYERS
    if sparse_layers_of(decoder):
        other_layers -= set(SPARSE_LAYERS)
    return {
        f"its layer_types include {', '.join(sorted(other_layers))}": other_layers,
        "it has convolutions along the sequence": any(
            isinstance(module, torch.nn.Conv1d) for module in text_modules(decoder, config)
        ),
        "its decoder takes no position_ids": "inputs_embeds" in takes
        and "position_ids" not in takes
        and not has_only_mixers(decoder),
    }


def _reasons(objections: Mapping[str, object]) -> list[str]:
    return [reason for reason, applies in objections.items() if applies]


def refuse_on_shards(model: Any, reasons: list[str]) -> None:
    if reasons:
        raise NotImplementedError(
            f"{type(model).__name__} cannot run on shards: {'; '.join(reasons)}. Run it without "
            "context parallelism."
        )


def refuse_shards(head: Any) -> None:
    decoder = decoder_of(head)
    refuse_own_attention(decoder.config)
    if (implementation := decoder.config._attn_implementation) != NAME:
        raise ValueError(
            f"The model has attn_implementation={implementation!r}. Call register(), and load it "
            f"with attn_implementation={NAME!r}."
        )
    ropes = sorted({rope["rope_type"] for rope in ropes_by_length(decoder.config)})
    objections = {
        "it is an encoder-decoder model": head.config.is_encoder_decoder,
        f"its rope_type {ropes} would follow each shard's own length": ropes,
        "its head reads the whole sequence": type(head).__name__.endswith(_WHOLE_SEQUENCE_HEADS),
    }
    refuse_on_shards(head, _reasons(_objections(decoder) | objections))


def adapter_objections(model: torch.nn.Module) -> list[str]:
    """Those of PEFT's adapters that add tokens, or search the text."""
    adapters = [x for each in model.modules() for x in getattr(each, "peft_config", {}).values()]
    objections = {
        "its adapter adds tokens to each shard": any(x.is_prompt_learning for x in adapters),
        "alora_invocation_tokens would be sought in one shard": any(
            getattr(x, "alora_invocation_tokens", None) for x in adapters
        ),
    }
    return _reasons(objections)


def pack_objections(decoder: Any, drops_positions: bool, attention_mask: Any) -> list[str]:
    objections = {
        "its head does not hand them on": drops_positions and not has_only_mixers(decoder),
        "its mixers' mask was made outside it": isinstance(attention_mask, dict)
        and mixers_of(decoder),
        "its sparse layers' mask was made outside it": isinstance(attention_mask, dict)
        and sparse_layers_of(decoder),
    }
    return _reasons(_objections(decoder) | objections)


def refuse_pack(
    decoder: Any,
    reasons: list[str],
    documents: Documents,
    padding: Tensor | None,
    shape: tuple[int, int],
) -> None:
    """If `documents` hold one. They are read only if the answer matters."""
    config, limits = decoder.config, []
    for rope in ropes_by_length(config):
        is_long = rope["rope_type"] == "longrope"
        limit = (
            rope["original_max_position_embeddings"] if is_long else config.max_position_embeddings
        )
        limits.append((rope["rope_type"], limit))
    if reasons or limits:
        words = type(decoder).__name__, "; ".join(reasons)
        on_host(_refuse_pack, 0, *words, tuple(limits), padding, *shape, *documents.flat())


@host_function
def _refuse_pack(
    model: str,
    reasons: str,
    limits: tuple[tuple[str, int], ...],
    padding: Tensor | None,
    rows: int,
    tokens: int,
    *markers: Any,
) -> None:
    if len(lengths := packed_lengths(unflattened(markers), padding, (rows, tokens))):
        shortest, longest = min(lengths), max(lengths)
        for kind, limit in limits:
            if (
                shortest <= limit < longest
                if kind == "longrope"
                else max(shortest, limit) < longest
            ):
                reasons = reasons or f"{kind} RoPE would scale them all as it does the longest"
        if reasons:
            raise NotImplementedError(
                f"{model} cannot run the documents that position_ids, seq_idx, cu_seq_lens_q or "
                f"attention_mask pack: {reasons}. Give each document a row of its own."
            )


def other_layers(decoder: Any, tally: Tally, before: int, sharded: bool) -> list[str]:
    """After a forward: the sign of a layer that mixes tokens in a way that nothing declares."""
    if tally.is_traced or (not sharded and decoder.training and getattr(decoder, "layerdrop", 0)):
        return []
    config, calls = decoder.config, tally.calls - before
    # Whisper's `num_hidden_layers` is its encoder's.
    layers = getattr(config, "decoder_layers", None) or getattr(config, "num_hidden_layers", 1)
    layers -= sum(kind in _TOKENWISE_LAYERS for kind in layer_types(config))
    layers -= len(getattr(config, "cross_attention_layers", None) or ())  # idle without pictures
    layers += layer_types(config).count(PARALLEL_LAYER) + len(getattr(config, NGRAM_LAYERS, ()))
    return [f"only {calls} of its {layers} layers ran through {NAME}"] if calls < layers else []


def _refuse_class(model_type: str, kind: type, *_: Any, **__: Any) -> NoReturn:
    raise _bypassing(model_type, kind)


def fill_attention_tables(model: Any) -> None:
    """Some models look a class up by the implementation, which would end in a bare KeyError.

    Only the look-up is refused: the table may be that of a vision tower that stays on eager.
    """
    for name, table in vars(sys.modules.get(type(model).__module__, type)).items():
        if name.endswith("_ATTENTION_CLASSES") and "eager" in table:
            table.setdefault(NAME, partial(_refuse_class, model.config.model_type, table["eager"]))
