"""The one autograd Function. Per-call state lives on its context, so calls may interleave."""

from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ..backends.protocol import Request
from ..backends.selection import require_kernel
from ..capture import is_capturing, keep_for_replay
from ..sharding import refuse_second_derivative
from . import executor
from .executor import Groups, Saved
from .plan import Plan
from .stages import Operands, Scoring


class Job(NamedTuple):
    plan: Plan
    groups: Groups
    scoring: Scoring
    recompute: bool = False  # save only the inputs, and run the forward again in backward


def check_job(job: Job, batch: int) -> None:
    """Raise, on every rank alike and before any message, if no allowed kernel can run the job."""
    for wave in job.plan.waves:
        heads = wave.heads.stop - wave.heads.start
        for shape in wave.schedule.shapes:
            request = Request(job.scoring.traits, shape, batch, heads, wave.kv_heads)
            require_kernel(request, job.scoring.allowed)
    if is_capturing():
        keep_for_replay(job.plan)


def on_device_of(x: Tensor) -> AbstractContextManager[Any]:
    """cuDNN and Triton launch on the current device, not on that of their arguments."""
    elsewhere = x.is_cuda and x.get_device() != torch.cuda.current_device()
    return torch.cuda.device(x.device) if elsewhere else nullcontext()


def unwatched() -> AbstractContextManager[Any]:
    """Hide the block's operators from dispatch modes, as those inside any torch kernel are.

    Selective checkpointing would keep results that are then changed in place, and it expects a
    rerun to call the same operators, which caches prevent.
    """
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()


@lru_cache(maxsize=64)
def _only_a_shape(shape: torch.Size) -> Tensor:
    return torch.empty(shape, device="meta")


class Attention(torch.autograd.Function):
    """Compiled autograd must not trace the executor, whose compiled parts no tape would see."""

    @staticmethod
    @torch._disable_dynamo
    def forward(ctx: Any, job: Job, *operands: Any) -> tuple[Tensor, Tensor | None]:
        x = Operands(*operands)
        with on_device_of(x.q), unwatched():
            result = executor.forward(job.plan, job.groups, job.scoring, x)
        saved = [Saved(x.q, x.k, x.v, None, None)] if job.recompute else result.saved
        ctx.save_for_backward(*x[3:], *(tensor for group in saved for tensor in group))
        ctx.job, ctx.states, ctx.shapes = job, result.states, [each.shape for each in x[:3]]
        if result.max_logit is not None:
            ctx.mark_non_differentiable(result.max_logit)
        return result.out, result.max_logit

    @staticmethod
    @torch._disable_dynamo
    def backward(ctx: Any, dout: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("Attention")
        (plan, groups, scoring, recompute), states = ctx.job, ctx.states
        bias, sinks, mask, slopes, *tensors = ctx.saved_tensors
        width = len(Saved._fields)
        saved = [Saved(*tensors[at : at + width]) for at in range(0, len(tensors), width)]
        q, k, v = (
            _only_a_shape(shape) if kept is None else kept
            for kept, shape in zip(saved[0], ctx.shapes, strict=False)
        )
        x = Operands(q, k, v, bias, sinks, mask, slopes)
        with on_device_of(dout):
            if recompute:
                _, _, saved, states = executor.forward(plan, groups, scoring, x)
            return None, *executor.backward(plan, groups, scoring, x, saved, states, dout)
