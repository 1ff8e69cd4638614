"""Compare attention under context parallelism (CP) with the same attention without it.

Both are measured against a run in a wider dtype. CP passes if its error is a small multiple of the
error without CP, so the bound tightens with the kernel and is no loose constant.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .attention import DotProductAttention
from .layout import ZIGZAG
from .sharding import shard

ERROR_MULTIPLE = 3.0
# Two sound 16-bit results differ by under one epsilon. A misplaced or missing block gives tens.
SAME_DTYPE_EPSILONS = 4

# Given the group, or None for no CP. Every call must give the same parameters, and no dropout.
ModuleFactory = Callable[[dist.ProcessGroup | None], DotProductAttention]
# The output and the gradients by name, each with its heads flattened.
Results = dict[str, Tensor]


class Inputs(NamedTuple):
    """In the module's `qkv_format`. For `compare` they are whole, and the same on every rank."""

    q: Tensor
    k: Tensor
    v: Tensor
    dout: Tensor  # of the output's shape, or with the heads apart


@dataclass(frozen=True)
class Error:
    """Relative L2 errors of one tensor, over all of it or of its worst token."""

    tensor: str
    measure: str
    with_cp: float
    without_cp: float
    bound: float

    @property
    def passed(self) -> bool:
        # A kernel that is wrong without CP would otherwise excuse itself with it.
        return self.with_cp <= self.bound and self.without_cp <= self.bound

    def __str__(self) -> str:
        return (
            f"{self.tensor} ({self.measure}) is off by {self.with_cp:.1e} with CP and "
            f"{self.without_cp:.1e} without; the bound is {self.bound:.1e}."
        )


@dataclass(frozen=True)
class Comparison:
    """The same on every rank."""

    errors: tuple[Error, ...]

    @property
    def passed(self) -> bool:
        return all(error.passed for error in self.errors)


@dataclass(frozen=True)
class Baseline:
    """The runs without CP. Modules that differ only in `cp_comm_type` can share one."""

    exact: Results
    without_cp: Results


_PER_TOKEN = "out", "dq", "dk", "dv"


def length_arguments(cu_seqlens: Tensor | None, cu_seqlens_padded: Tensor | None) -> dict[str, Any]:
    return {
        **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_kv"), cu_seqlens),
        **dict.fromkeys(("cu_seqlens_q_padded", "cu_seqlens_kv_padded"), cu_seqlens_padded),
    }


def results_of(module: DotProductAttention, inputs: Inputs, lengths: dict[str, Any]) -> Results:
    leaves = [x.detach().requires_grad_() for x in inputs[:3]]
    parameters = dict(module.to(inputs.q.device).named_parameters())
    with torch.enable_grad():
        out = module(*leaves, **lengths)
        out = out if isinstance(out, Tensor) else out[0]
    wanted = [*leaves, *parameters.values()]
    dq, dk, dv, *others = torch.autograd.grad(out, wanted, inputs.dout.reshape(out.shape))
    per_token = out.detach(), dq.flatten(-2), dk.flatten(-2), dv.flatten(-2)
    names = *_PER_TOKEN, *(f"d{name}" for name in parameters)
    return dict(zip(names, (*per_token, *others), strict=True))


def baseline_of(
    make_module: ModuleFactory,
    inputs: Inputs,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_padded: Tensor | None = None,
) -> Baseline:
    """Attention over the whole sequence on this one device, twice. Sends nothing."""
    lengths = length_arguments(cu_seqlens, cu_seqlens_padded)
    wide = torch.float32 if inputs.q.element_size() == 2 else torch.float64
    reference = make_module(None).to(wide)
    reference.backend, reference.deterministic = "sdpa", False
    exact = results_of(reference, Inputs(*(x.to(wide) for x in inputs)), lengths)
    return Baseline(exact, results_of(make_module(None), inputs, lengths))


def _token_norms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1).double().nan_to_num(torch.inf)


