"""Ulysses: swap tokens for heads, attend to whole sequences, and swap back.

While one wave is computed, the next travels to its heads, and the one before back to its tokens.
"""

from collections.abc import Callable

from ..plan.planner import KEY_SIDE, name_in_wave
from ..plan.problem import HeadSplit
from ..plan.waves import Wave
from . import ring, trades
from .context import Context, Named
from .route import one_ahead


def _ways(wave: Wave, local: Named) -> trades.Ways:
    """For tensors in the caller's layout."""
    ways = {}
    for name, x in local.items():
        way = wave.keys if name in KEY_SIDE else wave.queries
        assert way is not None
        if x.size(2) != way.split.heads:  # A bias that all heads share goes to every rank.
            ranks = way.split.ranks
            way = way._replace(split=HeadSplit(1, ranks, ranks, 1), slots=range(1))
        ways[name] = way
    return ways


def _in_waves(context: Context, inputs: Named, attend: Callable[[Wave, Named], Named]) -> Named:
    """Bring `inputs` to each wave's heads, and what `attend` makes of them back to the tokens."""
    local, returning, sizes = Named(), list[trades.Message](), context.plan.sizes_in(None)
    sizes |= {"bias": inputs["bias"].shape} if "bias" in inputs else {}  # type: ignore[dict-item]
    group = context.groups.heads
    arrivals = one_ahead(
        context.plan.waves, lambda wave: trades.post_to_heads(_ways(wave, inputs), inputs, group)
    )
    for wave, arriving in arrivals:
        made = attend(wave, trades.wait_for_heads(arriving, context.geometry.new))
        # Allocated late, once the kernel's workspace is free again.
        local = local or {name: context.geometry.new(x, sizes[name]) for name, x in made.items()}
        earlier, returning = returning, trades.post_to_tokens(_ways(wave, local), made, group)
        del made
        trades.wait_for_tokens(earlier, local)
    trades.wait_for_tokens(returning, local)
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
