"""Take over every model that NeMo Automodel builds from now on, and the batches that it cuts."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ...adapters import automodel as adapter
from ...config import Config, ConfigError, ConfigSource, load_config
from .. import workers
from ..errors import SwitchError
from ..imports import after_import, replace_everywhere
from . import batches, layers, models

_undo: ExitStack | None = None


def enable(config: ConfigSource) -> Config:
    """Turn the switch on, here and in the Python processes that this one starts.

    `config` is anything that `load_config` takes; the settings are returned. Call this before the
    recipe's `setup`. A model without TransformerEngine's attention raises SwitchError, and a job
    that ends without a model exits with status 2. With `enabled: false` nothing happens.
    """
    global _undo
    settings = load_config(config)
    workers.refuse_other_settings(workers.AUTOMODEL, settings)
    if settings.enabled and _undo is None:
        _undo = ExitStack()
        handover = workers.hand_down(workers.AUTOMODEL, settings, lambda: _require_use(handover))
        try:
            after_import(adapter.PACKAGE, functools.partial(_attach, handover, _undo), _undo)
        except SwitchError:
            disable()
            raise
    return settings


def enable_as_inherited() -> None:
    if (settings := workers.inherited(workers.AUTOMODEL)) is not None:
        enable(settings)


def disable() -> None:
    """Undo `enable`. Models that were built in between keep their attention.

    Those in another `layout` than zigzag refuse the packs that Automodel then cuts.
    """
    global _undo
    if _undo is not None:
        _undo.close()
    _undo = None
    workers.stop_handing_down(workers.AUTOMODEL)


def _require_use(handover: workers.Handover) -> None:
    if handover.is_launcher() and not handover.is_used():
        raise SwitchError(
            "cp_attention is enabled, but NeMo Automodel built no model afterwards, in this "
            "process or in one that it started on this host. Turn the switch on before the "
            "recipe's setup, or set cp_attention.enabled to false."
        )


def _attach(handover: workers.Handover, undo: ExitStack) -> None:
    if missing := adapter.missing_modules():
        raise _unknown_release(f"{missing[0]} is missing")
    replacements: dict[adapter.Hook, Callable[..., Any]] = {
        adapter.READ_RECIPE: functools.partial(_read_recipe, handover.settings),
        adapter.PARALLELIZE: functools.partial(_parallelize, handover),
        adapter.CHOOSE_SHARDER: functools.partial(batches.choose_sharder, handover.settings),
        adapter.TO_TE_ARGUMENTS: layers.pass_on_the_pack,
    }
    for hook in adapter.HOOKS:
        patch = functools.partial(_patch, hook, replacements.get(hook), undo)
        after_import(hook.module, patch, undo)


def _patch(hook: adapter.Hook, replacement: Callable[..., Any] | None, undo: ExitStack) -> None:
    """`replacement` gets the original call, ready to be made, and its arguments by name."""
    if difference := adapter.difference(hook):
        raise _unknown_release(difference)
    if replacement is None:
        return
    original, signature = hook.function, inspect.signature(hook.function)

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return replacement(functools.partial(original, *args, **kwargs), bound.arguments)

    replace_everywhere({original: patched}, undo)


def _unknown_release(difference: str) -> SwitchError:
    return SwitchError(
        f"cp_attention cannot serve this release of NeMo Automodel: {difference}. Use "
        f"nemo-automodel {adapter.TESTED_RELEASE}, or set cp_attention.enabled to false."
    )


def _read_recipe(settings: Config, proceed: Callable[[], Any], _: dict[str, Any]) -> Any:
    """The switch is on before Automodel reads its command line, so it cannot follow an override."""
    recipe = proceed()
    if recipe.get("model.cp_attention", None) is not None:
        raise ConfigError(
            "The cp_attention block is under model:, whose keys Automodel passes to the model's "
            "constructor. Move it to the top level of the recipe."
        )
    block = recipe.get("cp_attention", None)
    if block is not None and (found := load_config({"cp_attention": block.to_dict()})) != settings:
        raise ConfigError(
            f"cp_attention is already on with {settings}, but the recipe and its overrides ask "
            f"for {found}. Change the block in the file that `run` or `enable` reads."
        )
    return recipe


def _parallelize(
    handover: workers.Handover, proceed: Callable[[], Any], arguments: dict[str, Any]
) -> Any:
    model = models.parallelized(arguments["model"], arguments["mesh"], handover.settings, proceed)
    handover.mark_used()
    return model
