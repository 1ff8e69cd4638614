"""Give every rank the weights of the model that DPO and KTO compare with.

Under `cpu_ram_efficient_loading`, which TRL's own FSDP2 recipe sets, only a host's first rank loads
weights, and the others hold zeros. accelerate fills the trained model in as training starts. TRL
1.20 shards the reference model as it is, and precomputes before training.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from ....adapters import trl


@torch.no_grad()
def _take_first_ranks_weights(model: Any, accelerator: Any) -> None:
    if accelerator.state.fsdp_plugin.cpu_ram_efficient_loading:
        for x in model.state_dict().values():
            moved = x.to(accelerator.device)
            dist.broadcast(moved, 0)
            x.copy_(moved)


def _is_sharded(model: Any) -> bool:
    from torch.distributed.fsdp import FSDPModule

    return any(isinstance(x, FSDPModule) for x in model.modules())


def _filled_and_sharded(plain: Callable[..., Any], model: Any, accelerator: Any) -> Any:
    if accelerator.is_fsdp2 and not _is_sharded(model):
        _take_first_ranks_weights(model, accelerator)
    return plain(model, accelerator)


def fill_reference_models(kind: str, undo: ExitStack) -> None:
    """For the rest of the running constructor, and later ones."""
    module = sys.modules[trl.module_of(kind)]
    plain = getattr(module, trl.SHARD_REFERENCE)
    if getattr(plain, "func", None) is not _filled_and_sharded:
        setattr(module, trl.SHARD_REFERENCE, partial(_filled_and_sharded, plain))
        undo.callback(setattr, module, trl.SHARD_REFERENCE, plain)


def prepare_to_precompute(trainer: Any) -> None:
    """With LoRA the trained model is the reference, and FSDP has not yet put it on its device."""
    if trainer.ref_model is None and not _is_sharded(trainer.model):
        _take_first_ranks_weights(trainer.model.to(trainer.accelerator.device), trainer.accelerator)
