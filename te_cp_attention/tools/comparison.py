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

from ..attention import DotProductAttention
from ..sharding import ZIGZAG, shard

ERROR_MULTIPLE = 3.0

# Given the group, or None for no CP. Every call must give the same parameters, and no dropout.
ModuleFactory = Callable[[dist.ProcessGroup | None], DotProductAttention]


class Inputs(NamedTuple):
    """Whole tensors in the module's `qkv_format`, the same on every rank."""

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

    exact: dict[str, Tensor]
    without_cp: dict[str, Tensor]


_PER_TOKEN = "out", "dq", "dk", "dv"


def _lengths(cu_seqlens: Tensor | None, cu_seqlens_padded: Tensor | None) -> dict[str, Any]:
    return {
        **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_kv"), cu_seqlens),
        **dict.fromkeys(("cu_seqlens_q_padded", "cu_seqlens_kv_padded"), cu_seqlens_padded),
    }


def _run(module: DotProductAttention, inputs: Inputs, lengths: dict[str, Any]) -> dict[str, Tensor]:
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
    lengths = _lengths(cu_seqlens, cu_seqlens_padded)
    wide = torch.float32 if inputs.q.element_size() == 2 else torch.float64
    reference = make_module(None).to(wide)
    reference.backend, reference.deterministic = "sdpa", False
    exact = _run(reference, Inputs(*(x.to(wide) for x in inputs)), lengths)
    return Baseline(exact, _run(make_module(None), inputs, lengths))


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
        return shard(x, size, rank, seq_dim=axis, cu_seqlens_padded=offsets, layout=layout)

    found = _run(module, Inputs(*map(own, inputs)), _lengths(cu_seqlens, cu_seqlens_padded))
    errors = []
    for name, exact in baseline.exact.items():
        with_cp, without_cp = found[name].to(exact.dtype), baseline.without_cp[name]
        is_parameter = name not in _PER_TOKEN
        if is_parameter:
            dist.all_reduce(with_cp, group=group)
        else:
            exact, without_cp = own(exact), own(without_cp)
        norms = torch.stack([_token_norms(x) for x in (with_cp - exact, without_cp - exact, exact)])
        parts = [torch.empty_like(norms) for _ in range(group.size())]
        dist.all_gather(parts, norms, group=group)
        *gaps, sizes = torch.stack(parts, 1)
        measures = ("overall",) if is_parameter else ("overall", "worst token")
        sharded, alone = (_relative_errors(gap, sizes) for gap in gaps)
        for measure, ours, theirs in zip(measures, sharded, alone, strict=False):
            bound = _bound(theirs, inputs.q.dtype, is_parameter)
            errors.append(Error(name, measure, ours, theirs, bound))
    return Comparison(tuple(errors))
