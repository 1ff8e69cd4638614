"""A mixture of experts' router loss, which is no sum over tokens and so needs all of them.

Heads differ in when they add one: some follow their config, and others only their arguments. So the
head decides, and only its call of the loss function is put off until the logits have been gathered.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ....adapters.transformers import ROUTER_FLAG, ROUTER_LOSS, ROUTER_WEIGHTS
from ..forwards import deferring_routers
from ..objections import decoder_of
from .cuts import Cut


class Deferred(NamedTuple):
    function: Callable[..., Tensor]
    shards: tuple[Tensor, ...]
    experts: int
    top_k: int


def _defer(
    calls: list[Deferred],
    function: Callable[..., Tensor],
    shards: tuple[Tensor, ...] | None,
    experts: int,
    top_k: int,
    _: Tensor | None = None,  # the shard's attention mask
) -> Tensor:
    if not shards:
        raise NotImplementedError(
            "The model adds a router loss, but its decoder returns no router logits. Set "
            f"{ROUTER_FLAG} to False."
        )
    calls.append(Deferred(function, shards, experts, top_k))
    return shards[0].new_zeros(())


@contextmanager
def deferred_router_loss(head: Any) -> Iterator[list[Deferred]]:
    """Meanwhile the head's router loss is zero. TRL's fused head calls Mixtral's function."""
    from transformers.models.mixtral import modeling_mixtral

    calls: list[Deferred] = []
    sources = {modeling_mixtral, *(sys.modules.get(x.__module__) for x in type(head).__mro__)}
    with ExitStack() as undo, deferring_routers():
        for source in sources:
            if (function := getattr(source, ROUTER_LOSS, None)) is not None:
                setattr(source, ROUTER_LOSS, partial(_defer, calls, function))
                undo.callback(setattr, source, ROUTER_LOSS, function)
        yield calls


def whole_routers(shards: tuple[Tensor, ...], cut: Cut) -> tuple[Tensor, ...]:
    """Each is `[rows * tokens, experts]`."""
    rows = cut.batch.rows
    return tuple(cut.whole(x.reshape(rows, -1, x.size(-1))).flatten(0, 1) for x in shards)


def router_loss(call: Deferred, cut: Cut, mask: Tensor | None) -> Tensor:
    return call.function(whole_routers(call.shards, cut), call.experts, call.top_k, mask)


def _unknown(head: Any, what: str) -> NotImplementedError:
    return NotImplementedError(
        f"{type(head).__name__} {what}, so its router loss cannot be made whole under context "
        f"parallelism. Set {ROUTER_FLAG} to False."
    )


def only_call(head: Any, calls: list[Deferred], output: Any) -> Deferred | None:
    """None if the head makes no router loss."""
    shown = output.get("aux_loss")
    if len(calls) > 1 or (isinstance(shown, Tensor) and not calls and shown.any()):
        raise _unknown(head, f"does not take aux_loss from one call of {ROUTER_LOSS}")
    return calls[0] if calls else None


def router_weight(head: Any) -> float:
    for owner in head, decoder_of(head).config:
        for name in ROUTER_WEIGHTS:
            if hasattr(owner, name):
                return getattr(owner, name)
    raise _unknown(head, f"has no {ROUTER_WEIGHTS[0]}")
