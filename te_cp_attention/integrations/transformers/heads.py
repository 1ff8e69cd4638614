"""Whose code runs around a decoder: that of transformers, which is known, or anyone else's."""

import inspect
from typing import Any

from torch.nn import Module

from ...adapters.transformers import PLAIN_WRAPPERS


def _is_stock(function: Any) -> bool:
    return getattr(function, "__module__", "").startswith("transformers.")


def has_stock_forward(model: Any) -> bool:
    return _is_stock(type(model).forward)


def wrappers_around(head: Module, model: Module) -> list[Module]:
    """The modules of `model` that hold `head`, and may do more than call it."""
    holders = [x for x in model.modules() if x is not head and head in x.modules()]
    return [
        x
        for x in holders
        if type(x).forward is not Module.forward  # A container, such as ModuleDict, has none.
        and not _defined_in(x).startswith(PLAIN_WRAPPERS)
    ]


def _defined_in(module: Module) -> str:
    """FSDP2 gives a module a new class, which has no `forward` of its own."""
    return next(x.__module__ for x in type(module).__mro__ if "forward" in vars(x))


def loss_function_of(head: Any) -> Any:
    """transformers warns when it falls back on its default, which a subclass may never call."""
    from transformers import PreTrainedModel
    from transformers.loss.loss_utils import LOSS_MAPPING

    is_inherited = type(head).loss_function is PreTrainedModel.loss_function
    if is_inherited and not hasattr(head, "_loss_function") and not getattr(head, "loss_type", ""):
        return LOSS_MAPPING["ForCausalLM"]
    return head.loss_function


def own_loss_of(head: Any) -> str:
    """Why the head would not make its loss from `shift_labels` and `num_items_in_batch`, or "".

    A `forward` from outside transformers may, so only its result can tell.
    """
    forward = inspect.unwrap(type(head).forward)
    if _is_stock(forward) and "loss_function" not in forward.__code__.co_names:
        return "computes a loss of its own, which ignores shift_labels and num_items_in_batch"
    takes = inspect.signature(loss_function_of(head)).parameters
    if missing := [x for x in ("shift_labels", "num_items_in_batch") if x not in takes]:
        return f"has a loss_function without the parameter {missing[0]}"
    return ""


def has_stock_loss(head: Any, model: Module) -> bool:
    """Whether only the code of transformers makes the loss of `model`."""
    is_stock = has_stock_forward(head) and _defined_in(head).startswith("transformers.")
    return is_stock and _is_stock(loss_function_of(head)) and not wrappers_around(head, model)


def is_known(head: Any, model: Module) -> bool:
    """Whether all of `model` outside its decoder treats each token alone, and its loss sums."""
    return has_stock_loss(head, model) and not own_loss_of(head)


def scores_each_token(head: Any) -> bool:
    """Whether it is the stock classifier, which applies `score` to all tokens and picks one."""
    from transformers.modeling_layers import GenericForSequenceClassification

    return type(head).forward is GenericForSequenceClassification.forward
