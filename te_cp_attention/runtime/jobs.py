"""From the operator's arguments to a program and its passes, which all layers of a step share."""

from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from ..backends.hardware import hardware_of
from ..backends.protocol import Request, Traits
from ..backends.selection import (
    Allowed,
    NoKernelError,
    allowed_under,
    require_kernel,
    takes_irregular_tiles,
)
from ..layout import forget_layouts, stripes_for
from ..mask import Contents
from ..plan.planner import plan
from ..plan.problem import Placement, Problem, Side, Tensors
from ..plan.program import MAX_LOGIT, Program, Q
from ..rowops import sum_dtype
from .interpreter import Pass
from .views import Setting, Slots

# Packs change with every microbatch. Their jobs must last until the recompute of each microbatch
# in flight, and must not push out the dense ones, which are used for the whole run.
PACKED_JOBS_KEPT = 64
DENSE_JOBS_KEPT = 256


class Options(NamedTuple):
    """All of a call that is no tensor. Only literals, so that a compiled graph can carry them."""

    scale: float
    softcap: float
    dropout: float
    link_gb_per_s: float | None
    bias_type: str
    layout: str  # a name; empty if a `Layout` is given
    comm_type: str
    backend: str
    switches: str  # TransformerEngine's variables, if they restrict the backend
    deterministic: bool
    return_lse: bool
    max_logit: bool
    recompute: bool  # save only the inputs, and run the forward again in backward
    check_ranks: bool | None
    # The rest is not the caller's to say.
    groups: str = ""
    tracker: int = 0
    needs_grad: bool = False
    bias_needs_grad: bool = False
    is_traced: bool = False  # so what is saved must have sizes that no mask changes


class Order(NamedTuple):
    """Everything that a job depends on."""

    mask: bytes
    layout: bytes | str
    size: int
    rows: int  # of this rank's queries
    keys: int
    tensors: Tensors
    placement: Placement
    options: Options
    device: torch.device
    dtype: torch.dtype
    bias_dtype: torch.dtype | None
    slope_rows: int
    batch_major: bool
    seed_on_device: bool
    is_inference: bool  # under `torch.inference_mode`, where no recompute can follow


@dataclass(frozen=True)
class Job:
    program: Program
    setting: Setting
    passes: tuple[Pass, Pass]

    def forward(self, slots: Slots) -> None:
        program, q = self.program, slots[Q]
        if self.setting.traits.max_logit:
            slots[MAX_LOGIT] = q.new_full(q.shape[2:3], -torch.inf, dtype=sum_dtype(q.dtype))
        results = [program.out, program.lse or program.out, *program.saved]
        self.passes[0].run(program.forward, results, slots)

    def backward(self, slots: Slots) -> list[Tensor]:
        self.passes[1].run(self.program.backward, self.program.gradients, slots)
        return [slots[place.buffer] for place in self.program.gradients]


def problem_of(mask: Contents, layout: bytes | str, size: int, tensors: Tensors) -> Problem:
    def side(offsets: np.ndarray) -> Side:
        return Side(offsets, stripes_for(layout, mask, offsets, size))

    queries = side(mask.query_offsets)
    keys = (
        queries if np.array_equal(mask.query_offsets, mask.key_offsets) else side(mask.key_offsets)
    )
    return Problem(mask.slices, queries, keys, mask.diagonals, mask.packed, tensors, mask.paths)


def _check_sizes(mask: Contents, order: Order) -> None:
    tokens, size = (int(mask.query_offsets[-1]), int(mask.key_offsets[-1])), order.size
    if tokens != (order.rows * size, order.keys * size):
        ranks = f" on each of {size} ranks. The mask is global" if size > 1 else ". The mask"
        raise ValueError(
            f"mask covers {tokens[0]} tokens, but q has {order.rows} and k has {order.keys}{ranks}"
            f"{', and' * (size > 1)} must cover every token; count padding in cu_seqlens_padded."
        )
    # Rows past a pack's last offset are one more document, which is empty and has no slopes.
    documents = len(mask.diagonals)
    has_tail = not mask.slices.size or mask.slices.document[-1] < documents - 1
    documents = documents if mask.paths is None else int(mask.paths.tree.max()) + 1
    sequences = (documents, documents - has_tail) if mask.packed else (order.tensors.batch,)
    if order.slope_rows not in (0, 1, *sequences):
        raise ValueError(
            f"alibi_slopes has {order.slope_rows} rows, for {sequences[0]} sequences. Pass "
            f"[{order.tensors.heads}], or [{sequences[0]}, {order.tensors.heads}]."
        )


