"""`torch.ops.te_cp_attention.attend` and its backward, for eager and compiled code alike.

It returns the output; the LSE, flat, if it is asked for or there is no CP; the greatest scores, if
asked for; the call's number, if ranks compare it; dropout's seed, if any; and then whatever else
the backward needs.
"""

import ast
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..encoding import content_of
from ..plan import program as buffers
from ..plan.problem import Placement, Tensors
from ..randomness import seed_of_rank, with_tracker
from ..rowops import sum_dtype
from . import pieces, rehearsal, saving
from .agreement import agreement, backward_of, is_checked, sharing_errors
from .facts import facts_of
from .groups import Ranks, link_between, ranks_named
from .jobs import Job, Options, Order, job_for
from .tracing import refuse_second_derivative, refuse_tangents
from .trackers import getter_of
from .views import Slots

library = torch.library.Library("te_cp_attention", "DEF")
# They read masks on the host, and cache what they upload.
TAGS = (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else ()
_CONSTANTS = "float scale, float softcap, float dropout, float? link_gb_per_s, str options"
library.define(
    "attend(Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? sinks, Tensor? hidden, "
    f"Tensor? slopes, Tensor? seed, Tensor mask, Tensor? layout, Tensor? layer, {_CONSTANTS})"
    " -> Tensor[]",
    tags=TAGS,
)
library.define(
    "attend_backward(Tensor dout, Tensor? dlse, Tensor?[] inputs, Tensor?[] results, "
    f"SymInt[] sizes, bool batch_major, {_CONSTANTS}) -> Tensor[]",
    tags=TAGS,
)
attend = torch.ops.te_cp_attention.attend.default
_attend_backward = torch.ops.te_cp_attention.attend_backward.default


class Inputs(NamedTuple):
    """The first seven are numbered as a program's buffers are."""

    q: Any
    k: Any
    v: Any
    bias: Tensor | None
    sinks: Tensor | None
    hidden: Tensor | None
    slopes: Tensor | None
    seed: Tensor | None
    mask: Tensor
    layout: Tensor | None
    layer: Tensor | None  # Its number. As an int, it would compile each layer anew.


_INPUTS = len(Inputs._fields)
_SAVED = Inputs._fields.index("mask")  # The rest are small and on the host: no hook's business.
_PLAIN = frozenset([Tensor, torch.nn.Parameter, type(None)])
Sizes = tuple[list[int], bool]  # and whether the tensors are batch-major


def constants(options: Options, *context: object) -> tuple[Any, ...]:
    """The numbers that the compiler may treat as symbols, and the rest as one string."""
    return *options[:4], ", ".join([f"{value!r}" for value in (*options[4:14], *context)])


@lru_cache(maxsize=1024)
def _options(*given: Any) -> Options:
    return Options(*given[:4], *ast.literal_eval(given[4]))


def _sizes_of(x: Inputs) -> Sizes:
    """What the backward must know of Q, K and V, which it may not get."""
    (rows, batch, heads, qk_dim), (keys, _, kv_heads, v_dim) = x.q.shape, x.v.shape
    batch_major = batch > 1 and x.q.stride(1) > x.q.stride(0)
    return [rows, keys, batch, heads, kv_heads, qk_dim, v_dim], bool(batch_major)


def _order(
    x: Inputs, like: Tensor, sizes: Sequence[int], batch_major: bool, options: Options, ranks: Ranks
) -> Order:
    _, _, _, bias, sinks, hidden, slopes, seed, mask, layout, _ = x
    rows, keys, batch, heads, kv_heads, qk_dim, v_dim = sizes
    tensors = Tensors(
        *(batch, heads, kv_heads, qk_dim, v_dim),
        like.element_size(),
        None if bias is None else (bias.size(1), bias.size(2)),
        None if hidden is None else (hidden.size(1), hidden.size(2)),
        options.bias_needs_grad,
        slopes is not None,
        sinks is not None,
        seed is not None,
        options.return_lse,
    )
    placement = Placement()
    if ranks.size > 1:
        link = options.link_gb_per_s or link_between(ranks)
        placement = Placement(ranks.rank, options.comm_type, ranks.a2a_size, link)
    return Order(
        content_of(mask),
        options.layout if layout is None else content_of(layout),
        ranks.size,
        rows,
        keys,
        tensors,
        placement,
        options,
        like.device,
        like.dtype,
        None if bias is None else bias.dtype,
        0 if slopes is None else slopes.size(0),
        batch_major,
        seed is not None and seed.is_cuda,
        not options.needs_grad and torch.is_inference_mode_enabled(),
    )


def _slots(x: Inputs, seed: Tensor | None, ranks: Ranks) -> Slots:
    slots: Slots = dict(enumerate(x[:7]))
    slots[buffers.HEAD_GROUP], slots[buffers.KEY_GROUP] = ranks.groups
    if seed is not None:
        slots[buffers.SEED] = seed_of_rank(seed, ranks.rank)
    return slots


def _on_device_of(x: Tensor) -> AbstractContextManager[Any]:
    """cuDNN and Triton launch on the current device, not on that of their arguments."""
    elsewhere = x.is_cuda and x.get_device() != torch.cuda.current_device()
    return torch.cuda.device(x.device) if elsewhere else nullcontext()


def _run_forward(x: Inputs, sizes: Sizes, options: Options, ranks: Ranks) -> tuple[Job, list[Any]]:
    order, seed = _order(x, x.q, *sizes, options, ranks), x.seed
    checks: AbstractContextManager[int | None] = nullcontext()
    if is_checked(ranks, options.check_ranks):
        with sharing_errors(ranks, options.check_ranks):
            job = job_for(order)
        facts = facts_of(order, job.program.strategy, x)
        checks = agreement(ranks, options.check_ranks, facts, order.device)
    else:
        job = job_for(order)
    if seed is not None and options.is_traced:
        seed = with_tracker(seed, x.q.device, getter_of(options.tracker))
    slots = _slots(x, seed, ranks)
    with _on_device_of(x.q), checks as number:
        if not job.passes[0].bound and rehearsal.is_due(order):
            rehearsal.rehearse(order, slots)
        job.forward(slots)
        results = saving.results_of(job, slots, options, ranks.size)
        if options.max_logit:
            for group in ranks.distinct_groups:
                dist.all_reduce(slots[buffers.MAX_LOGIT], dist.ReduceOp.MAX, group=group)
            results.append(slots[buffers.MAX_LOGIT])
    if number is not None:  # It is saved as the others are, so a recompute renews it on all ranks.
        results.append(torch.full((), number, dtype=torch.int64, device="cpu"))
    if seed is not None:  # The backward must use this one, even if a recompute draws another.
        results.append(seed.clone())
    return job, results + saving.others_of(job, slots, options, order)


@torch._disable_dynamo
def _forward(*arguments: Any) -> list[Tensor]:
    x, options = Inputs(*arguments[:_INPUTS]), _options(*arguments[_INPUTS:])
    return _run_forward(x, _sizes_of(x), options, ranks_named(options.groups))[1]


def _fake_forward(*arguments: Any) -> list[Tensor]:
    x, options = Inputs(*arguments[:_INPUTS]), _options.__wrapped__(*arguments[_INPUTS:])
    (sizes, batch_major), ranks = _sizes_of(x), ranks_named(options.groups)
    rows, _, batch, heads, _, _, v_dim = sizes
    results, wide = (
        [saving.new_rows(x.q, (rows, batch, heads, v_dim), batch_major)],
        sum_dtype(x.q.dtype),
    )
    if saving.names_lse(options, ranks.size):
        results.append(x.q.new_empty(rows * batch * heads, dtype=wide))
    if options.max_logit:
        results.append(x.q.new_empty(heads, dtype=wide))
    if is_checked(ranks, options.check_ranks):
        results.append(torch.empty((), dtype=torch.int64, device="cpu"))
    if x.seed is not None:
        results.append(torch.empty_like(x.seed))
    if saving.is_in_one_buffer(options, ranks.size):
        room = saving.room_for(sizes, x.q.dtype, options)
        results.append(x.q.new_empty(room, dtype=torch.uint8))
    return results


def _number_at(options: Options, ranks: Ranks) -> int:
    return 1 + saving.names_lse(options, ranks.size) + options.max_logit


def _named_results(x: Inputs, options: Options, ranks: Ranks) -> int:
    """How many come before the buffers that only the backward knows."""
    has_number = is_checked(ranks, options.check_ranks)
    return _number_at(options, ranks) + has_number + (x.seed is not None)


@torch._disable_dynamo
def _run_backward(
    job: Job,
    dout: Tensor,
    dlse: Tensor | None,
    x: Inputs,
    results: Sequence[Any],
    options: Options,
    ranks: Ranks,
    first_run: Tensor | None = None,
) -> list[Tensor]:
    """`first_run` is the number that the forward had, before any recompute gave it another."""
    named = _named_results(x, options, ranks)
    slots = _slots(x, None if x.seed is None else results[named - 1], ranks)
    checks: AbstractContextManager[int | None] = nullcontext()
    if is_checked(ranks, options.check_ranks):
        number = results[_number_at(options, ranks)]
        facts = backward_of(int(number), None if first_run is None else int(first_run))
        checks = agreement(ranks, options.check_ranks, facts, dout.device)
    with _on_device_of(dout), checks:
        if options.recompute:
            job.forward(slots)
        else:
            saving.restore(job, slots, results, named, options, ranks.size)
        slots[buffers.DOUT] = dout
        if dlse is not None:
            slots[buffers.DLSE] = saving.shaped_lse(job, dlse.contiguous())
        if x.sinks is not None:
            slots[buffers.DSINKS] = torch.zeros_like(x.sinks)
        gradients = job.backward(slots)
    if options.is_traced:  # The compiler relies on the strides that the fake operator reports.
        gradients[:3] = [saving.in_order(each, job.setting.batch_major) for each in gradients[:3]]
        gradients[3:] = [each.contiguous() for each in gradients[3:]]
    return gradients + ([] if x.sinks is None else [slots[buffers.DSINKS]])


@torch._disable_dynamo
def _backward(
    dout: Tensor, dlse: Tensor | None, inputs: list[Any], results: list[Any], *others: Any
) -> list[Tensor]:
    x, options = Inputs(*inputs), _options(*others[2:])
    ranks = ranks_named(options.groups)
    job = job_for(_order(x, dout, others[0], others[1], options, ranks))
    return _run_backward(job, dout, dlse, x, results, options, ranks)


def _fake_backward(dout: Tensor, _: Any, inputs: list[Any], __: Any, *others: Any) -> list[Tensor]:
    x, (rows, keys, batch, heads, kv_heads, qk_dim, v_dim) = Inputs(*inputs), others[0]
    shapes = (
        (rows, batch, heads, qk_dim),
        (keys, batch, kv_heads, qk_dim),
        (keys, batch, kv_heads, v_dim),
    )
    more = [x.bias if _options.__wrapped__(*others[2:]).bias_needs_grad else None, x.sinks]
    gradients = [saving.new_rows(dout, shape, others[1]) for shape in shapes]
    return gradients + [each.new_empty(each.shape) for each in more if each is not None]


def _is_unobserved(*tensors: Tensor | None) -> bool:
    """Whether the dispatcher would only call us back, which takes as long as a small kernel."""
    return not torch._C._len_torch_dispatch_stack() and _PLAIN.issuperset(map(type, tensors))


class _Attend(torch.autograd.Function):
    """Per-call state lives on the context, so that calls may interleave."""

    @staticmethod
    def forward(ctx: Any, q: Any, k: Any, v: Any, bias: Any, sinks: Any, rest: Any) -> Any:
        x, ctx.constants = Inputs(q, k, v, bias, sinks, *rest[:6]), rest[6:]
        options, sizes = ctx.options, ctx.sizes = _options(*ctx.constants), _sizes_of(x)
        ranks, job = ranks_named(options.groups), None
        with torch._C._AutoDispatchBelowAutograd():
            if _is_unobserved(*x):
                job, results = _run_forward(x, sizes, options, ranks)
            else:
                results = attend(*x, *ctx.constants)
        ctx.ranks, ctx.job, ctx.encoded, kept = ranks, job, x[_SAVED:], [*x[:_SAVED], *results]
        # Q, K, V and the output are kept unless the backward reads them in another form.
        if options.recompute or saving.is_in_one_buffer(options, ranks.size):
            unread = [_SAVED] if options.recompute else [0, 1, 2, _SAVED]
        elif ranks.size == 1:
            unread = []
        else:
            program = (job or job_for(_order(x, q, *sizes, options, ranks))).program
            read = {place.buffer for place in program.saved}
            places = {0: buffers.Q, 1: buffers.K, 2: buffers.V, _SAVED: program.out.buffer}
            unread = [at for at, buffer in places.items() if buffer not in read]
        for at in unread:
            kept[at] = None
        others = len(kept) if options.is_traced else _SAVED + _named_results(x, options, ranks)
        in_pieces, ctx.wholes = pieces.split(kept[others:], len(q))
        ctx.save_for_backward(*kept[:others], *in_pieces)
        is_numbered = is_checked(ranks, options.check_ranks)
        ctx.number = results[_number_at(options, ranks)] if is_numbered else None
        ctx.mark_non_differentiable(*results[1 + options.return_lse :])
        ctx.set_materialize_grads(False)
        ctx.like = results[0].dtype, results[0].device
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, *others: Tensor | None) -> tuple[Any, ...]:
        refuse_second_derivative("Attention")
        kept = pieces.rejoin(ctx.saved_tensors, ctx.wholes)
        rows, _, batch, heads, _, _, v_dim = ctx.sizes[0]
        (dtype, device), options, dlse = ctx.like, ctx.options, None
        # Whichever results this rank's loss used, it must send the same messages as the others.
        if dout is None:
            dout = torch.zeros(rows, batch, heads, v_dim, dtype=dtype, device=device)
        if options.return_lse and (dlse := others[0]) is None:
            dlse = torch.zeros(rows * batch * heads, dtype=sum_dtype(dtype), device=device)
        x, results = Inputs(*kept[:_SAVED], *ctx.encoded), kept[_SAVED:]
        if ctx.job is not None and _is_unobserved(dout, dlse, *kept):
            found = _run_backward(ctx.job, dout, dlse, x, results, options, ctx.ranks, ctx.number)
        else:
            found = _attend_backward(dout, dlse, x, results, *ctx.sizes, *ctx.constants)
        dbias = found[3] if options.bias_needs_grad else None
        return *found[:3], dbias, found[-1] if ctx.needs_input_grad[buffers.SINKS] else None, None


@torch._disable_dynamo
def _with_autograd(*arguments: Any) -> Sequence[Tensor]:
    """By hand, as `register_autograd` would take longer than a small call's kernels."""
    refuse_tangents("Attention", arguments[:5])
    if _options(*arguments[_INPUTS:]).needs_grad:
        return _Attend.apply(*arguments[:5], arguments[5:])
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in arguments[:5]):
        raise RuntimeError("This call of attention was traced without gradients. Trace it again.")
    with torch._C._AutoDispatchBelowAutograd():
        return attend(*arguments)


# Other ranks wait for its messages, even if this one never uses the result.
torch.fx.node.has_side_effect(attend)
library.impl("attend", _forward, "CompositeExplicitAutograd")
library.impl("attend", _with_autograd, "Autograd")
library.impl("attend_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("te_cp_attention::attend", _fake_forward, lib=library)
torch.library.register_fake("te_cp_attention::attend_backward", _fake_backward, lib=library)
