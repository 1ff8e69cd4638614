"""Who deals a trainer's steps, and what would train differently once they are dealt.

Batches stay whole. So a step's loss keeps its terms, provided that each depends only on its own
batch and on a count that all replicas share. A mean over each batch is such a term too.
"""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.nn.modules.batchnorm import _BatchNorm

from ....adapters import trl
from ...dealer import KEY, Dealer
from ...errors import SwitchError
from ...megatron.inventory import announce
from ..heads import has_stock_loss
from ..objections import decoder_of, ropes_by_length
from ..registration import OWN_LOOP
from .checks import cp_size_of, objections_in_class
from .swap import head_of

# An override of one of these might read, count or combine batches where we cannot see it.
_TRAINING = (
    *("_inner_training_loop", "_run_epoch", "get_batch_samples", "_get_num_items_in_batch"),
    *("training_step", "compute_loss"),
)
_UNKNOWN = "may depend on the batches before or beside its own"


def _replicas_of(trainer: Any) -> int:
    return trainer.accelerator.num_processes // cp_size_of(trainer)


def _objections_in_options(trainer: Any) -> Iterator[str]:
    divides_by_count = trainer.model_accepts_loss_kwargs and _replicas_of(trainer) > 1
    if divides_by_count and not trainer.args.average_tokens_across_devices:
        yield (
            "average_tokens_across_devices=False divides a batch's loss by the targets of its "
            "replica, and not of the whole step. Set it to True"
        )
    if trainer.compute_loss_func is not None:
        yield f"compute_loss_func {_UNKNOWN}. Leave it out"
    if (tp_size := trainer.get_tp_size()) > 1:
        yield f"tp_size={tp_size} is not supported. Set it to 1"
    if getattr(trainer, "is_distributed_loading_by_transformers", False):
        yield "its model was sharded as it loaded, in its own groups. Leave distributed_config out"


def _objections_in_model(model: Any) -> Iterator[str]:
    head = head_of(model)
    if not has_stock_loss(head, model):
        yield (
            f"{type(model).__name__} has a forward or a loss_function from outside transformers, "
            f"which {_UNKNOWN}. Use a stock model"
        )
    if any(rope["rope_type"] == "dynamic" for rope in ropes_by_length(decoder_of(head).config)):
        yield "rope_type='dynamic' keeps the scale of an earlier, longer batch. Use another"
    if norms := [name for name, x in model.named_modules() if isinstance(x, _BatchNorm)]:
        yield f"{norms[0]} is a batch norm, whose statistics follow the order of the batches"


def refuse_to_deal(trainer: Any) -> None:
    objections = [
        *objections_in_class(type(trainer), (trl.SFT,), _TRAINING, "Use the stock methods"),
        *_objections_in_options(trainer),
        *_objections_in_model(trainer.model),
    ]
    if objections:
        raise SwitchError(
            f"cp_attention.{KEY} is true, but the steps of {type(trainer).__name__} cannot be "
            f"dealt: {'. Also, '.join(objections)}. Or remove that key. {OWN_LOOP}"
        )


def dealer_of(trainer: Any) -> Dealer:
    """All ranks call this together.

    accelerate gives neighbouring ranks one batch. Each trades it with the ranks of its own place in
    the other CP groups, and all find the same deal from the same batches.
    """
    peers, size = None, cp_size_of(trainer)
    if _replicas_of(trainer) > 1:
        places = [list(range(place, dist.get_world_size(), size)) for place in range(size)]
        timeout = timedelta(seconds=trainer.args.ddp_timeout)
        peers, _ = dist.new_subgroups_by_enumeration(places, timeout, backend="gloo")
    return Dealer(peers, say=announce if trainer.accelerator.is_main_process else None)
