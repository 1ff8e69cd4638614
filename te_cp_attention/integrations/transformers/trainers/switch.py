"""Take over every trainer that is built from now on, and prove it."""

import atexit
import multiprocessing
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any

from ....config import Config, ConfigError, ConfigSource, load_config
from ...megatron.imports import after_import
from ...megatron.switch import FAILURE_STATUS
from ..registration import register
from . import admission, steps
from .replicas import Replica
from .swap import swap_attention

NO_TRAINER = "no Trainer of transformers or TRL was built"


@dataclass(eq=False)
class _Switch:
    settings: Config
    undo: ExitStack = field(default_factory=ExitStack)
    has_swapped: bool = False


_active: _Switch | None = None


def enable(config: ConfigSource) -> Config:
    """Run the trainers that this process builds from now on with our attention.

    `config` is anything that `load_config` takes; the settings are returned. Rank 0 logs what was
    swapped, and a process that ends without having built a trainer exits with status 2. With
    `enabled: false` nothing happens.
    """
    settings = load_config(config)
    if settings.enabled:
        admission.check_libraries()
    watch(settings)
    return settings


def watch(settings: Config) -> None:
    """`enable`, for a script that may never use transformers, or only an old one's tokenizers."""
    global _active
    if _active is not None and _active.settings != settings:
        raise ConfigError(
            f"cp_attention is already on with {_active.settings}, and cannot also be {settings}. "
            "Give the block in one place, or call disable() first."
        )
    if _active is not None or not settings.enabled:
        return
    _active = switch = _Switch(settings)
    after_import("transformers.trainer", partial(_patch_transformers, switch), switch.undo)
    after_import(admission.SFT_MODULE, partial(_patch_trl, switch), switch.undo)
    atexit.register(_at_exit)
    switch.undo.callback(atexit.unregister, _at_exit)


def disable() -> None:
    """Undo `enable`. Trainers and models that were built in between stay as they are."""
    global _active
    if _active is not None:
        _active.undo.close()
    _active = None


def has_swapped() -> bool:
    return _active is not None and _active.has_swapped


def _at_exit() -> None:
    # An uncaught exception has the last word, and a data loader's worker builds no trainer.
    if has_swapped() or hasattr(sys, "last_value") or multiprocessing.parent_process():
        return
    sys.stdout.flush()
    print(
        f"te-cp-attention: cp_attention is enabled, but {NO_TRAINER} afterwards. Call enable "
        "before building it. For a training loop of your own, call register instead.",
        file=sys.stderr,
        flush=True,
    )
    os._exit(FAILURE_STATUS)  # the only way for an exit handler to set the status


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
    if admission.has_recent_transformers():
        register(switch.settings)  # The script may ask for "te_cp" itself.


def _patch_trl(switch: _Switch) -> None:
    _wrap_constructor(sys.modules[admission.SFT_MODULE].SFTTrainer, _build_sft, switch.undo)


def _build_trainer(switch: _Switch, trainer: Any, construct: Callable[[], None]) -> None:
    admission.check_libraries()
    from accelerate.state import AcceleratorState

    with ExitStack() as undo:
        _extend_fsdp_to_cpus(AcceleratorState, undo)
        construct()
    admission.check_trainer(trainer)
    swap_attention(trainer, trainer.model, switch.settings)
    steps.take_over(trainer, switch.settings)
    switch.has_swapped = True
    if admission.cp_size_of(trainer) > 1 and admission.is_sft(trainer):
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
