"""Put CoreAttention into the `core_attention` slots of a Megatron spec."""

import copy
import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from te_cp_attention.config import Config, ConfigSource, load_config
from te_cp_attention.integrations.megatron.core_attention import CoreAttention
from te_cp_attention.integrations.megatron.inventory import announce
from te_cp_attention.integrations.megatron.layouts.patching import guard_whole_row_slicer
from te_cp_attention.integrations.megatron.other_attention import refuse_patched

Spec = TypeVar("Spec")


def layer_spec(spec: Spec, config: ConfigSource | None = None) -> Spec:
    """A copy of a layer, block, MTP or hybrid-stack spec that builds our attention.

    `config` is anything that `load_config` takes. With `enabled: false`, `spec` itself is
    returned. Only TE's and Megatron's own attention are replaced: a model's subclass may compute
    something else, so it is kept, and named in a warning. Replacing nothing is an error.
    """
    settings = Config() if config is None else load_config(config)
    # A pipeline stage may hold only the embedding or the loss.
    if not settings.enabled or getattr(spec, "layer_specs", None) == []:
        return spec
    from megatron.core.transformer.spec_utils import ModuleSpec

    guard_whole_row_slicer()
    replaceable = [*stock_classes(), CoreAttention]
    swapped: list[str] = []
    kept: list[str] = []

    def swap(slot: Any) -> Any:
        module, params = _module_and_params(slot)
        name = getattr(module, "__name__", repr(module))
        if not any(module is stock for stock in replaceable):
            kept.append(name)
            return slot
        if module is not CoreAttention:
            refuse_patched(module)
        swapped.append(name)
        # MLA builds its slot with build_module, which takes no functools.partial.
        return ModuleSpec(module=CoreAttention, params={**params, "settings": settings})

    result = _map_slots(spec, swap)
    if not swapped:
        found = f"only {_listed(kept)}" if kept else "no core_attention slot"
        raise ValueError(
            f"cp_attention is enabled, but nothing was swapped: the {type(spec).__name__} given "
            f"to layer_spec has {found}. Pass a spec that uses TEDotProductAttention or "
            "Megatron's DotProductAttention, or set cp_attention.enabled to false."
        )
    if not dist.is_initialized() or dist.get_rank() == 0:
        given = ", ".join(f"{k}={v}" for k, v in vars(settings).items() if v is not None)
        announce(f"CoreAttention replaces {_listed(swapped)} in {len(swapped)} slot(s): {given}")
        if kept:
            message = f"{len(kept)} slot(s) keep their own attention: {_listed(kept)}"
            announce(message, logging.WARNING)
    return result


def _listed(names: list[str]) -> str:
    return ", ".join(sorted(set(names)))


def stock_classes() -> list[Any]:
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    try:
        from megatron.core.extensions.transformer_engine import TEDotProductAttention
    except ImportError:  # Without TE, older releases raise; newer ones give a placeholder.
        return [DotProductAttention]
    return [DotProductAttention, TEDotProductAttention]


def _module_and_params(slot: Any) -> tuple[Any, dict[str, Any]]:
    from megatron.core.transformer.spec_utils import ModuleSpec, import_module

    if isinstance(slot, ModuleSpec):
        is_path = isinstance(slot.module, tuple)
        return import_module(slot.module) if is_path else slot.module, slot.params
    if isinstance(slot, functools.partial) and not slot.args:
        return slot.func, slot.keywords
    return slot, {}


def _map_slots(node: Any, swap: Callable[[Any], Any]) -> Any:
    """Apply `swap` to every slot below `node`, copying only the containers that lead to a change.

    Spec classes differ between releases and model families, so this follows their shape, not
    their names.
    """
    if isinstance(node, functools.partial):
        keywords = _map_slots(node.keywords, swap)
        unchanged = keywords is node.keywords
        return node if unchanged else functools.partial(node.func, *node.args, **keywords)
    children: dict[Any, Any]
    if type(node) in (list, tuple):
        children = dict(enumerate(node))
    elif type(node) is dict:
        children = node
    elif dataclasses.is_dataclass(node) and not isinstance(node, type):
        children = vars(node)
    else:
        return node
    mapped = {
        key: swap(child) if key == "core_attention" and child else _map_slots(child, swap)
        for key, child in children.items()
    }
    if all(mapped[key] is child for key, child in children.items()):
        return node
    if type(node) in (list, tuple):
        return type(node)(mapped.values())
    if type(node) is dict:
        return mapped
    clone = _holding(type(node), vars(node)) if "core_attention" in mapped else copy.copy(node)
    vars(clone).update(mapped)
    return clone


class _HoldsOurSlot:
    """For `attention_backend: local`, model builders write the local class into any spec's slot.

    Ours stays, and follows that setting by itself.
    """

    plain: type  # Megatron's class of submodules

    def __setattr__(self, name: str, value: Any) -> None:
        is_ours = getattr(vars(self).get(name), "module", None) is CoreAttention
        if not (is_ours and value is stock_classes()[0]):
            super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _holding, (self.plain, vars(self))


@functools.cache
def _holding_class(plain: type) -> type:
    """Under the plain class's name, by which a saved run config finds it."""
    names = {"plain": plain, "__module__": plain.__module__, "__qualname__": plain.__qualname__}
    return type(plain.__name__, (_HoldsOurSlot, plain), names)


def _holding(kind: Any, fields: dict[str, Any]) -> Any:
    holder: Any = object.__new__(_holding_class(getattr(kind, "plain", kind)))
    vars(holder).update(fields)
    return holder
