"""Swap the attention of every Megatron model that is built from now on, and prove it."""

import itertools
from contextlib import ExitStack
from typing import Any

from torch.nn import Module
from torch.nn.modules import module as torch_hooks

from te_cp_attention.adapters.megatron import is_mixer
from te_cp_attention.config import Config, ConfigSource, load_config
from te_cp_attention.integrations import workers
from te_cp_attention.integrations.errors import SwitchError
from te_cp_attention.integrations.imports import after_import
from te_cp_attention.integrations.megatron import other_attention, patches
from te_cp_attention.integrations.megatron.inventory import Inventory
from te_cp_attention.integrations.megatron.specs import stock_classes
from te_cp_attention.integrations.megatron.steps import progress

_serial_numbers = itertools.count()
_active: "_Switch | None" = None


def enable(config: ConfigSource) -> Config:
    """Turn the switch on, here and in the Python processes that this one starts.

    `config` is anything that `load_config` takes; the settings are returned. Call this before the
    model is built. The model's first forward logs what was swapped, or raises SwitchError if
    nothing was. A process that ends without having built a model exits with status 2.
    Under CP, the recurrent layers of megatron-core 0.21 run through `convolve` and `recur`.
    A `layout` other than zigzag also patches Megatron's slicers, RoPE and multi-token prediction,
    and what cannot follow it raises SwitchError. So does `balance_microbatches`, which deals each
    training step's batches. With `enabled: false` nothing happens.
    """
    global _active
    settings = load_config(config)
    workers.refuse_other_settings(workers.MEGATRON, settings)
    if settings.enabled and _active is None:
        _active = _Switch(settings)
        try:
            after_import("megatron.core", _active.attach, _active.undo)
        except SwitchError:
            disable()
            raise
    return settings


def enable_as_inherited() -> None:
    if (settings := workers.inherited(workers.MEGATRON)) is not None:
        enable(settings)


def disable() -> None:
    """Undo `enable`. Models that were built in between keep their attention.

    Those that need a `layout` to be imposed on Megatron refuse to run without it.
    """
    global _active
    if _active is not None:
        _active.undo.close()
    _active = None
    workers.stop_handing_down(workers.MEGATRON)


def is_on() -> bool:
    return _active is not None


def verify() -> None:
    """Log what was swapped so far, or raise SwitchError. Does nothing if the switch is off."""
    if _active is not None:
        _active.verify()


class _Switch:
    def __init__(self, settings: Config) -> None:
        self.undo = ExitStack()
        self.handover = workers.hand_down(workers.MEGATRON, settings, self.verify)
        self.inventory = Inventory(f"switch{next(_serial_numbers)}")
        self.forward_hook: Any = None
        self.has_run = False
        self.undo.callback(self._stop_awaiting_forward)

    def verify(self) -> None:
        if self.inventory.saw_model:
            self.inventory.require_a_swap(in_forward=False)
            self.inventory.report()
            if self.has_run and self.handover.settings.balance_microbatches:
                progress.require_a_step(is_training=False)
        # Of the launcher's children, only some are meant to build a model.
        elif self.handover.is_launcher() and not self.handover.is_used():
            raise SwitchError(
                "cp_attention is enabled, but no Megatron-Core model was built, in this process "
                "or in one that it started on this host. Turn the switch on in the process that "
                "builds the model, before it does, or set cp_attention.enabled to false."
            )

    def attach(self) -> None:
        from megatron.core.transformer.module import MegatronModule

        self.megatron_module, self.stock_classes = MegatronModule, stock_classes()
        patches.patch_megatron(self.handover.settings, self.undo)
        hook = torch_hooks.register_module_module_registration_hook(self._on_submodule)
        self.undo.callback(hook.remove)
        self._await_forward()

    def _on_submodule(self, owner: Module, name: str, child: Module | None) -> None:
        if isinstance(owner, self.megatron_module):
            self._note_model(owner)
        if name == "core_attention" and child is not None:
            self._note_slot(owner, child)
            self._await_forward()
        elif child is not None and is_mixer(child):
            self._note_mixer(child)
            self._await_forward()

    def _note_slot(self, owner: Module, slot: Module) -> None:
        for stock in self.stock_classes:
            if isinstance(stock, type) and stock.__name__ == getattr(slot, "replaces", None):
                other_attention.refuse_patched(stock)
        other_attention.guard_if_kept(slot)
        self.inventory.note_slot(owner, slot)

    def _note_mixer(self, mixer: Module) -> None:
        other_attention.guard_if_kept(mixer)
        self.inventory.note_mixer(mixer)

    def _note_model(self, module: Module) -> None:
        if not self.inventory.saw_model:
            self.handover.mark_used()
        self.inventory.note_model(getattr(module, "config", None))

    def _await_forward(self) -> None:
        """Only a forward shows that building is over: a rank may hold several chunks or towers."""
        if self.forward_hook is None:
            self.forward_hook = torch_hooks.register_module_forward_pre_hook(self._on_forward)

    def _stop_awaiting_forward(self) -> None:
        if self.forward_hook is not None:
            self.forward_hook.remove()
        self.forward_hook = None

    def _on_forward(self, module: Module, _inputs: object) -> None:
        parts = (part for part in module.modules() if isinstance(part, self.megatron_module))
        if (model := next(parts, None)) is not None:
            self._note_model(model)
            self.has_run = True
            for owner in module.modules():  # built too early, or unpickled from another process
                if isinstance(slot := getattr(owner, "core_attention", None), Module):
                    self._note_slot(owner, slot)
                if is_mixer(owner):
                    self._note_mixer(owner)
            self.inventory.require_a_swap(in_forward=True)
            self.inventory.report()
            self._stop_awaiting_forward()  # later steps pay nothing
