"""Rejoin what a model has returned for this rank's shard."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ....adapters.transformers import OF_TOWERS
from .cuts import Cut
from .routers import whole_routers


def _whole(name: str, x: Any, cut: Cut) -> Any:
    if name == "router_logits":
        return whole_routers(x, cut)
    if isinstance(x, tuple):
        return tuple(_whole(name, each, cut) for each in x)
    is_shard = isinstance(x, Tensor) and cut.is_shard(x) and not name.startswith(OF_TOWERS)
    return cut.whole(x) if is_shard else x


def whole_fields(output: Mapping[str, Any], cut: Cut, skipped: set[str]) -> dict[str, Any]:
    return {name: _whole(name, x, cut) for name, x in output.items() if name not in skipped}
