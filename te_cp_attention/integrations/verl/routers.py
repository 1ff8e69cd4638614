"""Let the routers' losses count each token as often as the rows hold it, and padding never.

With `n` tokens in the rows, Megatron's two losses on one rank are

    balance = experts / (top_k * n^2) * sum over experts of (its tokens) * (its summed scores)
    z       = 1 / n * sum over tokens of logsumexp(logits)^2

Each rank attaches the terms of its own tokens, so that their gradients add up to those.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module

from te_cp_attention.adapters.megatron import derives_from
from te_cp_attention.integrations.verl.packs import Pack
from te_cp_attention.uploads import beside

# verl gives Megatron a microbatch as one sequence, in which these two losses are the same.
_BALANCE = {"aux_loss": "_apply_aux_loss", "seq_aux_loss": "_apply_seq_aux_loss"}


def balancing_types(config: Any) -> dict[str, float]:
    """Those in effect, each with its coefficient."""
    names, weights = config.moe_router_load_balancing_type, config.moe_aux_loss_coeff
    pairs = [(names, weights)] if isinstance(names, str) else zip(names, weights, strict=True)
    found = {name: x for name, x in pairs if x or not name.endswith("aux_loss")}
    return found if config.num_moe_experts else {}


def loss_by_microbatch(config: Any) -> str | None:
    """One whose gradient depends on which rows share a microbatch."""
    is_a_mean = config.num_moe_experts and not config.calculate_per_token_loss
    if is_a_mean and config.moe_z_loss_coeff:
        return "z-loss, without calculate_per_token_loss,"
    return min(balancing_types(config).keys() & _BALANCE, default=None)


class Routers:
    """Those of one engine. `pack` is the microbatch that is in its forward or its backward."""

    pack: Pack

    def __init__(self, chunks: list[Any]) -> None:
        for chunk in chunks:
            routers = [part for part in chunk.modules() if derives_from(part, "TopKRouter")]
            for router in routers:
                self._take_over(router)
            if routers:
                chunk.decoder.register_forward_hook(self._recall_in_backward)

    def _take_over(self, router: Any) -> None:
        for name, weight in balancing_types(router.config).items():
            if name in _BALANCE:
                setattr(router, _BALANCE[name], functools.partial(self._balance, router, weight))
        if router.config.moe_z_loss_coeff:
            router.apply_z_loss = functools.partial(self._z, router)
        if router.enable_expert_bias:
            router.register_forward_hook(self._correct_tally)

    def _recall_in_backward(self, _decoder: Module, _inputs: Any, output: Any) -> None:
        """A pipeline recomputes a microbatch's layers after later ones have begun."""
        pack, hidden = self.pack, output if isinstance(output, Tensor) else output[0]
        if hidden.requires_grad:
            hidden.register_hook(lambda _: setattr(self, "pack", pack))

    def _counts(self, router: Any, like: Tensor) -> Tensor:
        """`[tokens, 1]`, for those that this router sees."""
        counts = beside(like, self.pack.tree.counts)[beside(like, self.pack.indices), None]
        if router.config.sequence_parallel:
            return counts.chunk(router.tp_group.size())[router.tp_group.rank()]
        return counts

    def _attach(self, router: Any, x: Tensor, total: Tensor) -> Tensor:
        """`total` is the loss times the tokens, by which a per-token step divides in its end."""
        from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler

        tokens = 1 if router.config.calculate_per_token_loss else len(self.pack.tree.places)
        return MoEAuxLossAutoScaler.apply(x, total / tokens)

    def _balance(
        self,
        router: Any,
        weight: float,
        x: Tensor,
        scores: Tensor,
        routes: Tensor,
        *_: Any,
        **__: Any,
    ) -> Tensor:
        """The further arguments describe the tokens, which the pack does here."""
        counts = self._counts(router, x)
        tally = (routes * counts).sum(0)
        dist.all_reduce(tally, group=router.tp_cp_group)
        scale = weight * len(tally) / (router.topk * len(self.pack.tree.places))
        return self._attach(router, x, scale * ((scores * counts).sum(0) * tally).sum())

    def _z(self, router: Any, logits: Tensor, *_: Any, **__: Any) -> Tensor:
        if not (router.training and torch.is_grad_enabled()):
            return logits
        squares = logits.float().logsumexp(-1, keepdim=True).square() * self._counts(router, logits)
        return self._attach(router, logits, router.config.moe_z_loss_coeff * squares.sum())

    def _correct_tally(self, router: Any, _inputs: Any, output: tuple[Tensor, Tensor]) -> None:
        """Megatron has just counted each of this rank's tokens once, for the experts' bias."""
        if torch.is_grad_enabled():
            routes = output[1]
            router.local_tokens_per_expert += (routes * (self._counts(router, routes) - 1)).sum(0)
