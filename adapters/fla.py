"""The delta rules' work inside a chunk, by the kernels of flash-linear-attention (`fla-core`).

Its public functions run the chain from chunk to chunk themselves, and leave no moment at which
states could come from other ranks. So this calls the stages on either side of the chain, which are
not public and move between its releases. `x` and `chain` are as in `mixers/kernels/protocol.py`.
"""

import math
from functools import cache
from importlib import import_module, metadata
from inspect import signature
from types import SimpleNamespace
from typing import Any

from torch import Tensor

_TO_BASE_2 = math.log2(math.e)

# For each stage: the module under `fla`, and the function.
_STAGES = {
    "cumulate": ("ops.utils.cumsum", "chunk_local_cumsum"),
    "gdn_solve": ("ops.gated_delta_rule.chunk_fwd_intra", "chunk_gated_delta_rule_fwd_intra"),
    "gdn_apply": ("ops.gated_delta_rule.chunk_fwd_wy", "chunk_gated_delta_rule_fwd_wy"),
    "gdn_output": ("ops.common.chunk_o", "chunk_fwd_o"),
    "gdn_dvalues": ("ops.common.chunk_o", "chunk_bwd_dv_local"),
    "gdn_gradients": ("ops.gated_delta_rule.chunk_bwd_wy", "chunk_gated_delta_rule_bwd_wy_dqkg"),
    "kda_solve": ("ops.kda.chunk_fwd_intra", "chunk_kda_fwd_intra"),
    "kda_apply": ("ops.kda.chunk_fwd_wy", "chunk_kda_fwd_wy"),
    "kda_output": ("ops.gla.chunk", "chunk_gla_fwd_o_gk"),
    "kda_dvalues": ("ops.kda.chunk_bwd_o", "chunk_kda_bwd_dAv"),
    "kda_gradients": ("ops.kda.chunk_bwd_wy", "chunk_kda_bwd_wy_dqkg"),
    "kda_score_gradients": ("ops.kda.chunk_bwd_intra", "chunk_kda_bwd_intra"),
}
_READING_STATES = "gdn_output", "gdn_gradients", "kda_output", "kda_gradients"


@cache
def _stages() -> Any:
    found = {
        stage: getattr(import_module(f"fla.{module}"), name)
        for stage, (module, name) in _STAGES.items()
    }
    for stage in _READING_STATES:
        if "state_v_first" not in signature(found[stage]).parameters:
            raise ImportError(f"{_STAGES[stage][1]} has no state_v_first")
    return SimpleNamespace(**found)


def version() -> str:
    try:
        return f"fla-core {metadata.version('fla-core')}"
    except metadata.PackageNotFoundError:
        return "fla-core"


@cache
def why_unavailable() -> str | None:
    try:
        _stages()
    except Exception as error:  # A broken install raises anything.
        return f"{version()} cannot serve ({type(error).__name__}: {error}). Install fla-core 0.6.2"
    return None


def _sequences(chain: Any) -> dict[str, Tensor]:
    """With both given, no stage reads the offsets from the GPU."""
    offsets, chunks = map(chain.table, chain.pieces.as_sequences)
    return {"cu_seqlens": offsets, "chunk_indices": chunks}


def _batched(*tensors: Tensor) -> list[Tensor]:
    return [each[None] for each in tensors]


def _cumulated(x: Tensor, chain: Any, **options: Any) -> Tensor:
    return _stages().cumulate(x, chunk_size=chain.chunk, **options, **_sequences(chain))


def gdn_forward(x: Any, chain: Any) -> tuple[Tensor, list[Tensor]]:
    fla, where, (q, k, v, log_decay, beta) = _stages(), _sequences(chain), _batched(*x)
    g = _cumulated(log_decay, chain, scale=_TO_BASE_2)
    w, values, inverse = fla.gdn_solve(k=k, v=v, g=g, beta=beta, **where)
    states = chain.forward(x.k, w[0], values[0], g[0])[None]
    del w
    out = fla.gdn_output(
        q=q, k=k, v=values, h=states, g=g, scale=chain.scale, state_v_first=True, **where
    )
    return out[0], [g[0], inverse[0]]


