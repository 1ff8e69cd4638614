"""Refuse each loss whose shares would not sum to the loss of the whole sequence."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...adapters.transformers import ROUTER_FLAG
from .forwards import Noted, defers_routers, note_loss
from .graphs import edge_of, edges_behind, is_weighted_sum, tensors_in

_OWN = "computes a loss of its own, which may ignore shift_labels and num_items_in_batch"
_IN_PLACE = (
    "The model, a hook or a wrapper changes the result of its loss_function in place, so the "
    "ranks' losses may not sum to the whole. Compute the loss from the logits, outside the model."
)
_ROUTER_LOSS = (
    "aux_loss covers one shard, so it cannot be trained on under context parallelism. "
    "Compute the router loss from gathered router_logits, or leave it out."
)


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


def guard_router_loss(model: Any, given: Mapping[str, Any], output: Any) -> None:
    """The router's logits are right, as shards. Only a gradient of the loss beside them is not."""
    if _routes_one_shard(model, given) and isinstance(output, Mapping | tuple):
        for x in output.values() if isinstance(output, Mapping) else output:
            if isinstance(x, Tensor) and x.dim() == 0 and x.requires_grad:
                x.register_hook(partial(_refuse_gradient, _ROUTER_LOSS))


def _own_loss(model: Any, what: str) -> NotImplementedError:
    return NotImplementedError(
        f"{type(model).__name__} {what}, so the ranks' losses would not sum to the whole. Leave "
        "labels out, and compute the loss from the logits, outside the model. If a module around "
        "the model does make this rank's share, set the group on the model inside it. Under the "
        "trainers' switch, make the loss in the forward of a subclass."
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


def _note(loss: Tensor) -> None:
    edge = None if torch.compiler.is_compiling() else edge_of(loss)
    note_loss(Noted(loss, _state(loss), loss.detach().clone(), edge))


def _is_intact(noted: Noted) -> bool:
    """A compiled graph shows no change in place, so there the device compares, and stops."""
    state = _state(noted.loss)
    if state is not None and noted.state is not None:
        return state == noted.state
    loss, value = noted.loss.detach(), noted.value
    torch._assert_async(~((loss < value) | (loss > value)), _IN_PLACE)  # A NaN passes.
    return True


def checked_loss(function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    _check_loss_arguments(kwargs)
    loss = function(*args, **kwargs)
    _note(loss)
    return loss


def _loss_in(output: Any) -> Any:
    """A model may also make a loss from `input_ids`, or from targets under another name."""
    if isinstance(output, Mapping):
        return output.get("loss")
    first = output[0] if isinstance(output, tuple | list) and output else output
    first = getattr(output, "loss", first)
    is_loss = isinstance(first, Tensor) and first.is_floating_point() and first.dim() == 0
    return first if is_loss else None


def _is_share(loss: Tensor, noted: list[Noted], is_wrapper: bool) -> bool:
    """Whether it is a noted loss, or a weighted sum of such, as `loss * cp_size` is."""
    same = [x for x in noted if x.loss is loss]
    if same and _is_intact(same[-1]):
        return True
    if torch.compiler.is_compiling() or not noted:
        return False
    last = noted[-1]
    is_intact = last.loss is not loss and _is_intact(last)
    if is_intact and loss.data_ptr() == last.loss.data_ptr():  # Backward hooks make such a view.
        return True
    if not defers_routers():  # A router loss that is added later would miss the weight.
        if loss.requires_grad:
            return is_weighted_sum(edge_of(loss), {x.edge or edge_of(x.loss) for x in noted})
        if is_wrapper:  # Without a graph a factor cannot be told from a term, and nothing trains.
            return True
    return is_intact and torch.allclose(loss, last.loss.to(loss), 0, 0, equal_nan=True)


def check_changes(model: Any, noted: list[Noted], output: Any, is_wrapper: bool = False) -> None:
    """For what ran after a loss was noted, such as hooks. FSDP's may cast it."""
    if not noted or (loss := _loss_in(output)) is None:
        return
    if not _is_share(loss, noted, is_wrapper):
        what = "changes the result of its loss_function, in its forward or in a hook"
        raise _own_loss(model, f"{what}, as by adding a term from one shard")
    _note(loss)


def _refuse_gradient(error: str, gradient: Tensor | None) -> None:
    if gradient is not None:
        raise NotImplementedError(error)


def _guard_other_scalars(model: Any, noted: list[Noted], output: Any) -> None:
    """Any of them may be a loss, as in `(logits, loss)`, or only be logged. The backward tells."""
    if not torch.is_grad_enabled():
        return
    loss, results = _loss_in(output), [x for x in tensors_in(output) if x.requires_grad]
    scalars = [x for x in results if x.numel() == 1 and x.dim() < 2 and x is not loss]
    scalars = [x for x in scalars if not _is_share(x, noted, is_wrapper=False)]
    if scalars and not torch.compiler.is_compiling():
        # A learned temperature gets a gradient through the logits, and is no loss.
        others = [x for x in results if not any(x is scalar for scalar in scalars)]
        factors = set(edges_behind(others, is_end=lambda _: False))
        scalars = [x for x in scalars if not x.is_leaf and edge_of(x) not in factors]
    for x in scalars:
        x.register_hook(partial(_refuse_gradient, str(_own_loss(model, _OWN))))


def check_returned_loss(
    model: Any, given: Mapping[str, Any], noted: list[Noted], output: Any, is_wrapper: bool = False
) -> None:
    """A head or a wrapper may return no loss but one that is made of results of `checked_loss`."""
    loss = _loss_in(output)
    if given.get("fused_lm_head") and given.get("shift_labels") is not None:
        if loss is not None:  # TRL's head reads them itself.
            _note(loss)
        return
    if loss is not None and not noted:
        raise _own_loss(model, _OWN)
    check_changes(model, noted, output, is_wrapper)
    _guard_other_scalars(model, noted, output)
