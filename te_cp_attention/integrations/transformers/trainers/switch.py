"""Take over every trainer that is built from now on, and prove it."""

import gc
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any
from weakref import WeakSet

from torch.optim.optimizer import register_optimizer_step_pre_hook

from ....adapters import trl
from ....config import Config, ConfigSource, load_config
from ... import workers
from ...errors import SwitchError
from ...imports import after_import
from ..registration import OWN_LOOP, install
from . import checks, steps
from .references import fill_reference_models
from .replicas import Replica
from .swap import swap_attention

NO_TRAINER = "no Trainer of transformers or TRL was built"
_BUILD_A_TRAINER = (
    "Turn the switch on before building the trainer. For a training loop of your own, call "
    "register in place of run or enable."
)


@dataclass(eq=False)
class _Switch:
    handover: workers.Handover
    undo: ExitStack = field(default_factory=ExitStack)
    until_a_trainer: ExitStack = field(default_factory=ExitStack)
    has_swapped: bool = False


_active: _Switch | None = None


def enable(config: ConfigSource) -> Config:
    """Give our attention to the trainers built from now on, here and in this process's children.

    `config` is anything that `load_config` takes; the settings are returned. Rank 0 logs what was
    swapped. Training a model of transformers before any trainer was built raises SwitchError, and
    a job that ends without one exits with status 2. With `enabled: false` nothing happens.
    """
    settings = load_config(config)
    if settings.enabled:
        checks.check_libraries()
    watch(settings)
    return settings


def watch(settings: Config) -> None:
    """`enable`, for a script that may never use transformers, or only an old one's tokenizers."""
    global _active
    workers.refuse_other_settings(workers.TRAINERS, settings)
    if _active is not None or not settings.enabled:
        return
    _active = switch = _Switch(workers.hand_down(workers.TRAINERS, settings, _require_a_trainer))
    switch.undo.enter_context(switch.until_a_trainer)
    after_import("transformers.modeling_utils", partial(_watch_optimizers, switch), switch.undo)
    after_import("transformers.trainer", partial(_patch_transformers, switch), switch.undo)
    after_import(trl.module_of(trl.SFT), partial(_patch_trl, switch), switch.undo)


def enable_as_inherited() -> None:
    if (settings := workers.inherited(workers.TRAINERS)) is not None:
        watch(settings)


def disable() -> None:
    """Undo `enable`. Trainers and models that were built in between stay as they are."""
    global _active
    if _active is not None:
        _active.undo.close()
    _active = None
    workers.stop_handing_down(workers.TRAINERS)


def has_swapped() -> bool:
    return _active is not None and _active.has_swapped


def _require_a_trainer() -> None:
    # Of the launcher's children only some are meant to build one: a data loader's worker is not.
    if _active is not None and _active.handover.is_launcher() and not _active.handover.is_used():
        raise SwitchError(
            f"cp_attention is enabled, but {NO_TRAINER} afterwards, in this process or in one "
            f"that it started on this host. {_BUILD_A_TRAINER}"
        )


def _watch_optimizers(switch: _Switch) -> None:
    """A first step on a model of transformers shows that the job would train without a trainer."""
    seen: WeakSet[Any] = WeakSet()

    def before_step(optimizer: Any, *_: Any) -> None:
        if optimizer in seen:
            return
        is_awaited = switch.has_swapped or not switch.handover.is_used()
        if is_awaited and (model := _model_trained_by(optimizer)) is not None:
            step = f"{type(optimizer).__name__} is about to train {type(model).__name__}"
            if switch.handover.settings.balance_microbatches:
                raise SwitchError(
                    f"cp_attention.balance_microbatches is true, but {step} outside the train() "
                    f"of a trainer that was built with the switch on. Remove that key. {OWN_LOOP}"
                )
            raise SwitchError(
                f"cp_attention is enabled, but {step}, and {NO_TRAINER} with the switch on. "
                f"{_BUILD_A_TRAINER}"
            )
        seen.add(optimizer)

    switch.until_a_trainer.callback(register_optimizer_step_pre_hook(before_step).remove)


def _model_trained_by(optimizer: Any) -> Any:
    """The model may be older than the switch, so only the garbage collector knows of it."""
    base = sys.modules["transformers.modeling_utils"].PreTrainedModel
    trained = {id(each) for group in optimizer.param_groups for each in group["params"]}
    models = (each for each in gc.get_objects() if base in type(each).__mro__)
    built = (model for model in models if "_parameters" in vars(model))
    return next((x for x in built if not trained.isdisjoint(map(id, x.parameters()))), None)


def _wrap_constructor(owner: Any, wrapper: Callable[..., None], undo: ExitStack) -> None:
    plain = owner.__init__

    @wraps(plain)
    def construct(instance: Any, /, *args: Any, **kwargs: Any) -> None:
        wrapper(instance, partial(plain, instance, *args, **kwargs))

    owner.__init__ = construct
    undo.callback(setattr, owner, "__init__", plain)


def _patch_transformers(switch: _Switch) -> None:
    trainer = sys.modules["transformers.trainer"].Trainer
    _wrap_constructor(trainer, partial(_build_trainer, switch), switch.undo)
    if checks.has_recent_transformers():
        install(switch.handover.settings)  # The script may ask for "te_cp" itself.


def _patch_trl(switch: _Switch) -> None:
    _wrap_constructor(sys.modules[trl.module_of(trl.SFT)].SFTTrainer, _build_sft, switch.undo)


def _build_trainer(switch: _Switch, trainer: Any, construct: Callable[[], None]) -> None:
    checks.check_libraries()
    from accelerate.state import AcceleratorState

    with ExitStack() as undo:
        _extend_fsdp_to_cpus(AcceleratorState, undo)
        construct()
    checks.check_trainer(trainer, switch.handover.settings)
    swap_attention(trainer, trainer.model, switch.handover.settings)
    steps.take_over(trainer, switch.handover.settings, switch.until_a_trainer.close)
    switch.has_swapped = True
    switch.handover.mark_used()
    if not switch.handover.settings.balance_microbatches:  # That key also needs it to train.
        switch.until_a_trainer.close()
    kind = trl.kind_of(trainer) if checks.cp_size_of(trainer) > 1 else None
    if kind in trl.WITH_REFERENCE:
        fill_reference_models(kind, switch.undo)
    if kind == trl.SFT:
        # The rest of its constructor refuses packing if it sees CP, which for torch's is right.
        trainer.accelerator = Replica(trainer.accelerator)


def _build_sft(trainer: Any, construct: Callable[[], None]) -> None:
    construct()
    if isinstance(trainer.accelerator, Replica):
        trainer.accelerator = trainer.accelerator.of_process


def _extend_fsdp_to_cpus(state_class: Any, undo: ExitStack) -> None:
    """accelerate 1.16 drops the FSDP plugin on CPU ranks, and then refuses CP for lack of it."""
    from accelerate import DistributedType, PartialState

    plain = state_class.__init__

    @wraps(plain)
    def construct(state: Any, /, *args: Any, fsdp_plugin: Any = None, **kwargs: Any) -> None:
        plain(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        wants_cp = getattr(kwargs.get("parallelism_config"), "cp_enabled", False)
        if wants_cp and fsdp_plugin and state.distributed_type == DistributedType.MULTI_CPU:
            if state.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(state.mixed_precision)
            state.fsdp_plugin = fsdp_plugin
            state.distributed_type = PartialState().distributed_type = DistributedType.FSDP

    state_class.__init__ = construct
    undo.callback(setattr, state_class, "__init__", plain)
