"""The forward and backward of `recur`, around a trade of heads if its plan has one."""

from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from ..plan.recurrence import Recurrence, Sizes, Trade, plan_recurrence
from ..runtime import trades
from ..runtime.plans import PACKED_PLANS_KEPT
from ..uploads import on_device
from . import held_rows
from .batch import Batch, documents_of
from .chain import RelayedChain
from .form import Form
from .kernels import recurrent_torch
from .kernels.protocol import Kind, Operands, Recurrent
from .kernels.selection import recurrent_choice


class Settings(NamedTuple):
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    element_size: int
    is_delta_rule: bool
    decays_by_channel: bool
    normalize: bool
    strategy: str

    @property
    def sizes(self) -> Sizes:
        return Sizes._make(getattr(self, name) for name in Sizes._fields)


class Plan(NamedTuple):
    recurrence: Recurrence
    settings: Settings


@lru_cache(PACKED_PLANS_KEPT)
def plan_for(batch: Batch, settings: Settings) -> Plan:
    found = plan_recurrence(*documents_of(batch), batch.rank, settings.sizes, settings.strategy)
    return Plan(found, settings)


def _kernel_and_chain(
    plan: Plan, like: Tensor, scale: float, group: Any
) -> tuple[Recurrent, RelayedChain]:
    (pieces, _, relay, trade), sizes = plan.recurrence, plan.settings.sizes
    if trade is not None:
        sizes = sizes._replace(key_heads=len(trade.keys.slots), heads=len(trade.values.slots))
    kernel = recurrent_choice(Kind(sizes, plan.settings.normalize, like.dtype, like.device)).kernel
    if not pieces.chunk_count:  # A rank that has only padding still scans for the others.
        kernel = recurrent_torch.KERNEL
    return kernel, RelayedChain(kernel.chain, sizes, pieces, scale, like.device, relay, group)


def _as_cells(x: Tensor) -> Tensor:
    """`[tokens, batch, heads, dim]`, as a trade takes it."""
    return x[:, None] if x.dim() == 3 else x[:, None, :, None]


def _ways(trade: Trade, names: Any) -> trades.Ways:
    return {name: trade.keys if name in ("q", "k") else trade.values for name in names}


def _to_heads(trade: Trade, x: dict[str, Tensor], group: Any) -> list[Tensor]:
    local = {name: _as_cells(each) for name, each in x.items()}
    moved = trades.wait_for_heads(trades.post_to_heads(_ways(trade, x), local, group))
    return [moved[name].squeeze((1, 3) if each.dim() == 2 else 1) for name, each in x.items()]


def _to_tokens(trade: Trade, x: dict[str, Tensor], rows: int, group: Any) -> list[Tensor]:
    ways, moved = _ways(trade, x), {name: _as_cells(each) for name, each in x.items()}
    messages = trades.post_to_tokens(ways, moved, group)
    local = {n: t.new_empty(rows, ways[n].split.heads, *t.shape[2:]) for n, t in x.items()}
    trades.wait_for_tokens(messages, {name: _as_cells(each) for name, each in local.items()})
    return list(local.values())


def _zero_in_padding(x: Tensor, plan: Plan) -> Tensor:
    padding = plan.recurrence.padding
    return x.index_fill_(0, on_device(padding, x.device), 0) if len(padding) else x


def form_of(x: list[Tensor], settings: Settings) -> Form:
    v = Operands(*x).v
    return Form(v.shape, v.dtype, len(x))


def forward(
    x: list[Tensor], plan: Plan, scale: float, group: Any
) -> tuple[list[Tensor], list[Tensor | None]]:
    trade, rows = plan.recurrence.trade, len(x[0])
    kernel, chain = _kernel_and_chain(plan, x[0], scale, group)
    if trade is not None:
        x = _to_heads(trade, dict(zip(Operands._fields, x, strict=False)), group)
    out, saved = held_rows.forward(kernel, Operands(*x), plan.settings.normalize, chain)
    if trade is not None:
        (out,) = _to_tokens(trade, {"out": out}, rows, group)
    return [_zero_in_padding(out, plan)], saved


def backward(saved: list[Any], dout: Tensor, plan: Plan, scale: float, group: Any) -> list[Tensor]:
    trade, rows = plan.recurrence.trade, len(dout)
    kernel, chain = _kernel_and_chain(plan, dout, scale, group)
    if trade is not None:
        (dout,) = _to_heads(trade, {"out": dout}, group)
    found = held_rows.backward(kernel, saved, dout, chain)
    if trade is not None:
        found = _to_tokens(trade, dict(zip(Operands._fields, found, strict=False)), rows, group)
    return [_zero_in_padding(each, plan) for each in found]
