"""Every change that the switch makes to Megatron. Each one is undone by closing an ExitStack.

The constructors of the stock classes are patched, and not the specs that name them. Builders
derive, copy and overwrite specs up to the last moment, and some models assert that a spec holds
TE's class, but every route ends in one of these constructors.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.nn.modules import module as torch_hooks

from te_cp_attention.adapters import megatron as adapter
from te_cp_attention.config import Config
from te_cp_attention.integrations.imports import after_import
from te_cp_attention.integrations.megatron import sparse
from te_cp_attention.integrations.megatron.core_attention import CoreAttention
from te_cp_attention.integrations.megatron.layouts.patching import impose
from te_cp_attention.integrations.megatron.mixers import become_served
from te_cp_attention.integrations.megatron.specs import stock_classes
from te_cp_attention.integrations.megatron.steps.schedules import follow_steps
from te_cp_attention.layout import ZIGZAG, slicers_top_k


def patch_megatron(settings: Config, undo: ExitStack) -> None:
    from megatron.core.transformer.transformer_layer import TransformerLayer

    # This hook comes first, since the layout's own refuses what is not served by then.
    serve = functools.partial(sparse.serve, settings)
    undo.callback(torch_hooks.register_module_module_registration_hook(serve).remove)
    undo.callback(slicers_top_k.clear)
    impose(settings.layout or ZIGZAG, undo)
    follow_steps(settings, undo)
    for stock in stock_classes():
        if isinstance(stock, type):  # not the placeholder for an absent TE
            _wrap(stock, "__init__", functools.partial(_become_ours, stock, settings), undo)
    _wrap(TransformerLayer, "__init__", _allow_a_list_of_cp_comm_types, undo)
    if adapter.is_known_release():
        for owner, name in adapter.head_checks():
            _wrap(owner, name, adapter.without_head_limit, undo)
        for module in adapter.SERVED:  # They import kernels that only a hybrid model needs.
            after_import(module, functools.partial(_patch_mixers, module, settings, undo), undo)


def _patch_mixers(module: str, settings: Config, undo: ExitStack) -> None:
    if module == adapter.DELTA_RULES:
        adapter.find_moved_kernels()
    for name in adapter.SERVED[module]:
        stock, ours = getattr(sys.modules[module], name), adapter.subclass_of(module, name)
        _wrap(stock, "__init__", functools.partial(become_served, stock, ours, settings), undo)


def _wrap(owner: Any, name: str, wrapper: Callable[..., None], undo: ExitStack) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(instance: Any, *args: Any, **kwargs: Any) -> None:
        wrapper(original, instance, *args, **kwargs)

    setattr(owner, name, wrapped)
    undo.callback(setattr, owner, name, original)


def _become_ours(
    stock: Any, settings: Config, original: Any, module: Any, /, *args: Any, **kwargs: Any
) -> None:
    if type(module) is not stock:  # a model's subclass may compute something else
        original(module, *args, **kwargs)
        return
    # Positions differ between the stock classes and ours, but names do not.
    _, *names = inspect.signature(original).parameters
    by_name = dict(zip(names[: len(args)], args, strict=True))
    # The instance is still empty. Patching __new__ instead could not be undone in CPython.
    object.__setattr__(module, "__class__", CoreAttention)
    CoreAttention.__init__(module, **by_name, **kwargs, settings=settings)
    module.replaces = stock.__name__


class _ListReadFromOne(list[str]):
    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(min(index, len(self) - 1) if isinstance(index, int) else index)


def _allow_a_list_of_cp_comm_types(
    original: Any, layer: Any, /, config: Any, *args: Any, **kwargs: Any
) -> None:
    """megatron-core 0.12 to 0.16 index the list from 1, and raise IndexError on the last layer.

    It is enough to get past that, since CoreAttention looks up its own entry.
    """
    types = config.cp_comm_type
    if isinstance(types, list):
        config.cp_comm_type = _ListReadFromOne(types)
    try:
        original(layer, config, *args, **kwargs)
    finally:
        config.cp_comm_type = types
