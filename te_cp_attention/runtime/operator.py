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


def _is_unobserved(*tensors: Tensor | None) -> bool:
    """Whether no mode and no subclass wants to see an operator, so that none need be called."""
    return not torch._C._len_torch_dispatch_stack() and _PLAIN.issuperset(map(type, tensors))


def _forward(x: Inputs, options: Options, ranks: Ranks) -> tuple[passes.Planned | None, list[Any]]:
    with torch._C._AutoDispatchBelowAutograd():
        if _is_unobserved(*x):
            return passes.forward(x, options, ranks)
        return None, compiled.attend(*x, *compiled.constants(options, ranks))


class _Attend(torch.autograd.Function):
    """Per-call state lives on the context, so that calls may interleave."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        *differentiable, (others, options, ranks) = arguments
        x = Inputs(*differentiable, *others)
        ctx.options, ctx.ranks, ctx.geometry, ctx.on_host = (
            options,
            ranks,
            Geometry.of(x),
            x[_SAVED:],
        )
        ctx.planned, results = _forward(x, options, ranks)
        names = passes.result_names(x, options, ranks)
        named, read = dict(zip(names, results, strict=False)), ["q", "k", "v", "out"]
        if options.recompute:
            read = ["q", "k", "v"]
        elif ranks.size > 1 and options.is_traced:
            read = []
        elif ranks.size > 1:
            read = list(
                (ctx.planned or passes.planned(x, x.q, ctx.geometry, options, ranks))[0].saved
            )
        # Q, K, V and the output are dropped if the backward reads them in another form.
        kept = [
            None if name in ("q", "k", "v", "out") and name not in read else each
            for name, each in [*zip(x._fields[:_SAVED], x, strict=False), *named.items()]
        ]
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
        if ctx.planned is not None and _is_unobserved(dout, dlse, *kept):
            found = passes.backward(ctx.planned, *given, of, options, ctx.ranks, ctx.number)
        else:
            *sizes, batch_major = of
            constants = compiled.constants(options, ctx.ranks)
            found = compiled.attend_backward(*given, sizes, batch_major, *constants)
        dq, dk, dv, *more = found
        needs_dsinks = ctx.needs_input_grad[Inputs._fields.index("sinks")]
        dbias, dsinks = (
            more[0] if options.bias_needs_grad else None,
            more[-1] if needs_dsinks else None,
        )
        return dq, dk, dv, dbias, dsinks, None


@torch._disable_dynamo
def _with_autograd(x: Inputs, options: Options, ranks: Ranks) -> Sequence[Tensor]:
    differentiable, others = x[:_DIFFERENTIABLE], x[_DIFFERENTIABLE:]
    refuse_tangents("Attention", differentiable)
    if options.needs_grad:
        return _Attend.apply(*differentiable, (others, options, ranks))
    if torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in differentiable
    ):
        raise RuntimeError("This call of attention was traced without gradients. Trace it again.")
    return _forward(x, options, ranks)[1]


def attend(x: Inputs, options: Options, ranks: Ranks) -> Sequence[Tensor]:
    """The results begin with those of `passes.result_names`."""
    if options.is_traced or torch._C._is_torch_function_mode_enabled() or not _is_unobserved(*x):
        return compiled.attend(*x, *compiled.constants(options, ranks))
    return _with_autograd(x, options, ranks)


compiled.library.impl(
    "attend", lambda *given: _with_autograd(*compiled.call_of(*given)), "Autograd"
)
