"""One call under `torch.compile`: opaque operators that plan and execute at run time.

The graph holds the offsets only as tensors, so new documents do not recompile it.
"""

import ast
from collections.abc import Callable
from contextlib import nullcontext
from functools import lru_cache
from hashlib import blake2b
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..parallel import executor
from ..parallel.executor import Saved
from ..parallel.function import Job, on_device_of
from ..parallel.stages import Operands
from ..problem import Problem
from ..randomness import SEEDS, with_tracker
from ..rowops import sum_dtype
from ..sharding import MOST_TOKENS
from .agreement import agreement, facts_of, sharing_errors
from .boundaries import Boundaries
from .eager import gradients_wanted
from .jobs import Gradients, Hints, describe, job_for, placement_of
from .layouts import Arguments, Arranged, arrange, restore
from .ranks import Ranks, ranks_of
from .settings import Settings
from .trackers import getter_of

# The operands, the two sides' boundaries and the seed; then what is not a tensor.
_TENSORS = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? sinks, Tensor? mask, Tensor? slopes, "
    "Tensor? cu_q, Tensor? cu_q_padded, Tensor? q_mask, Tensor? cu_k, Tensor? cu_k_padded, "
    "Tensor? k_mask, Tensor? seed"
)
_CONSTANTS = (
    "str settings, float scale, float softcap, float dropout, float? link, SymInt left, "
    "SymInt right, str groups, int tracker, SymInt batch, bool wanted, bool of_bias"
)
_CONSTANT_COUNT = _CONSTANTS.count(",") + 1
_OPTIONS: dict[str, Any] = {"mutates_args": ()}
if hasattr(torch.Tag, "cudagraph_unsafe"):  # They read offsets on the host and cache tensors.
    _OPTIONS["tags"] = (torch.Tag.cudagraph_unsafe,)


@lru_cache(maxsize=256)
def _settings(text: str) -> Settings:
    return Settings(*ast.literal_eval(text))


def _encoded(settings: Settings) -> tuple[Any, ...]:
    """One string, and apart from it the numbers that the compiler may treat as symbols."""
    numbers = settings.scale, settings.softcap, settings.dropout, settings.link_gb_per_s
    rest = settings._replace(scale=0, softcap=0, dropout=0, link_gb_per_s=None, window=(0, 0))
    return (
        ", ".join([f"{value!r}" for value in rest]),
        *numbers,
        min(settings.window[0], MOST_TOKENS),
        min(settings.window[1], MOST_TOKENS),
    )


def _digest(problem: Problem) -> int:
    documents = problem.queries.fingerprint + problem.keys.fingerprint
    return int.from_bytes(blake2b(documents, digest_size=7).digest(), "little")


def _ranks_named(names: Any) -> Ranks:
    groups = [dist.distributed_c10d._resolve_process_group(name) for name in names.split()]
    return ranks_of(groups if len(groups) == 2 else next(iter(groups), None))


def _job(arguments: tuple[Any, ...], receipt: Tensor | None) -> tuple[Job, Operands, Tensor]:
    """The forward's receipt holds its seed and a digest of its documents. Backward presents it."""
    *tensors, seed, text, scale, softcap, dropout, link, left, right = arguments[:-5]
    group_names, tracker, batch, wanted, of_bias = arguments[-5:]
    settings = _settings(text)._replace(
        scale=scale, softcap=softcap, dropout=dropout, link_gb_per_s=link, window=(left, right)
    )
    ranks = _ranks_named(group_names)
    x = Operands(*tensors[:7])
    arranged = Arranged(x, Boundaries(*tensors[7:10]), Boundaries(*tensors[10:]), batch, settings)
    if seed is not None:
        seed = with_tracker(seed, x.q.device, getter_of(tracker)) if receipt is None else receipt[0]
    checks = receipt is None and settings.check_ranks and ranks.size > 1
    with agreement(ranks) if checks else nullcontext() as facts:
        problem, layout, sides = describe(arranged, ranks, Hints(), reader=0)
        placement = placement_of(settings, ranks, layout, save_moved=False)
        job = job_for(arranged, ranks, problem, placement, Gradients(wanted, of_bias), seed)
        if facts is not None:
            facts.update(facts_of(arranged, sides, placement, job, Gradients(wanted, of_bias)))
    if receipt is None:
        receipt = torch.tensor([0 if seed is None else int(seed), _digest(problem)], device="cpu")
    elif int(receipt[1]) != _digest(problem):
        raise RuntimeError(
            "cu_seqlens or a padding mask was overwritten between a compiled forward and its "
            "backward. Pass a new tensor for each microbatch."
        )
    return job, x, receipt


def _in_promised_order(x: Tensor, text: str) -> Tensor:
    """The compiler relies on the strides that the fake operators report."""
    if _settings(text).qkv_format == "bshd":
        return x.transpose(0, 1).contiguous().transpose(0, 1)
    return x.contiguous()


def _no_tensor(like: Tensor) -> Tensor:
    return like.new_empty(0, dtype=sum_dtype(like.dtype))


