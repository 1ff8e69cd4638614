"""Every model that a trainer's step calls: the one that it is given, `model` and `ref_model`.

They take whole batches only for a step, so that callbacks and the rest of the script meet plain
models.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist

from ....adapters import trl
from ....config import Config
from ...errors import SwitchError
from . import checks, sharing
from .calls import WholeBatchModel
from .gradients import GradientWatch
from .swap import head_of, swap_attention


class _StandIn:
    """Passes for a trainer's model, of which TRL asks whether it is PEFT's, but takes its calls."""

    def __init__(self, model: Any, whole: WholeBatchModel) -> None:
        vars(self).update(_model=model, _whole=whole)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._model)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._whole, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._model, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._whole(*args, **kwargs)


@dataclass(eq=False)
class StepModels:
    trainer: Any
    settings: Config
    running: list[WholeBatchModel] = field(default_factory=list)
    references: WeakSet[Any] = field(default_factory=WeakSet)  # that have our attention
    noiseless: WeakSet[Any] = field(default_factory=WeakSet)

    @property
    def group(self) -> dist.ProcessGroup | None:
        if checks.cp_size_of(self.trainer) == 1:
            return None
        return self.trainer.accelerator.torch_device_mesh["cp"].get_group()

    def _others(self) -> dict[str, Any]:
        """The attributes that a stock `Trainer` or `SFTTrainer` would never call."""
        is_preference = trl.kind_of(self.trainer) in trl.PREFERENCE
        if not is_preference and checks.own_loss_of(self.trainer) is None:
            return {}
        others = {"model": self.trainer.model}
        if isinstance(reference := getattr(self.trainer, "ref_model", None), torch.nn.Module):
            if reference not in self.references:
                swap_attention(self.trainer, reference, self.settings, is_reference=True)
                self.references.add(reference)
            others["ref_model"] = reference
        return others

    def refuse_noise(self) -> None:
        """Before a training step, with the model in the mode for one."""
        model = self.trainer.model
        if self.settings.share_prefixes and model not in self.noiseless:
            if reasons := list(sharing.objections_in_training(head_of(model.train()))):
                raise sharing.cannot_share(reasons)
            self.noiseless.add(model)

    @contextmanager
    def taking_whole_batches(self, model: Any, wants_logits: bool) -> Iterator[WholeBatchModel]:
        others, group = self._others(), self.group
        options = group, self.settings.layout, wants_logits, bool(self.settings.share_prefixes)
        watch = GradientWatch(group)
        with ExitStack() as undo:
            wholes = {
                x: WholeBatchModel(x, *options, watch)
                for x in dict.fromkeys([model, *others.values()])
            }
            for whole in wholes.values():
                undo.callback(whole.release)
            for name, other in others.items():
                setattr(self.trainer, name, _StandIn(other, wholes[other]))
                undo.callback(setattr, self.trainer, name, other)
            undo.callback(setattr, self, "running", self.running)
            self.running = list(wholes.values())
            yield wholes[model]

    def check_own_loss(self) -> None:
        """One that was not written for the switch may count CP ranks as replicas, unseen."""
        own = checks.own_loss_of(self.trainer)
        if own is None or not self.running or any(x.has_given_log_probs for x in self.running):
            return
        if self.group is not None or trl.kind_of(self.trainer) not in trl.PREFERENCE:
            needing = "share_prefixes" if self.group is None else "context parallelism"
            raise SwitchError(
                f"{own}, and did not call token_log_probs on the trainer's model, as a loss of "
                f"your own must with {needing}. Import it from "
                "te_cp_attention.integrations.transformers, or use the stock method."
            )
