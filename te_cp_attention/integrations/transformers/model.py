"""Turn context parallelism (CP) on for a model, and refuse what a shard would get wrong."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial, update_wrapper
from typing import Any

import torch
import torch.distributed as dist

from .attention import NAME, SHARDED, ShardedForward
from .batches import read_batch
from .masks import refuse_own_attention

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
        decoder.register_forward_pre_hook(partial(_gather, group), with_kwargs=True),
        decoder.register_forward_hook(_check_attention_ran, with_kwargs=True),
    ]
    modules = list(decoder.modules())
    SHARDED.update(modules)
    vars(head)[_UNDO] = [
        *(hook.remove for hook in hooks),
        partial(SHARDED.difference_update, modules),
        _LossGuard(head).remove,
    ]


def _rope_types(config: Any) -> set[str]:
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer = [each for each in parameters.values() if isinstance(each, Mapping)]
    return {each.get("rope_type", "default") for each in (parameters, *by_layer)}


def _check_model(head: Any, decoder: Any) -> None:
    config = decoder.config
    refuse_own_attention(config)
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
            (
                "ForSequenceClassification",
                "ForQuestionAnswering",
                "ForMultipleChoice",
                "DoubleHeadsModel",
            )
        ),
    }
    if reasons := [reason for reason, applies in obstacles.items() if applies]:
        raise NotImplementedError(
            f"{type(head).__name__} cannot run on shards: {'; '.join(reasons)}. Run it without "
            "context parallelism."
        )


def _by_name(forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = inspect.signature(forward).parameters if args else ()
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


def _check_labelled_call(head: Any, given: Mapping[str, Any]) -> None:
    if not head.can_generate():
        raise NotImplementedError(
            f"labels would make {type(head).__name__} average its loss over one shard. Leave them "
            "out, and compute the loss from the logits."
        )
    routers = given.get("output_router_logits")
    if routers is None:
        configs = head.config, head.config.get_text_config(decoder=True)
        routers = any(getattr(config, "output_router_logits", False) for config in configs)
    if routers:
        raise NotImplementedError(
            f"output_router_logits with labels would make {type(head).__name__} add a whole router "
            "loss on every rank, each from one shard. Pass output_router_logits=False, or run it "
            "without context parallelism."
        )
    _check_loss_arguments(given)


def _version(x: torch.Tensor) -> int:
    return 0 if x.is_inference() else x._version


class _LossGuard:
    """Lets a head return no loss but the untouched result of its checked `loss_function`.

    It replaces `forward`, since adapter libraries call that directly, which skips hooks.
    """

    def __init__(self, head: Any) -> None:
        update_wrapper(self, head.forward, updated=())  # Callers read the signature.
        self.head, self.forward, self.active = head, head.forward, True
        self.loss: tuple[torch.Tensor, int] | None = None
        self.loss_function = head.loss_function if head.can_generate() else None
        head.forward = self
        if self.loss_function is not None:
            head.loss_function = partial(self._checked_loss, self.loss_function)

    def remove(self) -> None:
        self.active = False  # Another library may have wrapped this since, and will still call it.
        if self.head.forward is self:
            self.head.forward = self.forward
        if self.loss_function is not None:
            self.head.loss_function = self.loss_function

    def _checked_loss(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        _check_loss_arguments(kwargs)
        loss = function(*args, **kwargs)
        self.loss = loss, _version(loss)
        return loss

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = _by_name(self.forward, args, kwargs)
        if not self.active or given.get("labels") is None:
            return self.forward(*args, **kwargs)
        _check_labelled_call(self.head, given)
        self._take_loss()
        output = self.forward(*args, **kwargs)
        if (checked := self._take_loss()) is None:
            what = "computes a loss of its own, which ignores shift_labels and num_items_in_batch"
        elif output[0] is not checked[0] or _version(output[0]) != checked[1]:
            what = "changes the result of its loss_function, as by adding a term from one shard"
        else:
            return output
        raise NotImplementedError(
            f"{type(self.head).__name__} {what}, so the ranks' losses would not sum to the whole. "
            "Leave labels out, and compute the loss from the logits."
        )

    def _take_loss(self) -> tuple[torch.Tensor, int] | None:
        loss, self.loss = self.loss, None
        return loss


def _gather(
    group: dist.ProcessGroup, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    given = _by_name(decoder.forward, args, kwargs)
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
