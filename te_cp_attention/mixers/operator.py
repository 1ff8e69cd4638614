"""A mixer as a function that autograd can differentiate, for eager and compiled code alike.

The compiler, selective checkpointing and other dispatch modes see `torch.ops.te_cp_attention.mix`
and its backward.
"""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from ..runtime import pieces
from ..runtime.compiled import TAGS, library, literals
from ..runtime.groups import name_of, ranks_named
from ..runtime.operator import is_unobserved, needs_grad
from ..runtime.tracing import refuse_second_derivative, refuse_tangents
from . import passes
from .passes import Call, Options

_CALL = "Tensor mask, Tensor? layout, SymInt sequences, float scale, str groups, str options"
library.define(f"mix(Tensor[] operands, {_CALL}) -> Tensor[]", tags=TAGS)
library.define(
    f"mix_backward(Tensor?[] saved, Tensor dout, Tensor number, {_CALL}) -> Tensor[]", tags=TAGS
)
_mix = torch.ops.te_cp_attention.mix.default
_mix_backward = torch.ops.te_cp_attention.mix_backward.default


def _arguments(call: Call) -> tuple[Any, ...]:
    *given, ranks, (mixer, settings, *others) = call
    listed = ", ".join([f"{value!r}" for value in settings])
    rest = ", ".join([f"{value!r}" for value in others])
    return *given, name_of(ranks), f"{mixer!r}, ({listed}), {rest}"


def _call_of(*arguments: Any) -> Call:
    *given, groups, options = arguments
    return Call._make([*given, ranks_named(groups), Options(*literals(options))])


@torch._disable_dynamo
def _results(x: list[Tensor], call: Call) -> list[Tensor]:
    """The output, the number, and in eager code any more outputs or else what is saved.

    An operator returns neither None nor an operand, so a flat and empty tensor stands for both.
    """
    (out, *more), number, saved = passes.forward(x, call)
    if call.options.is_traced or not call.options.needs_grad:
        return [out, number, *more]
    new = (None if made is given else made for made, given in zip_longest(saved, x))
    return [out, number, *(out.new_empty(0) if made is None else made for made in new)]


def _fake_results(x: list[Tensor], *arguments: Any) -> list[Tensor]:
    form = passes.form_of(x, _call_of(*arguments).options)
    out = x[0].new_empty(form.shape, dtype=form.dtype)
    return [out, torch.empty((), dtype=torch.int64, device="cpu")]


def _fake_gradients(x: list[Tensor], dout: Tensor, number: Tensor, *arguments: Any) -> list[Tensor]:
    form = passes.form_of(x, _call_of(*arguments).options)
    return [each.new_empty(each.shape) for each in x[: form.gradients]]


@torch._disable_dynamo
def _gradients(saved: list[Any], dout: Tensor, number: Tensor, *arguments: Any) -> list[Tensor]:
    # The compiler relies on the strides that the fake operator reports.
    found = passes.backward(saved, dout, _call_of(*arguments), number, None)
    return [each.contiguous() for each in found]


def _forward(x: list[Tensor], call: Call) -> list[Tensor]:
    # Autograd must not know the output as a view, or the caller could not change it in place.
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return _results(x, call) if is_unobserved(*x) else _mix(x, *_arguments(call))


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *x: Tensor) -> tuple[Tensor, Tensor]:
        out, number, *made = _forward(list(x), call)
        new = [None if each.dim() == 1 and not len(each) else each for each in made]
        unchanged = [
            given if each is None else None for given, each in zip_longest(x, new[: len(x)])
        ]
        in_pieces, ctx.wholes = pieces.split(new, out.size(0))
        ctx.saves_output = passes.form_of(x, call.options).saves_output and bool(made)
        # The number is saved as the others are, so that a recompute renews it on all ranks.
        ctx.save_for_backward(number, out if ctx.saves_output else None, *unchanged, *in_pieces)
        ctx.call, ctx.first_run, ctx.operands = call, number, len(x)
        ctx.mark_non_differentiable(number)
        return out, number

    @staticmethod
    @torch._disable_dynamo
    def backward(ctx: Any, dout: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        refuse_second_derivative(ctx.call.options.mixer)
        number, out, *kept = pieces.rejoin(ctx.saved_tensors, ctx.wholes)
        pairs = zip_longest(kept[: ctx.operands], kept[ctx.operands :])
        saved = [given if made is None else made for given, made in pairs]
        saved += [out] * ctx.saves_output
        if is_unobserved(dout, *saved):
            found = passes.backward(saved, dout, ctx.call, number, ctx.first_run)
        else:
            found = _mix_backward(saved, dout, number, *_arguments(ctx.call))
        return None, *found, *[None] * (ctx.operands - len(found))


@torch._disable_dynamo
def _with_autograd(x: list[Tensor], call: Call) -> Sequence[Tensor]:
    refuse_tangents(call.options.mixer, x)
    if call.options.needs_grad:
        return _Mix.apply(call, *x)
    if any(map(needs_grad, x)):
        raise RuntimeError(
            f"This {call.options.mixer} was traced without gradients. Trace it again."
        )
    return _forward(x, call)


def mix(x: list[Tensor], call: Call) -> list[Tensor]:
    """The output, and any more, which only a mixer without gradients has."""
    is_seen = call.options.is_traced or torch._C._is_torch_function_mode_enabled()
    if is_seen or not is_unobserved(*x):
        out, _, *more = _mix(x, *_arguments(call))
    else:
        out, _, *more = _with_autograd(x, call)
    return [out, *more]


@torch._disable_dynamo
def _traced_with_autograd(x: list[Tensor], *arguments: Any) -> Sequence[Tensor]:
    return _with_autograd(x, _call_of(*arguments))


# Other ranks wait for its messages, even if this one never uses the result.
torch.fx.node.has_side_effect(_mix)
library.impl("mix", _traced_with_autograd, "Autograd")
library.impl("mix", lambda x, *given: _results(x, _call_of(*given)), "CompositeExplicitAutograd")
library.impl("mix_backward", _gradients, "CompositeExplicitAutograd")
torch.library.register_fake("te_cp_attention::mix", _fake_results, lib=library)
torch.library.register_fake("te_cp_attention::mix_backward", _fake_gradients, lib=library)
