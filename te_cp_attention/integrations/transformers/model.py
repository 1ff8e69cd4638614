"""Turn context parallelism (CP) on for a model, and refuse what a shard would get wrong."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from .attention import NAME, ShardedForward
from .batches import read_batch

_UNDO = "_te_cp_undo"  # on the model: what removes its hooks
_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}


def set_context_parallel_group(model: torch.nn.Module, group: dist.ProcessGroup | None) -> None:
    """From now on `model` takes, and returns, this rank's shard. None turns CP off again."""
    from transformers import PreTrainedModel

    head: Any = next((x for x in model.modules() if isinstance(x, PreTrainedModel)), None)
    if head is None:
        raise TypeError(f"model is a {type(model).__name__}. Pass a model of transformers.")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group={group!r} must be one process group that this rank is in, or None.")
    decoder, group = head.get_decoder(), None if group is None or group.size() == 1 else group
    if group is not None:
        _check_model(head, decoder)
    for undo in vars(head).pop(_UNDO, ()):
        undo()
    if group is None:
        return
    hooks = [
        head.register_forward_pre_hook(_check_head_call, with_kwargs=True),
        decoder.register_forward_pre_hook(partial(_gather, group), with_kwargs=True),
        decoder.register_forward_hook(_check_attention_ran, with_kwargs=True),
    ]
    vars(head)[_UNDO] = [hook.remove for hook in hooks]
    if head.can_generate():  # Adapter libraries call `forward` itself, which skips the hook.
        loss = head.loss_function
        head.loss_function = partial(_checked_loss, loss)
        vars(head)[_UNDO].append(partial(setattr, head, "loss_function", loss))


def _rope_types(config: Any) -> set[str]:
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer = [each for each in parameters.values() if isinstance(each, Mapping)]
    return {each.get("rope_type", "default") for each in (parameters, *by_layer)}


def _check_model(head: Any, decoder: Any) -> None:
    config = decoder.config
    if config._attn_implementation != NAME:
        raise ValueError(
            f"The model has attn_implementation={config._attn_implementation!r}. Call register(), "
            f"and load it with attn_implementation={NAME!r}."
        )
    other_layers = set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS
    by_length = _rope_types(config) & {"dynamic", "longrope"}
    obstacles = {
        "it is an encoder-decoder model": head.config.is_encoder_decoder,
        f"its layer_types include {sorted(other_layers)}": other_layers,
        "it has convolutions along the sequence": any(
            isinstance(module, torch.nn.Conv1d) for module in decoder.modules()
        ),
        f"its rope_type {sorted(by_length)} would follow each shard's own length": by_length,
        "its head reads the whole sequence": type(head).__name__.endswith(
            ("ForSequenceClassification", "ForQuestionAnswering", "ForMultipleChoice")
        ),
    }
    if reasons := [reason for reason, applies in obstacles.items() if applies]:
        raise NotImplementedError(
            f"{type(head).__name__} cannot run on shards: {'; '.join(reasons)}. Run it without "
            "context parallelism."
        )


def _by_name(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = inspect.signature(module.forward).parameters if args else ()
    return {**dict(zip(names, args, strict=False)), **kwargs}


def _check_loss_arguments(given: Mapping[str, Any]) -> None:
    if given.get("shift_labels") is None:
        raise ValueError(
            "labels would be shifted inside each shard, which gives wrong targets. Shard "
            "shift_labels(labels) instead, and pass the result as both labels and shift_labels."
        )
    if given.get("num_items_in_batch") is None:
        raise ValueError(
            "num_items_in_batch is missing, so each rank would average over its own targets. Pass "
            "the number of targets in the whole batch, and sum losses and gradients over the ranks."
        )


def _check_head_call(head: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    given = _by_name(head, args, kwargs)
    if given.get("labels") is None:
        return
    if not head.can_generate():
        raise NotImplementedError(
            f"labels would make {type(head).__name__} average its loss over one shard. Leave them "
            "out, and compute the loss from the logits."
        )
    _check_loss_arguments(given)


def _checked_loss(loss: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _check_loss_arguments(kwargs)
    return loss(*args, **kwargs)


def _gather(
    group: dist.ProcessGroup, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    given = _by_name(decoder, args, kwargs)
    if given.get("use_cache") or given.get("past_key_values") is not None:
        raise NotImplementedError(
            "A KV cache (use_cache=True or past_key_values) cannot be used under context "
            "parallelism. To generate, first call set_context_parallel_group(model, None)."
        )
    if given.get("position_ids") is None:
        raise ValueError(
            "position_ids is required under context parallelism, since a shard does not know its "
            "place. Pass shard(position_ids, cp_size, cp_rank, seq_dim=1)."
        )
    tokens = given["inputs_embeds"] if given.get("input_ids") is None else given["input_ids"]
    batch = read_batch(
        given["position_ids"],
        given.get("attention_mask"),
        tuple(tokens.shape[:2]),
        group,
        given.get("cu_seq_lens_q"),
    )
    forward = ShardedForward(group, batch)
    return (), {**given, "attention_mask": None, "use_cache": False, "te_cp_forward": forward}


def _check_attention_ran(decoder: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    calls, layers = kwargs["te_cp_forward"].attention_calls, decoder.config.num_hidden_layers
    if calls < layers:
        raise NotImplementedError(
            f"Only {calls} of the {layers} layers of {type(decoder).__name__} ran context-parallel "
            "attention, so the others saw just one shard. Run it without context parallelism."
        )
