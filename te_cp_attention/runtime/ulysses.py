"""Ulysses: swap tokens for heads, attend to whole sequences, and swap back.

While one wave is computed, the next travels to its heads, and the one before back to its tokens.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from .. import rowops
from ..plan.planner import KEY_SIDE, name_in_wave
from ..plan.problem import HeadSplit
from ..plan.waves import AllToAll, Wave
from . import ring
from .context import Context, Named
from .route import Transfer, one_ahead, parts_of


class _Message(NamedTuple):
    transfer: Transfer
    ways: dict[str, AllToAll]  # of the tensors in it


def _messages(context: Context, wave: Wave, local: Named, back: bool) -> Iterator[_Message]:
    """For tensors in the caller's layout. Those of one route, dtype and batch share a message."""
    kinds: dict[object, dict[str, AllToAll]] = {}
    for name, x in local.items():
        way = wave.keys if name in KEY_SIDE else wave.queries
        assert way is not None
        if x.size(2) != way.split.heads:  # A bias that all heads share goes to every rank.
            ranks = way.split.ranks
            way = way._replace(split=HeadSplit(1, ranks, ranks, 1), slots=range(1))
        kinds.setdefault((way.order, x.dtype, x.size(1)), {})[name] = way
    for ways in kinds.values():
        widths = [(len(way.slots), local[name].size(3)) for name, way in ways.items()]
        name, way = next(iter(ways.items()))
        yield _Message(Transfer(way.route, context.groups.heads, local[name], widths, back), ways)


def _post_to_heads(context: Context, wave: Wave, local: Named) -> list[_Message]:
    messages = list(_messages(context, wave, local, back=False))
    for transfer, ways in messages:
        for part, (name, way) in zip(transfer.message, ways.items(), strict=True):
            rowops.spread(part, local[name], way.route.rows, way.split, way.slots.start, way.rank)
        transfer.post()
    return messages


def _wait_for_heads(context: Context, messages: list[_Message]) -> Named:
    moved = {}
    for transfer, ways in messages:
        parts = parts_of(transfer.wait(), transfer.widths)
        for part, (name, way) in zip(parts, ways.items(), strict=True):
            moved[name] = context.geometry.new(part, part.shape)
            rowops.put(moved[name], way.order, part)
    return moved


def _post_to_tokens(context: Context, wave: Wave, moved: Named, local: Named) -> list[_Message]:
    messages = list(_messages(context, wave, local, back=True))
    for transfer, ways in messages:
        for part, (name, way) in zip(transfer.message, ways.items(), strict=True):
            rowops.copy(part, moved[name], way.order)
        transfer.post()
    return messages


def _wait_for_tokens(messages: list[_Message], local: Named) -> None:
    for transfer, ways in messages:
        parts = parts_of(transfer.wait(), transfer.widths)
        for part, (name, way) in zip(parts, ways.items(), strict=True):
            rowops.collect(part, local[name], way.route.rows, way.split, way.slots.start, way.rank)


def _in_waves(context: Context, inputs: Named, attend: Callable[[Wave, Named], Named]) -> Named:
    """Bring `inputs` to each wave's heads, and what `attend` makes of them back to the tokens."""
    local, returning, sizes = Named(), list[_Message](), context.plan.sizes_in(None)
    sizes |= {"bias": inputs["bias"].shape} if "bias" in inputs else {}  # type: ignore[dict-item]
    arrivals = one_ahead(context.plan.waves, lambda wave: _post_to_heads(context, wave, inputs))
    for wave, arriving in arrivals:
        made = attend(wave, _wait_for_heads(context, arriving))
        # Allocated late, once the kernel's workspace is free again.
        local = local or {name: context.geometry.new(x, sizes[name]) for name, x in made.items()}
        earlier, returning = returning, _post_to_tokens(context, wave, made, local)
        del made
        _wait_for_tokens(earlier, local)
    _wait_for_tokens(returning, local)
    return local


def forward(context: Context, x: Named) -> Named:
    """The output, the LSE unless only the waves need it, and what the waves save."""
    plan, saved = context.plan, Named()
    returns_lse = plan.tensors.return_lse or "lse" not in plan.saved_in_waves

    def attend(wave: Wave, moved: Named) -> Named:
        moved |= ring.forward(context, wave, moved)
        saved.update({name_in_wave(name, wave): moved[name] for name in plan.saved_in_waves})
        return {name: moved[name] for name in ("out", "lse")[: 1 + returns_lse]}

    return _in_waves(context, x, attend) | saved


def backward(context: Context, x: Named) -> Named:
    """`x` has what the forward saved, and the gradients of its results."""
    plan, x = context.plan, dict(x)
    saved = [
        {name: x.pop(name_in_wave(name, wave)) for name in plan.saved_in_waves}
        for wave in plan.waves
    ]
    return _in_waves(
        context, x, lambda wave, moved: ring.backward(context, wave, moved | saved[wave.number])
    )
