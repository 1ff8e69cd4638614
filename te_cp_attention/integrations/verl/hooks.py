"""Carry the block from a job's config to each engine, in whichever process that is built.

It travels as a field of the models' configs. So a worker that lacks this plugin fails on an unknown
key, and cannot train without it unnoticed.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

from te_cp_attention.adapters import verl as adapter
from te_cp_attention.config import ConfigError, load_config
from te_cp_attention.integrations import workers
from te_cp_attention.integrations.imports import after_import, rebind
from te_cp_attention.integrations.verl import engines, minibatches
from te_cp_attention.integrations.verl.objections import refuse_moved_hooks

BLOCK = "cp_attention"

_for_good = ExitStack()  # It is never closed, as verl has no way to unload a plugin.
# A job without a block must run on any release, so these are raised only once there is one.
_moved: list[str] = []
_has_block = False


@functools.cache
def install() -> None:
    hooks = {
        adapter.CONVERTER: _hook_converter,
        adapter.MODEL_CONFIG: lambda module: adapter.add_field(module.HFModelConfig, BLOCK),
        adapter.ENGINES: _hook_registry,
        adapter.TRAINER: _hook_trainer,
    }
    for name, hook in hooks.items():
        after_import(name, functools.partial(_apply, hook, name), _for_good)


def _apply(hook: Callable[[Any], None], name: str) -> None:
    try:
        hook(sys.modules[name])
    except AttributeError as error:
        _moved.append(str(error))
        if _has_block:
            refuse_moved_hooks(_moved)


def _hook_converter(module: Any) -> None:
    """Every trainer converts a part of the job's config before it starts a worker."""
    original = module.omega_conf_to_dataclass

    @functools.wraps(original)
    def convert(config: Any, *args: Any, **kwargs: Any) -> Any:
        if hasattr(config, "_get_root"):
            _give_to_every_model(config._get_root())
        return original(config, *args, **kwargs)

    validate = minibatches.warning_of_parted_groups(module.validate_config)
    rebind({original: convert, module.validate_config: validate})


def _hook_trainer(module: Any) -> None:
    trainer = module.PPOTrainer
    trainer._balance_batch = minibatches.sorting_by_group(trainer._balance_batch)


def _give_to_every_model(job: Any) -> None:
    """The actor and the critic may share a process, in which Megatron has one switch."""
    from omegaconf import DictConfig, OmegaConf, open_dict

    global _has_block
    places = "", "actor_rollout_ref", *adapter.MODEL_NODES
    found = {x: OmegaConf.select(job, x, throw_on_resolution_failure=False) for x in places}
    nodes = {place: node for place, node in found.items() if isinstance(node, DictConfig)}
    blocks = {f"{x}.{BLOCK}".lstrip("."): node[BLOCK] for x, node in nodes.items() if BLOCK in node}
    settings = {x: load_config({BLOCK: block}) for x, block in blocks.items() if block is not None}
    if not settings:
        return
    if len(set(settings.values())) > 1:
        raise ConfigError(f"{' and '.join(settings)} differ. A job has one block: keep one.")
    place, first = next(iter(settings.items()))
    if first.enabled:
        _has_block = True
        refuse_moved_hooks(_moved if find_spec(adapter.ENGINES) else [f"no {adapter.ENGINES}"])
    for name in nodes.keys() & set(adapter.MODEL_NODES):
        if nodes[name].get(BLOCK) is None:
            with open_dict(nodes[name]):
                nodes[name][BLOCK] = OmegaConf.to_container(blocks[place], resolve=True)


def _hook_registry(module: Any) -> None:
    registry = module.EngineRegistry
    original, class_for = registry.new, registry.get_engine_cls

    def new(model_type: str, backend: str, *args: Any, **kwargs: Any) -> Any:
        model_config = args[0] if args else kwargs.get("model_config")
        block = getattr(model_config, BLOCK, None)
        # Without a block, `run` or `enable` may have turned Megatron's switch on.
        inherited = workers.inherited(workers.MEGATRON)
        settings = inherited if block is None else load_config({BLOCK: block})
        if settings is None or not settings.enabled:
            return original(model_type, backend, *args, **kwargs)
        return engines.served(class_for(model_type, backend), settings)(*args, **kwargs)

    registry.new = staticmethod(new)
