"""Everything that `register` changes in transformers."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial, wraps
from typing import Any

from ...arguments import instance
from ...config import Config, ConfigError, ConfigSource, load_config
from .. import workers
from .calls import call_model
from .forwards import NAME
from .hybrids import take_over_mixers
from .masks import describe_mask
from .objections import fill_attention_tables, refuse_own_attention
from .sparse import attend, take_over_sparse_layers
from .towers import keeping_towers, leave_towers_to_choose

OWN_LOOP = "A loop of your own can deal its steps with te_cp_attention.deal_packs."


def register(config: ConfigSource | None = None, *, layout: str | None = None) -> None:
    """Make `attn_implementation="te_cp"` available. `config` is a `cp_attention` block.

    `layout` takes the place of the block's. With `enabled: false` it does nothing.
    """
    kinds = Config, str, os.PathLike, Mapping, type(None)
    instance("config", config, kinds, "the path of a YAML file, a mapping, or None")
    settings = Config() if config is None else load_config(config)
    if layout is not None:
        settings = replace(settings, layout=layout)
    if not settings.enabled:
        return
    switched = workers.inherited(workers.TRAINERS)
    if settings.balance_microbatches and not (switched and switched.balance_microbatches):
        raise ConfigError(
            "cp_attention.balance_microbatches is true, but register changes only the attention, "
            "and sees no whole step. For a Trainer, use run or enable. Otherwise remove the key. "
            f"{OWN_LOOP}"
        )
    if not (switched and switched.share_prefixes):
        settings.refuse_to_share_prefixes("register, which changes only the attention,")
    install(settings)


def install(settings: Config) -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, partial(attend, settings))
    AttentionMaskInterface.register(NAME, describe_mask)
    _watch_models()


@cache
def _watch_models() -> None:
    """The two interfaces are not enough: a model may call neither, or keep its positions from both.

    Models with another implementation pass straight through.
    """
    from transformers import PreTrainedModel

    base: Any = PreTrainedModel
    plain_choice, plain_switch = base.get_correct_attn_implementation, base.set_attn_implementation
    plain_finish = base.post_init

    @wraps(plain_choice)
    def choose(model: Any, *args: Any, **kwargs: Any) -> str:
        implementation = plain_choice(model, *args, **kwargs)
        if implementation == NAME:
            if model.can_generate():  # A vision tower may keep its own attention.
                refuse_own_attention(model.config)
            fill_attention_tables(model)
            take_over_mixers(model)
            take_over_sparse_layers(model)
            if not any(model.children()):  # It is being built.
                leave_towers_to_choose(model.config)
        return implementation

    @wraps(plain_switch)
    def switch(model: Any, *args: Any, **kwargs: Any) -> None:
        with keeping_towers(model.config):
            plain_switch(model, *args, **kwargs)

    @wraps(plain_finish)
    def finish(model: Any) -> None:
        plain_finish(model)
        if model.config._attn_implementation == NAME:  # It had no layers yet when it chose.
            take_over_mixers(model)
            take_over_sparse_layers(model)

    def call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call_model(model, super(base, model).__call__, args, kwargs)

    base.get_correct_attn_implementation, base.__call__ = choose, call
    base.set_attn_implementation, base.post_init = switch, finish
