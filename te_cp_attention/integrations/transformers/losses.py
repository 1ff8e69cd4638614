"""Refuse each loss whose shares would not sum to the loss of the whole sequence."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ...adapters.transformers import ROUTER_FLAG
from .forwards import defers_routers, note_loss


def check_shifted(given: Mapping[str, Any]) -> None:
    if given.get("shift_labels") is None:
        raise ValueError(
            "labels would be shifted inside each shard, which gives wrong targets. Shard "
            "shift_labels(labels) instead, and pass the result as both labels and shift_labels."
        )


def _check_loss_arguments(given: Mapping[str, Any]) -> None:
    check_shifted(given)
    if given.get("num_items_in_batch") is None:
        raise ValueError(
            "num_items_in_batch is missing, so each rank would average over its own targets. Pass "
            "the number of targets in the whole batch, and sum losses and gradients over the ranks."
        )


def wants_routers(model: Any, given: Mapping[str, Any]) -> bool:
    if (wanted := given.get(ROUTER_FLAG)) is not None:
        return wanted
    configs = model.config, model.config.get_text_config(decoder=True)
    return any(getattr(config, ROUTER_FLAG, False) for config in configs)


def _routes_one_shard(model: Any, given: Mapping[str, Any]) -> bool:
    return wants_routers(model, given) and not defers_routers()


def check_targets(model: Any, given: Mapping[str, Any]) -> None:
    """What holds whoever computes the loss: the head, or a library that replaced its `forward`."""
    targets = [name for name in ("labels", "shift_labels") if given.get(name) is not None]
    if targets and _routes_one_shard(model, given):
        raise NotImplementedError(
            f"output_router_logits with {targets[0]} would add a whole router loss on every rank, "
            "each from one shard. Pass output_router_logits=False, or run without context "
            "parallelism."
        )
    if targets:
        check_shifted(given)


def _refuse_router_gradient(gradient: Tensor | None) -> None:
    if gradient is not None:
        raise NotImplementedError(
            "aux_loss covers one shard, so it cannot be trained on under context parallelism. "
            "Compute the router loss from gathered router_logits, or leave it out."
        )


def guard_router_loss(model: Any, given: Mapping[str, Any], output: Any) -> None:
    """The router's logits are right, as shards. Only a gradient of the loss beside them is not."""
    if _routes_one_shard(model, given) and isinstance(output, Mapping | tuple):
        for x in output.values() if isinstance(output, Mapping) else output:
            if isinstance(x, Tensor) and x.dim() == 0 and x.requires_grad:
                x.register_hook(_refuse_router_gradient)


def _own_loss(model: Any, what: str) -> NotImplementedError:
    return NotImplementedError(
        f"{type(model).__name__} {what}, so the ranks' losses would not sum to the whole. Leave "
        "labels out, and compute the loss from the logits, outside the model."
    )


def check_labelled_call(head: Any, own_loss: str, given: Mapping[str, Any]) -> None:
    if not head.can_generate():
        raise NotImplementedError(
            f"labels would make {type(head).__name__} average its loss over one shard. Leave them "
            "out, and compute the loss from the logits."
        )
    if own_loss and not given.get("fused_lm_head"):  # TRL's head stands in for the model's own.
        raise _own_loss(head, own_loss)
    check_targets(head, given)
    _check_loss_arguments(given)


def _state(x: Tensor) -> object:
    """What shows a change in place. Adding a deferred router loss, which is zero, is none."""
    if torch.compiler.is_compiling() or x.is_inference():
        return None
    return repr(x.item()) if defers_routers() else x._version  # A NaN must equal itself.


def _differ(state: object, other: object) -> bool:
    """Around a graph break, one of them may be unknown and the other not."""
    return state is not None and other is not None and state != other


def checked_loss(function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    _check_loss_arguments(kwargs)
    loss = function(*args, **kwargs)
    note_loss(loss, _state(loss))
    return loss


def _loss_in(output: Any) -> Any:
    """A model may also make a loss from `input_ids`, or from targets under another name."""
    if isinstance(output, Mapping):
        return output.get("loss")
    first = output[0] if isinstance(output, tuple | list) and output else output
    first = getattr(output, "loss", first)
    is_loss = isinstance(first, Tensor) and first.is_floating_point() and first.dim() == 0
    return first if is_loss else None


def check_returned_loss(
    model: Any, given: Mapping[str, Any], noted: list[tuple[Tensor, object]], output: Any
) -> None:
    """A head or a wrapper may return no loss but the untouched result of `checked_loss`."""
    if (loss := _loss_in(output)) is None:
        return
    if given.get("fused_lm_head") and given.get("shift_labels") is not None:
        return  # TRL's head reads them itself.
    if not noted:
        what = "computes a loss of its own, which may ignore shift_labels and num_items_in_batch"
        raise _own_loss(model, what)
    if loss is not noted[-1][0] or _differ(_state(loss), noted[-1][1]):
        what = "changes the result of its loss_function, as by adding a term from one shard"
        raise _own_loss(model, what)
