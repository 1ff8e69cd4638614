"""One call's forward and backward: find the plan, compare the ranks, and run it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..backends.protocol import Traits
from ..capture import is_capturing, keep_for_replay
from ..plan.planner import FETCHED_KEYS, Plan
from ..plan.problem import Placement
from ..randomness import seed_of_rank, with_tracker
from ..rowops import sum_dtype
from ..streams import wait_for_tables
from . import link, ring, saving, ulysses
from .agreement import backward_of, compared, is_checked, sharing_errors
from .context import Context, Geometry, Inputs, Named, Options
from .facts import facts_of
from .fingerprints import Facts
from .groups import Ranks
from .plans import plan_for
from .trackers import getter_of
from .warm_up import warm_up

Planned = tuple[Plan, Traits]
ALL_SAVED = "all that is saved"


def result_names(x: Inputs, options: Options, ranks: Ranks) -> list[str]:
    """Those that no plan changes. The LSE is `[batch, heads, tokens]`, and without CP is saved."""
    is_there = {
        "out": True,
        "lse": options.return_lse or ranks.size == 1,
        "max_logit": options.max_logit,
        "number": is_checked(ranks, options.check_ranks),
        "seed": x.seed is not None,
        ALL_SAVED: saving.is_in_one_buffer(options, ranks.size),
    }
    return [name for name, has in is_there.items() if has]


def _all_result_names(x: Inputs, plan: Plan, options: Options, ranks: Ranks) -> list[str]:
    """After those, in eager code, whatever else the forward makes for the backward."""
    names = result_names(x, options, ranks)
    if not options.needs_grad or options.recompute or options.is_traced:
        return names
    return names + [name for name in plan.saved if name not in (*names, "q", "k", "v")]


def gradient_names(x: Inputs, options: Options) -> list[str]:
    return ["q", "k", "v", *["bias"] * options.bias_needs_grad, *["sinks"] * (x.sinks is not None)]


def _placement(options: Options, ranks: Ranks, device: torch.device) -> Placement:
    if ranks.size == 1:
        return Placement()
    speed = link.speed_for(ranks, options, device)
    return Placement(ranks.rank, options.comm_type, ranks.a2a_size, speed)


def planned(x: Inputs, like: Tensor, geometry: Geometry, options: Options, ranks: Ranks) -> Planned:
    return plan_for(x, like, geometry, options, ranks.size, _placement(options, ranks, like.device))


def on_device_of(x: Tensor) -> AbstractContextManager[Any]:
    """cuDNN and Triton launch on the current device, not on that of their arguments."""
    elsewhere = x.is_cuda and x.get_device() != torch.cuda.current_device()
    return torch.cuda.device(x.device) if elsewhere else nullcontext()


def _agreed_plan(
    x: Inputs, geometry: Geometry, options: Options, ranks: Ranks
) -> tuple[Planned, Facts]:
    with sharing_errors(ranks, options.check_ranks):
        found = planned(x, x.q, geometry, options, ranks)
    if ranks.size == 1:
        return found, {}
    facts = facts_of(x, options, _placement(options, ranks, x.q.device), found[0].strategy)
    if not link.is_due(ranks, options, x.q.device):
        return found, facts
    unmeasured = facts | {"link_gb_per_s": "to be measured"}
    with compared(ranks, options.check_ranks, unmeasured, x.q.device):
        link.measure(ranks.distinct_groups[0], x.q.device)
    return _agreed_plan(x, geometry, options, ranks)


def _context(
    x: Inputs, found: Planned, geometry: Geometry, options: Options, ranks: Ranks, like: Tensor
) -> Context:
    wait_for_tables(like.device)
    if is_capturing():
        keep_for_replay(found[0])
    seed = 0 if x.seed is None else seed_of_rank(x.seed, ranks.rank)
    return Context(*found, options, geometry, ranks.groups, x.slopes, x.sinks, seed)


def _operands(x: Inputs) -> Named:
    given = {name: getattr(x, name) for name in ("q", "k", "v", "bias", "hidden")}
    return {name: each for name, each in given.items() if each is not None}


def _attend(context: Context, x: Named) -> Named:
    """With `x`, and all that the backward reads."""
    if context.plan.strategy.head_ranks > 1:
        return x | ulysses.forward(context, x)
    return x | ring.forward(context, context.plan.waves[0], x)


def forward(x: Inputs, options: Options, ranks: Ranks) -> tuple[Planned, list[Tensor]]:
    """The results begin with those of `result_names`."""
    geometry, q = Geometry.of(x), x.q
    with on_device_of(q):
        found, facts = _agreed_plan(x, geometry, options, ranks)
        if x.seed is not None and options.is_traced:
            x = x._replace(seed=with_tracker(x.seed, q.device, getter_of(options.tracker)))
        context = _context(x, found, geometry, options, ranks, q)
        if options.max_logit:
            lowest = q.new_full([geometry.heads], -torch.inf, dtype=sum_dtype(q.dtype))
            context = context._replace(max_logit=lowest)
        with compared(ranks, options.check_ranks, facts, q.device) as number:
            made = _attend(context, _operands(x))
            for group in ranks.distinct_groups if options.max_logit else ():
                dist.all_reduce(context.max_logit, dist.ReduceOp.MAX, group=group)
            if ranks.size > 1 and context.plan.is_ragged:
                warm_up(context, _operands(x), ranks.size)

    names = _all_result_names(x, context.plan, options, ranks)
    results: dict[str, Any] = made | {"max_logit": context.max_logit}
    results["out"] = geometry.in_order(made["out"])
    if "lse" in result_names(x, options, ranks):
        results["lse"] = made["lse"].squeeze(3).permute(1, 2, 0).contiguous()
    if number is not None:  # It is saved as the others are, so a recompute renews it on all ranks.
        results["number"] = torch.full((), number, dtype=torch.int64, device="cpu")
    if x.seed is not None:  # The backward must use this one, even if a recompute draws another.
        results["seed"] = x.seed.clone()
    if ALL_SAVED in names:
        room = saving.room_for(geometry, q.dtype, options)
        results[ALL_SAVED] = q.new_zeros(room, dtype=torch.uint8)
        for name, view in saving.saved_in(results[ALL_SAVED], context.plan, q.dtype).items():
            view.copy_(made[name])
    return found, [results[name] for name in names]


def _by_token(lse: Tensor) -> Tensor:
    return lse.permute(2, 0, 1).unsqueeze(3)


def _saved(context: Context, x: Inputs, ranks: Ranks, results: Named, dtype: torch.dtype) -> Named:
    """What the forward left, by the names of the plan, with a bias and a mask."""
    given = _operands(x)
    if context.options.recompute:
        at_hand = _attend(context._replace(max_logit=None), given)
    elif ALL_SAVED in results:
        at_hand = saving.saved_in(results[ALL_SAVED], context.plan, dtype)
    else:
        at_hand = given | results
        if "lse" in result_names(x, context.options, ranks):
            at_hand["lse"] = _by_token(results["lse"])
        if FETCHED_KEYS in results:  # A hook may have changed its strides.
            at_hand[FETCHED_KEYS] = results[FETCHED_KEYS].contiguous()
    pairwise = {name: given[name] for name in ("bias", "hidden") if name in given}
    return pairwise | {name: at_hand[name] for name in context.plan.saved}


def backward(
    found: Planned,
    dout: Tensor,
    dlse: Tensor | None,
    x: Inputs,
    kept: list[Any],
    geometry: Geometry,
    options: Options,
    ranks: Ranks,
    first_run: Tensor | None = None,
) -> list[Tensor]:
    """The gradients of `gradient_names`.

    `kept` are the forward's results. `first_run` is the number that the forward had, before any
    recompute gave it another.
    """
    results = dict(zip(_all_result_names(x, found[0], options, ranks), kept, strict=True))
    x = x._replace(seed=results.get("seed"))
    facts: Facts = {}
    if "number" in results:
        facts = backward_of(int(results["number"]), None if first_run is None else int(first_run))
    with on_device_of(dout), compared(ranks, options.check_ranks, facts, dout.device):
        context = _context(x, found, geometry, options, ranks, dout)
        given = _saved(context, x, ranks, results, dout.dtype) | {"dout": dout}
        given |= {} if dlse is None else {"dlse": _by_token(dlse)}
        if x.sinks is not None:
            context = context._replace(dsinks=torch.zeros_like(x.sinks))
        if context.plan.strategy.head_ranks > 1:
            gradients = ulysses.backward(context, given)
        else:
            gradients = ring.backward(context, context.plan.waves[0], given)
    gradients |= {} if context.dsinks is None else {"sinks": context.dsinks}
    return [gradients[name] for name in gradient_names(x, options)]
