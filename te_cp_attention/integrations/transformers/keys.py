"""Refuse an argument that nothing would read. transformers' models take any, and drop the rest."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from ...adapters.transformers import KEYWORDS, OF_TOWERS
from ...arguments import shown
from .heads import has_stock_forward


def _parameters(model: Any) -> Iterable[str]:
    return inspect.signature(inspect.unwrap(type(model).forward)).parameters.keys()


def _unread(model: Any, names: list[str]) -> list[str]:
    from transformers import PreTrainedModel

    for each in model.modules():
        if names and isinstance(each, PreTrainedModel):
            names = [name for name in names if name not in _parameters(each)]
    if model.config.sub_configs:  # A tower may take what its processor worked out in advance.
        names = [name for name in names if not name.startswith(OF_TOWERS)]
    return names


def refuse_unread(model: Any, given: Mapping[str, Any]) -> None:
    """Only the code of transformers can be judged: any other may read its `**kwargs`."""
    names = [name for name, x in given.items() if x is not None and name not in KEYWORDS]
    if names and has_stock_forward(model) and (names := _unread(model, names)):
        raise ValueError(
            f"{names[0]}={shown(given[names[0]])} is no argument of {type(model).__name__}, and "
            "would be ignored. Leave it out. Documents are marked by position_ids, seq_idx, "
            "cu_seq_lens_q or attention_mask."
        )


def without_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Libraries hand flags of their own through a model, and no flag can describe tokens."""
    return {name: x for name, x in given.items() if not isinstance(x, bool | int | float | str)}