def _relative_errors(gaps: Tensor, sizes: Tensor) -> tuple[float, float]:
    """Overall and of the worst token, which one wrong row in a long sequence cannot hide in."""
    typical = sizes.square().mean().sqrt().clamp_min(torch.finfo(torch.float32).tiny)
    overall, worst = gaps.square().mean().sqrt() / typical, (gaps / (sizes + typical)).max()
    return overall.item(), worst.item()


def _bound(without_cp: float, dtype: torch.dtype, is_parameter: bool) -> float:
    """The error without CP counts as at least one rounding, and at most that of a sound kernel."""
    eps = torch.finfo(dtype).eps
    least, most = (eps / 4, 4 * eps) if dtype.itemsize == 2 else (16 * eps, 1000 * eps)
    if is_parameter:  # A few sums with cancellation, whose error varies more by chance.
        least, most = 4 * least, 4 * most
    return ERROR_MULTIPLE * min(max(without_cp, least), most)


def compare_shards(
    group: dist.ProcessGroup,
    found: Results,
    exact: Results,
    without_cp: Results | None = None,
    per_token: tuple[str, ...] = _PER_TOKEN,
) -> Comparison:
    """Collective. Each holds this rank's rows, and parameters' gradients summed over the ranks.

    Where a wider run costs too much, `exact` may be the run without CP. The bound is then fixed.
    """
    errors, dtype = [], found["out"].dtype
    for name, right in exact.items():
        alone = (without_cp or exact)[name]
        right = right.to(torch.promote_types(right.dtype, torch.float32))
        norms = torch.stack([_token_norms(x) for x in (found[name] - right, alone - right, right)])
        parts = [torch.empty_like(norms) for _ in range(group.size())]
        dist.all_gather(parts, norms, group=group)
        *gaps, sizes = torch.stack(parts, 1)
        is_parameter = name not in per_token
        measures = ("overall",) if is_parameter else ("overall", "worst token")
        sharded, unsharded = (_relative_errors(gap, sizes) for gap in gaps)
        for measure, ours, theirs in zip(measures, sharded, unsharded, strict=False):
            fixed = SAME_DTYPE_EPSILONS * torch.finfo(dtype).eps
            bound = _bound(theirs, dtype, is_parameter) if without_cp else fixed
            errors.append(Error(name, measure, ours, theirs, bound))
    return Comparison(tuple(errors))


def compare(
    group: dist.ProcessGroup,
    make_module: ModuleFactory,
    inputs: Inputs,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_padded: Tensor | None = None,
    *,
    layout: str = ZIGZAG,
    baseline: Baseline | None = None,
) -> Comparison:
    """Collective over `group`. Covers the output and every gradient of self-attention."""
    baseline = baseline or baseline_of(make_module, inputs, cu_seqlens, cu_seqlens_padded)
    module, offsets = make_module(group), None
    if module.qkv_format == "thd":
        offsets = cu_seqlens if cu_seqlens_padded is None else cu_seqlens_padded

    def own(x: Tensor) -> Tensor:
        size, rank, axis = group.size(), group.rank(), int(module.qkv_format == "bshd")
        bounds = [0, x.size(axis)] if offsets is None else offsets
        return shard(x, size, rank, seq_dim=axis, cu_seqlens_padded=bounds, layout=layout)

    lengths = length_arguments(cu_seqlens, cu_seqlens_padded)
    found = results_of(module, Inputs(*map(own, inputs)), lengths)
    for name in (name for name in found if name not in _PER_TOKEN):
        found[name] = found[name].to(baseline.exact[name].dtype)
        dist.all_reduce(found[name], group=group)
    exact, without_cp = (
        {name: own(x) if name in _PER_TOKEN else x for name, x in whole.items()}
        for whole in (baseline.exact, baseline.without_cp)
    )
    return compare_shards(group, found, exact, without_cp)
