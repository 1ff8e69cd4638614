"""A mixture of experts' router loss, which is no sum over tokens and so needs all of them."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from ..obstacles import decoder_of
from .batches import Cut

FLAG = "output_router_logits"
_WEIGHTS = "router_aux_loss_coef", "aux_loss_coef"


def wants_routers(head: Any, batch: Mapping[str, Any]) -> bool:
    if (wanted := batch.get(FLAG)) is not None:
        return wanted
    return any(getattr(x, FLAG, False) for x in (head.config, decoder_of(head).config))


@contextmanager
def diverted_routers(head: Any) -> Iterator[list[Tensor]]:
    """Collect the decoder's router logits, and keep them from the head, which sees one shard."""
    found: list[Tensor] = []

    def ask(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, {**kwargs, FLAG: True}

    def take(_: Any, args: Any, output: Any) -> Any:
        found.extend(output.get("router_logits") or ())
        return type(output)(**{name: x for name, x in output.items() if name != "router_logits"})

    decoder = decoder_of(head)
    with ExitStack() as hooks:
        hooks.enter_context(decoder.register_forward_pre_hook(ask, with_kwargs=True))
        hooks.enter_context(decoder.register_forward_hook(take))
        yield found


def whole_routers(shards: list[Tensor], cut: Cut) -> tuple[Tensor, ...]:
    """Each is `[rows * tokens, experts]`."""
    rows = len(cut.held)
    return tuple(cut.whole(x.reshape(rows, -1, x.size(-1))).flatten(0, 1) for x in shards)


def loss_function_of(head: Any, is_fused: bool) -> Callable[..., Tensor] | None:
    """The one that the head would call. TRL's fused head calls Mixtral's for all."""
    from transformers.models.mixtral import modeling_mixtral

    if is_fused:
        return modeling_mixtral.load_balancing_loss_func
    # A module may define it for only one of its heads, as MiniMax M3's does in 5.17.
    name = "load_balancing_loss_func"
    for forward in (inspect.unwrap(x.forward) for x in type(head).__mro__ if "forward" in vars(x)):
        if name in forward.__code__.co_names and name in forward.__globals__:
            return forward.__globals__[name]
    if not type(head).forward.__module__.startswith("transformers."):
        raise NotImplementedError(
            f"{type(head).__name__} is defined outside transformers and has no {name}, so its "
            f"router loss cannot be made whole under context parallelism. Set {FLAG} to False."
        )
    return None


def router_loss(
    head: Any, function: Callable[..., Tensor], logits: tuple[Tensor, ...], mask: Tensor | None
) -> Tensor:
    if not logits:
        raise NotImplementedError(
            f"{type(head).__name__} adds a router loss, but its decoder returns no router logits. "
            f"Set {FLAG} to False."
        )
    config = decoder_of(head).config
    top_k = getattr(head, "num_experts_per_tok", None) or config.num_experts_per_tok
    return function(logits, logits[0].size(-1), top_k, mask)


def router_weight(head: Any) -> float:
    for owner in head, decoder_of(head).config:
        for name in _WEIGHTS:
            if hasattr(owner, name):
                return getattr(owner, name)
    raise NotImplementedError(
        f"{type(head).__name__} has no {_WEIGHTS[0]} by which to add its router loss under context "
        f"parallelism. Set {FLAG} to False."
    )