_programs: WeakValueDictionary[tuple[object, ...], Program] = WeakValueDictionary()


def _traits_to_try(order: Order) -> list[Traits]:
    """Those of training come first, and the call's own last.

    A reentrant recompute first runs without gradients. Another kernel would round differently, so
    that a router could choose other experts in the second run, and it would drop other weights.
    """
    tensors, options = order.tensors, order.options
    own = Traits(
        hardware_of(order.device),
        order.dtype,
        tensors.qk_dim,
        tensors.v_dim,
        needs_grad=options.needs_grad,
        deterministic=options.deterministic,
        dropout=tensors.dropout,
        softcap=options.softcap > 0,
        bias=None if options.bias_type == "no_bias" else options.bias_type,
        bias_needs_grad=options.bias_needs_grad,
        mask=tensors.hidden is not None,
        max_logit=options.max_logit,
        seed_on_device=order.seed_on_device,
        bias_dtype=order.bias_dtype,
    )
    if order.is_inference:
        return [own]
    training = own._replace(needs_grad=True)
    with_bias = training._replace(bias_may_need_grad=order.bias_dtype is not None)
    return list(dict.fromkeys([with_bias, training, own]))


def planned_tensors(order: Order) -> Tensors:
    """With what the planner must know of this rank's kernel."""
    tensors, allowed = order.tensors, allowed_under(order.options.backend, order.options.switches)
    is_packed, traits = Contents.is_packed(order.mask), _traits_to_try(order)[0]
    irregular = is_packed and takes_irregular_tiles(traits, *tensors[1:3], allowed)
    return tensors._replace(irregular=irregular)


def _feasible_traits(program: Program, order: Order, allowed: Allowed) -> Traits:
    def require_kernels(traits: Traits) -> Traits:
        for shape, heads, kv_heads in program.demands:
            if not shape.irregular:  # That is this rank's own choice, so it must not raise alone.
                request = Request(traits, shape, order.tensors.batch, heads, kv_heads)
                require_kernel(request, allowed)
        return traits

    *preferred, own = _traits_to_try(order)
    for traits in preferred:
        with suppress(NoKernelError):  # A named backend may have only this call's forward.
            return require_kernels(traits)
    return require_kernels(own)


def job_of(program: Program, order: Order) -> Job:
    """It raises, on every rank alike and before any message, if no allowed kernel can run it."""
    options = order.options
    allowed = allowed_under(options.backend, options.switches)
    traits = _feasible_traits(program, order, allowed)
    lse_by_token = Contents.is_packed(order.mask) and not options.return_lse
    setting = Setting(order.device, traits, allowed, *options[:3], order.batch_major, lse_by_token)
    return Job(program, setting, (Pass(setting), Pass(setting)))


def _new_job(order: Order) -> Job:
    mask = Contents.of(order.mask)
    _check_sizes(mask, order)
    order = order._replace(tensors=planned_tensors(order))
    program = _programs.get(order[:7])
    if program is None:
        problem = problem_of(mask, order.layout, order.size, order.tensors)
        program = _programs[order[:7]] = plan(problem, order.placement)
    return job_of(program, order)


_packed_job = lru_cache(PACKED_JOBS_KEPT)(_new_job)
_dense_job = lru_cache(DENSE_JOBS_KEPT)(_new_job)


def job_for(order: Order) -> Job:
    return (_packed_job if Contents.is_packed(order.mask) else _dense_job)(order)


def forget_plans() -> None:
    _packed_job.cache_clear()
    _dense_job.cache_clear()
    _programs.clear()
    forget_layouts()