def gdn_backward(x: Any, kept: list[Tensor], dout: Tensor, chain: Any) -> list[Tensor]:
    fla, where = _stages(), _sequences(chain)
    q, k, v, g, beta, inverse, do = _batched(*x, *kept, dout)
    w, values = fla.gdn_apply(k=k, v=v, beta=beta, A=inverse, g=g, **where)
    states = chain.forward(x.k, w[0], values[0], g[0])[None]
    dvalues = fla.gdn_dvalues(q=q, k=k, do=do, g=g, scale=chain.scale, **where)
    dstates = chain.backward(x.q, x.k, w[0], dvalues[0], g[0], dout)[None]
    del w
    dq, dk, dv, dbeta, dg = fla.gdn_gradients(
        q=q, k=k, v=v, v_new=values, g=g, beta=beta, A=inverse, h=states, do=do, dh=dstates,
        dv=dvalues, scale=chain.scale, state_v_first=True, **where,
    )  # fmt: skip
    return [each[0] for each in (dq, dk, dv, _cumulated(dg, chain, reverse=True), dbeta)]


def kda_forward(x: Any, chain: Any) -> tuple[Tensor, list[Tensor]]:
    fla, where, (q, k, v, log_decay, beta) = _stages(), _sequences(chain), _batched(*x)
    g = _cumulated(log_decay, chain, scale=_TO_BASE_2)
    w, values, _, decayed_k, scores, inverse = fla.kda_solve(
        q=q, k=k, v=v, gk=g, beta=beta, scale=chain.scale, **where
    )
    states = chain.forward(decayed_k[0], w[0], values[0], g[0])[None]
    del w, decayed_k
    out = fla.kda_output(
        q=q, v=values, g=g, A=scores, h=states, scale=chain.scale, state_v_first=True, **where
    )
    return out[0], [g[0], scores[0], inverse[0]]


def kda_backward(x: Any, kept: list[Tensor], dout: Tensor, chain: Any) -> list[Tensor]:
    fla, where = _stages(), _sequences(chain)
    q, k, v, g, beta, scores, inverse, do = _batched(*x, *kept, dout)
    w, values, decayed_q, decayed_k = fla.kda_apply(
        k=k, v=v, beta=beta, A=inverse, gk=g, q=q, **where
    )
    states = chain.forward(decayed_k[0], w[0], values[0], g[0])[None]
    dscores, dvalues = fla.kda_dvalues(
        q=q, k=k, v=values, do=do, A=scores, scale=chain.scale, **where
    )
    dstates = chain.backward(decayed_q[0], decayed_k[0], w[0], dvalues[0], g[0], dout)[None]
    del w, decayed_q, decayed_k
    dq, dk, dv, dbeta, dg, dinverse = fla.kda_gradients(
        q=q, k=k, v=v, v_new=values, g=g, beta=beta, A=inverse, h=states, do=do, dh=dstates,
        dv=dvalues, scale=chain.scale, state_v_first=True, **where,
    )  # fmt: skip
    del values, dvalues, states, dstates
    is_grouped = q.size(2) < v.size(2)
    dq, dk, dbeta, dg = fla.kda_score_gradients(
        q=q, k=k, g=g, beta=beta, dAqk=dscores, dAkk=dinverse, dq=dq, dk=dk, db=dbeta, dg=dg,
        output_dtype=None if is_grouped else q.dtype, **where,
    )  # fmt: skip
    if is_grouped:
        dq, dk = (each.unflatten(2, (q.size(2), -1)).sum(3).to(q.dtype) for each in (dq, dk))
    return [each[0] for each in (dq, dk, dv, _cumulated(dg, chain, reverse=True), dbeta)]
