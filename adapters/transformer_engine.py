"""The parts of TransformerEngine that this package reaches for."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib import import_module
from typing import Any
from unittest import mock

from torch import Tensor


@cache
def why_unavailable() -> str | None:
    try:
        import_module("transformer_engine.pytorch")
    except Exception as error:  # A broken install raises anything.
        return f"TransformerEngine cannot be loaded ({type(error).__name__}: {error})"
    return None


def attention_class() -> Any:
    return import_module("transformer_engine.pytorch").DotProductAttention


def ring_step_replaced(step: Callable[[Tensor, Tensor], Any]) -> AbstractContextManager[Any]:
    """While active, TransformerEngine's ring calls `step(sent, received)` to pass keys on."""
    if why_unavailable():
        return nullcontext()

    def communicate(rank: int, sent: Tensor, destination: int, received: Tensor, *_: Any) -> Any:
        return step(sent, received)

    ring = import_module(
        "transformer_engine.pytorch.attention.dot_product_attention.context_parallel"
    )
    return mock.patch.object(ring, "flash_attn_p2p_communicate", communicate)