@torch.library.custom_op(
    "te_cp_attention::attend",
    schema=f"({_TENSORS}, {_CONSTANTS}) -> (Tensor, Tensor, Tensor, Tensor)",
    **_OPTIONS,
)
def _attend(*arguments: Any) -> tuple[Tensor, ...]:
    job, x, receipt = _job(arguments, None)
    with on_device_of(x.q):
        result = executor.forward(job.plan, job.groups, job.scoring, x)
    lse, max_logit = result.saved[0].lse, result.max_logit
    assert lse is not None
    out = _in_promised_order(result.out, arguments[-_CONSTANT_COUNT])
    return out, lse.contiguous(), receipt, _no_tensor(lse) if max_logit is None else max_logit


@_attend.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    q, v, text = arguments[0], arguments[2], arguments[-_CONSTANT_COUNT]
    lse = q.new_empty(q.shape[:3], dtype=sum_dtype(q.dtype))
    max_logit = lse.new_empty(q.size(2) if _settings(text).max_logit else 0)
    out = _in_promised_order(q.new_empty((*q.shape[:3], v.size(3))), text)
    return out, lse, torch.empty(2, dtype=torch.int64, device="cpu"), max_logit


@torch.library.custom_op(
    "te_cp_attention::attend_backward",
    schema=f"(Tensor dout, Tensor? out, Tensor? lse, Tensor receipt, {_TENSORS}, {_CONSTANTS}) -> "
    "(Tensor, Tensor, Tensor, Tensor, Tensor)",
    **_OPTIONS,
)
def _attend_backward(
    dout: Tensor, out: Any, lse: Any, receipt: Tensor, *arguments: Any
) -> tuple[Tensor, ...]:
    (plan, groups, scoring, recompute), x, _ = _job(arguments, receipt)
    moved = [Saved(None, None, None, None, None)] * len(plan.waves)
    saved, states = [Saved(x.q, x.k, x.v, out, lse), *moved], list[Any]()
    with on_device_of(dout):
        if recompute:
            _, _, saved, states = executor.forward(plan, groups, scoring, x)
        grads = executor.backward(plan, groups, scoring, x, saved, states, dout)
    dbias = (
        grads.bias.contiguous() if arguments[-1] and grads.bias is not None else _no_tensor(dout)
    )
    dsinks = _no_tensor(dout) if grads.sinks is None else grads.sinks
    return (
        *(_in_promised_order(grad, arguments[-_CONSTANT_COUNT]) for grad in grads[:3]),
        dbias,
        dsinks,
    )


@_attend_backward.register_fake
def _(dout: Tensor, out: Any, lse: Any, receipt: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    x, text = Operands(*arguments[:7]), arguments[-_CONSTANT_COUNT]
    dbias = (
        x.bias.new_empty(x.bias.shape) if arguments[-1] and x.bias is not None else _no_tensor(dout)
    )
    dsinks = _no_tensor(dout) if x.sinks is None else x.sinks.new_empty(x.sinks.shape)
    return *(_in_promised_order(each.new_empty(each.shape), text) for each in x[:3]), dbias, dsinks


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.constants = inputs[-_CONSTANT_COUNT:]
    results = (None, None) if _settings(ctx.constants[0]).recompute else output[:2]
    ctx.save_for_backward(*results, output[2], *inputs[:-_CONSTANT_COUNT])
    ctx.mark_non_differentiable(*output[1:])


def _backward(ctx: Any, dout: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    grads = _attend_backward(dout, *ctx.saved_tensors, *ctx.constants)
    return tuple(grads[at] if needed else None for at, needed in enumerate(ctx.needs_input_grad))


_attend.register_autograd(_backward, setup_context=_save)


@torch.compiler.assume_constant_result
def _share_refusal(names: str) -> None:
    """Runs during tracing. The other ranks are waiting to compare, and this one has no graph."""
    with sharing_errors(_ranks_named(names), check_ranks=True):
        raise ValueError("its arguments were refused. Run it without torch.compile to see why.")


def attend(
    resolve: Callable[[], tuple[Arguments, Settings, Hints]],
    ranks: Ranks,
    check_ranks: bool,
    tracker: int,
) -> tuple[Tensor, Tensor | None]:
    heads, keys = ranks.groups
    groups = [heads] if heads is keys else [heads, keys]
    names = " ".join([group.group_name for group in groups if group is not None])
    try:
        given, settings, _ = resolve()
        arranged = arrange(given, settings, ranks)
    except Exception:
        if check_ranks and ranks.size > 1:
            _share_refusal(names)
        raise
    x, seed = arranged.operands, None
    if settings.dropout:  # A draw that the compiler sees, so that its own recompute replays it.
        seed = torch.randint(SEEDS, (), device="cpu")
    constants = *_encoded(arranged.settings), names, tracker, arranged.batch, *gradients_wanted(x)
    out, _, _, max_logit = _attend(*x, *arranged.queries, *arranged.keys, seed, *constants)
    return restore(out, arranged), max_logit if settings.max_logit else None
