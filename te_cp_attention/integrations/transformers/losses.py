"""Refuse each loss whose shares would not sum to the loss of the whole sequence."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ...adapters.transformers import ROUTER_FLAG
from .forwards import Forward, defers_routers, running


def _check_shifted(given: Mapping[str, Any]) -> None:
    if given.get("shift_labels") is None:
        raise ValueError(
            "labels would be shifted inside each shard, which gives wrong targets. Shard "
            "shift_labels(labels) instead, and pass the result as both labels and shift_labels."
        )


def _check_loss_arguments(given: Mapping[str, Any]) -> None:
    _check_shifted(given)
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
        _check_shifted(given)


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


def check_labelled_call(head: Any, given: Mapping[str, Any]) -> None:
    if not head.can_generate():
        raise NotImplementedError(
            f"labels would make {type(head).__name__} average its loss over one shard. Leave them "
            "out, and compute the loss from the logits."
        )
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
    for forward in running():
        forward.loss = loss, _state(loss)
    return loss


def check_returned_loss(head: Any, forward: Forward, loss: Any) -> None:
    """A head may return no loss but the untouched result of `checked_loss`."""
    if forward.loss is None:
        what = "computes a loss of its own, which ignores shift_labels and num_items_in_batch"
    elif loss is not forward.loss[0] or _differ(_state(loss), forward.loss[1]):
        what = "changes the result of its loss_function, as by adding a term from one shard"
    else:
        return
    raise NotImplementedError(
        f"{type(head).__name__} {what}, so the ranks' losses would not sum to the whole. Leave "
        "labels out, and compute the loss from the logits."
    )
