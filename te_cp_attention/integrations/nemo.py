"""Carry the switch inside a NeMo 2 recipe, to wherever NeMo-Run sends it."""

import dataclasses
from collections.abc import Callable
from typing import Any

from te_cp_attention.config import ConfigSource, load_config
from te_cp_attention.integrations.megatron import enable, verify
from te_cp_attention.integrations.megatron.errors import cannot_follow
from te_cp_attention.integrations.megatron.steps.objections import NEMO, cannot_deal
from te_cp_attention.layout import ZIGZAG


def with_cp_attention(recipe: Any, config: ConfigSource) -> Any:
    """A `run.Partial` that turns the switch on in each worker, then does what `recipe` does.

    The settings travel by value, so the workers need this package but not the file. The recipe's
    arguments stay where they were, as in `.trainer` and `.model`, for plugins and later edits.
    With `enabled: false`, `recipe` itself is returned. NeMo follows no `layout` but zigzag.
    """
    import fiddle  # type: ignore[import-not-found]
    import nemo_run  # type: ignore[import-not-found]

    settings = load_config(config)
    if not isinstance(recipe, fiddle.Partial):
        raise TypeError(
            f"recipe is a {type(recipe).__name__}, but must be a run.Partial, such as "
            "pretrain_recipe() returns. In a script that trains directly, call enable(config)."
        )
    arguments = dict(fiddle.ordered_arguments(recipe))
    entry_point = fiddle.get_callable(recipe)
    if entry_point is run_with_cp_attention:
        raise ValueError("recipe already went through with_cp_attention. Pass the original.")
    if not settings.enabled:
        return recipe
    if settings.layout is not None and settings.layout != ZIGZAG:
        raise cannot_follow(settings.layout, "NeMo's data step slices zigzag itself")
    if settings.balance_microbatches:
        raise cannot_deal(NEMO)
    settings.refuse_to_share_prefixes("NeMo's data step")
    return nemo_run.Partial(
        run_with_cp_attention,
        entry_point=entry_point,
        cp_attention=dataclasses.asdict(settings),
        **arguments,
    )


def run_with_cp_attention(
    entry_point: Callable[..., Any], cp_attention: dict[str, Any], **arguments: Any
) -> Any:
    """What a worker runs. NeMo-Run finds it by this name."""
    enable(cp_attention)
    result = entry_point(**arguments)
    verify()
    return result
