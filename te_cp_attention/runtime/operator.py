"""Attention as a function that autograd can differentiate, for eager and compiled code alike."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..rowops import sum_dtype
from . import compiled, passes, pieces
from .context import Geometry, Inputs, Options
from .groups import Ranks
from .tracing import refuse_second_derivative, refuse_tangents

_DIFFERENTIABLE = Inputs._fields.index("hidden")  # The inputs before it may need gradients.
_SAVED = Inputs._fields.index("mask")  # The rest are small and on the host: no hook's business.
_PLAIN = frozenset([Tensor, torch.nn.Parameter, type(None)])


def needs_grad(x: Tensor | None) -> bool:
    return torch.is_grad_enabled() and x is not None and x.requires_grad


def is_unobserved(*tensors: Tensor | None) -> bool:
    """Whether no mode and no subclass wants to see an operator, so that none need be called."""
    return not torch._C._len_torch_dispatch_stack() and _PLAIN.issuperset(map(type, tensors))


def _forward(x: Inputs, options: Options, ranks: Ranks) -> tuple[passes.Planned | None, list[Any]]:
    with torch._C._AutoDispatchBelowAutograd():
        if is_unobserved(*x):
            return passes.forward(x, options, ranks)
        return None, compiled.attend(*x, *compiled.constants(options, ranks))


def _unread(planned: passes.Planned | None, x: Inputs, options: Options, ranks: Ranks) -> set[str]:
    """Those of Q, K, V and the output that the backward gets in another form, or makes again."""
    if options.recompute:
        return {"out"}
    if ranks.size == 1:
        return set()
    if options.is_traced:
        return {"q", "k", "v", "out"}
    plan, _ = planned or passes.planned(x, x.q, Geometry.of(x), options, ranks)
    return {"q", "k", "v", "out"}.difference(plan.saved)


class _Attend(torch.autograd.Function):
    """Per-call state lives on the context, so that calls may interleave."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        *differentiable, (others, options, ranks) = arguments
        x = Inputs(*differentiable, *others)
        ctx.options, ctx.ranks, ctx.geometry = options, ranks, Geometry.of(x)
        ctx.planned, results = _forward(x, options, ranks)
        names = passes.result_names(x, options, ranks)
        named, unread = (
            dict(zip(names, results, strict=False)),
            _unread(ctx.planned, x, options, ranks),
        )
        inputs, ctx.on_host = zip(x._fields[:_SAVED], x, strict=False), x[_SAVED:]
        kept = [None if name in unread else each for name, each in [*inputs, *named.items()]]
        in_pieces, ctx.wholes = pieces.split(results[len(names) :], ctx.geometry.rows)
        ctx.save_for_backward(*kept, *in_pieces)
        ctx.number, ctx.like = named.get("number"), (x.q.dtype, x.q.device)
        ctx.mark_non_differentiable(*results[1 + options.return_lse :])
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @torch._disable_dynamo
    def backward(ctx: Any, dout: Tensor | None, *others: Tensor | None) -> tuple[Any, ...]:
        refuse_second_derivative("Attention")
        kept = pieces.rejoin(ctx.saved_tensors, ctx.wholes)
        (dtype, device), options, of, dlse = ctx.like, ctx.options, ctx.geometry, None
        # Whichever results this rank's loss used, it must send the same messages as the others.
        if dout is None:
            dout = torch.zeros(of.rows, of.batch, of.heads, of.v_dim, dtype=dtype, device=device)
        if options.return_lse and (dlse := others[0]) is None:
            dlse = torch.zeros(of.batch, of.heads, of.rows, dtype=sum_dtype(dtype), device=device)
        x = Inputs(*kept[:_SAVED], *ctx.on_host)
        given = dout, dlse, x, kept[_SAVED:]
        if ctx.planned is not None and is_unobserved(dout, dlse, *kept):
            found = passes.backward(ctx.planned, *given, of, options, ctx.ranks, ctx.number)
        else:
            *sizes, batch_major = of
            constants = compiled.constants(options, ctx.ranks)
            found = compiled.attend_backward(*given, sizes, batch_major, *constants)
        gradients = dict(zip(passes.gradient_names(x, options), found, strict=True))
        wanted = zip(Inputs._fields[:_DIFFERENTIABLE], ctx.needs_input_grad, strict=False)
        return *(gradients[name] if is_wanted else None for name, is_wanted in wanted), None


@torch._disable_dynamo
def _with_autograd(x: Inputs, options: Options, ranks: Ranks) -> Sequence[Tensor]:
    differentiable, others = x[:_DIFFERENTIABLE], x[_DIFFERENTIABLE:]
    refuse_tangents("Attention", differentiable)
    if options.needs_grad:
        return _Attend.apply(*differentiable, (others, options, ranks))
    if any(map(needs_grad, differentiable)):
        raise RuntimeError("This call of attention was traced without gradients. Trace it again.")
    return _forward(x, options, ranks)[1]


def attend(x: Inputs, options: Options, ranks: Ranks) -> Sequence[Tensor]:
    """The results begin with those of `passes.result_names`."""
    if options.is_traced or torch._C._is_torch_function_mode_enabled() or not is_unobserved(*x):
        return compiled.attend(*x, *compiled.constants(options, ranks))
    return _with_autograd(x, options, ranks)


@torch._disable_dynamo
def _traced_with_autograd(*arguments: Any) -> Sequence[Tensor]:
    return _with_autograd(*compiled.call_of(*arguments))


compiled.library.impl("attend", _traced_with_autograd, "Autograd")
