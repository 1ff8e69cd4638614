"""What shows in no argument of ours, but only in who is calling."""

import inspect
from collections.abc import Iterator
from itertools import pairwise
from types import FrameType
from typing import Any

from torch import Tensor
from torch.nn import Module

from ...adapters.transformers import MARKERS
from .forwards import group_of


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def unseen_head_arguments() -> dict[str, Any]:
    """Those of a head's `forward` that replaced our guard, as TRL's does, and was called directly.

    Only the decoder's call then reaches us, and the labels do not.
    """
    for frame in _frames():
        if "labels" in frame.f_code.co_varnames:
            _, _, keywords, values = inspect.getargvalues(frame)
            if isinstance(head := values.get("self"), Module) and group_of(head) is not None:
                return {**values.get(keywords or "", {}), **values}
    return {}


def _forwards() -> Iterator[tuple[Module, dict[str, Any]]]:
    """Each module whose `forward` is running, from the inside out, and its variables."""
    for frame in _frames():
        if frame.f_globals.get("__name__") == f"{__package__}.trainers.seams":
            return  # Those outside a trainer's seam run on whole rows.
        if frame.f_code.co_name == "forward" and isinstance(frame.f_locals.get("self"), Module):
            yield frame.f_locals["self"], frame.f_locals


def unseen_masks() -> list[Tensor]:
    """The 2-D masks of models whose `forward` was called directly. They may number documents."""
    from transformers import PreTrainedModel

    masks = (x.get("attention_mask") for m, x in _forwards() if isinstance(m, PreTrainedModel))
    return [mask for mask in masks if isinstance(mask, Tensor) and mask.dim() == 2]


def unseen_markers() -> dict[str, Any]:
    """Those that such models were given, by name or beside the arguments that they name."""
    from transformers import PreTrainedModel

    calls = [{**x, **x.get("kwargs", {})} for m, x in _forwards() if isinstance(m, PreTrainedModel)]
    names = "position_ids", *MARKERS
    return {name: x[name] for x in calls for name in names if x.get(name) is not None}


def unseen_wrapper_labels(model: Module, shape: tuple[int, int]) -> Tensor | None:
    """A shard of labels that a module around `model` was given, without `shift_labels`."""
    for wrapper, values in _forwards():
        labels = values.get("labels")
        if isinstance(labels, Tensor) and labels.shape == shape and model in wrapper.modules():
            keywords = [x for x in values.values() if type(x) is dict]
            has_shifted = any(x.get("shift_labels") is not None for x in (values, *keywords))
            return None if has_shifted else labels
    return None


def refuse_stock_evaluation() -> None:
    """`Trainer` and TRL's trainers evaluate as if each rank had rows of its own, not a shard."""
    for frame, caller in pairwise(_frames()):
        name = frame.f_code.co_name
        if name not in ("compute_loss", "prediction_step"):
            continue
        if not frame.f_globals["__name__"].startswith(("transformers.", "trl.")):
            return  # An override may gather and reduce.
        if name == "prediction_step" and caller.f_code.co_name == "evaluation_loop":
            _check_step(frame.f_locals["self"], frame.f_locals["prediction_loss_only"])


def _check_step(trainer: Any, loss_only: bool) -> None:
    if not loss_only:
        what, fix = "take one shard's logits for whole rows", "prediction_loss_only=True"
    elif trainer.accelerator.gradient_state.remainder > 0:
        what, fix = "drop some ranks' share of a short last batch", "dataloader_drop_last=True"
    else:
        return
    raise NotImplementedError(
        f"Under context parallelism the trainer's prediction_step would {what}. Set {fix}, or "
        "override prediction_step to gather the logits and reduce the loss over the CP group."
    )
