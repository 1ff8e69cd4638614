"""Prove a kernel on this machine, before it serves a new kind of call.

A table says what a library should do. A trial is one small forward and backward beside fp32 torch
on the CPU, and says what this build does on this device. It knows nothing of plans or ranks.
"""

import math
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..capture import require_warm_up
from ..plan.runs import exclusive_sum, expand_runs
from ..plan.tile import Positions, Segments, Shape, Tile
from . import launch, reference
from .protocol import Call, Kernel, Request, Traits

# Relative errors. Sound bf16 kernels stay under a fifth of these, and a key too many or too few
# exceeds them. One pair serves all dtypes, as torch may be set to round fp32 products.
WHOLE_TENSOR_BOUND, WORST_ROW_BOUND = 0.025, 0.12
LOGARITHM_BOUND = 0.03  # absolute, for the LSE and the greatest score

_DROPOUT = 0.25
_LARGEST_PAIRED_GROUP = 8  # of query heads. A second K/V head would double the reference's time.


Measure = tuple[str, float, float]  # a name, an error and its bound


class Verdict(NamedTuple):
    passed: bool
    detail: str  # the measure that came nearest to its bound or passed it, or the exception


verdicts: dict[tuple[Kernel, Request], Verdict] = {}


def kind_of(kernel: Kernel, request: Request) -> Request:
    """Without sizes. Query heads keep their ratio to K/V heads, which kernels are compiled for."""
    traits, shape, _, heads, kv_heads = request
    if kernel.needs.mask_is_data:
        shape = Shape(0, 0, varlen=True, causal=True, square=False)
    group = heads // kv_heads
    kv_heads = 2 if group <= _LARGEST_PAIRED_GROUP else 1
    traits = traits._replace(
        seed_on_device=False, bias_needs_grad=traits.may_need_bias_grad, bias_may_need_grad=False
    )
    natural = shape.natural or traits.bias != "alibi"
    shape = shape._replace(rows=0, keys=0, sequences=0, natural=natural)
    return Request(traits, shape, 1 if shape.varlen else 2, group * kv_heads, kv_heads)


def verdict_on(kernel: Kernel, request: Request) -> Verdict:
    """Runs the trial if this kind is new, and warns then if the kernel fails."""
    kind = kind_of(kernel, request)
    if (kernel, kind) not in verdicts:
        device = kind.traits.hardware.device
        assert device is not None
        verdict = verdicts[kernel, kind] = judged(partial(_measures, kernel, kind, device), device)
        if not verdict.passed:
            warnings.warn(
                f"{kernel.name} ({kernel.version}) failed its trial for attention ({request}), and "
                f"will not serve such calls: {verdict.detail}",
                stacklevel=2,
            )
    return verdicts[kernel, kind]


def objections(kernel: Kernel, request: Request) -> list[str]:
    """Only for a kernel with no objection of its own, since an illegal access cannot be caught."""
    if request.traits.hardware.device is None:  # A question about another machine.
        return []
    passed, detail = verdict_on(kernel, request)
    return [] if passed else [f"it failed its trial ({kernel.version}): {detail}"]


def judged(measured: Callable[[], list[Measure]], device: torch.device) -> Verdict:
    require_warm_up()
    # A new thread has none of the caller's autocast, grad mode, checkpointing or compiler.
    with ThreadPoolExecutor(1, "te_cp_attention trial") as thread:
        return thread.submit(_judge, measured, device).result()


def _judge(measured: Callable[[], list[Measure]], device: torch.device) -> Verdict:
    try:
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            measures = measured()
    except torch.cuda.OutOfMemoryError:  # That says nothing about the kernel.
        raise
    except Exception as error:
        return Verdict(False, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")
    name, error_found, bound = max(measures, key=lambda measure: measure[1] / measure[2])
    return Verdict(error_found <= bound, f"{name} is off by {error_found:.2g} (limit {bound})")


def _tile(shape: Shape, traits: Traits) -> Tile:
    """On a GPU, lengths span several blocks of 128 and fill none. A CPU's tile is kept quick."""
    unit = 7 if traits.hardware.device != torch.device("cpu") else 1
    rows = np.array([43 * unit, 8, 1, 21 * unit] if shape.varlen else [43 * unit])
    keys = rows + np.array([13 * unit, 0, 6, 3])[: len(rows)]
    if shape.square and (shape.causal or shape.windowed):
        keys = rows
    left = 10 * unit + int(keys[0] - rows[0]) if shape.windowed else None  # Every key is seen.
    right = 0 if shape.causal else 3 * unit if shape.windowed else None
    segments = positions = None
    if shape.varlen:
        segments = Segments(exclusive_sum(rows)[:-1], rows, exclusive_sum(keys)[:-1], keys)
    if traits.bias is not None or traits.mask:
        at_row = expand_runs(keys - rows + (0 if shape.natural else 5), rows)
        at_key = expand_runs(0 * keys, keys)
        positions = Positions(at_row, at_key, shape.natural)
    return Tile(int(rows.sum()), int(keys.sum()), left, right, segments, positions)


def _problem(kind: Request) -> tuple[list[Tensor], Call]:
    """Q, K, V and the output's gradient, and a call in which every feature moves the result."""
    traits, shape, batch, heads, kv_heads = kind
    tile, generator = _tile(shape, traits), torch.Generator().manual_seed(0)

    def normal(*size: int, dtype: torch.dtype = traits.dtype) -> Tensor:
        return torch.randn(size, generator=generator, dtype=torch.float32).to(dtype)

    tensors = [
        normal(tile.rows, batch, heads, traits.qk_dim),
        normal(tile.keys, batch, kv_heads, traits.qk_dim),
        normal(tile.keys, batch, kv_heads, traits.v_dim),
        normal(tile.rows, batch, heads, traits.v_dim),
    ]
    pairs, bias, mask, slopes = (tile.rows, 1, heads, tile.keys), None, None, None
    if traits.bias == "alibi":
        slopes = normal(tile.shape.sequences * batch, heads, dtype=torch.float32).abs() / 50
    elif traits.bias is not None:
        bias = normal(*pairs, dtype=traits.bias_dtype or traits.dtype)
    if traits.mask:
        mask = normal(*pairs) > 0.5
        mask[tile.rows // 2] = True  # a row that sees nothing
    scale, softcap, dropout = 0.8 * traits.qk_dim**-0.5, 1.5 * traits.softcap, traits.dropout
    return tensors, Call(tile, traits, scale, softcap, _DROPOUT * dropout, 1, bias, mask, slopes)


def _kept_weights(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, call: Call) -> Tensor:
    """`[rows, batch, heads, keys]`: what dropout leaves, shown by forwards with one-hot values."""
    keys, width, parts = v.size(0), v.size(3), []
    for first in range(0, keys, width):
        one_hot = torch.arange(keys)[:, None] == torch.arange(first, first + width)
        values = one_hot[:, None, None].to(v).expand_as(v).contiguous()
        parts.append(launch.forward(kernel, torch.zeros_like(q), k, values, call).out.cpu())
    return torch.cat(parts, 3)[..., :keys] != 0


def _measures(kernel: Kernel, kind: Request, device: torch.device) -> list[Measure]:
    inputs, call_on_cpu = _problem(kind)
    q, k, v, dout = (x.to(device) for x in inputs)
    call = Call._make(x.to(device) if isinstance(x, Tensor) else x for x in call_on_cpu)
    kept = _kept_weights(kernel, q, k, v, call) if call.dropout else None
    wanted = reference.attention(inputs, call_on_cpu, kept)
    part = launch.forward(kernel, q, k, v, call)
    found: dict[str, Tensor | None] = {"the output": part.out, "the LSE": part.lse}
    if call.traits.max_logit:
        found["the greatest score"] = part.max_logit
    if call.traits.needs_grad:
        # Under CP a backward gets results that were merged with other keys', so here it does too.
        merged = wanted["merged output"].to(part.out), wanted["merged LSE"].to(part.lse)
        grads = launch.backward(kernel, dout, q, k, v, *merged, call)
        found |= {"dQ": grads.dq, "dK": grads.dk, "dV": grads.dv}
        if call.traits.bias_needs_grad:
            found["the bias's gradient"] = grads.dbias
    measures = [each for name, x in found.items() for each in errors_of(name, x, wanted[name])]
    if kept is not None:
        share = float(wanted["dropped share"])
        measures.append(("the share of dropped weights", abs(share - _DROPOUT), 0.1))
    return measures


def errors_of(name: str, found: Tensor | None, wanted: Tensor) -> list[Measure]:
    if found is None or found.shape != wanted.shape:
        raise ValueError(f"{name} is missing, or does not have the shape {tuple(wanted.shape)}")
    found = found.to(wanted.device).float()
    gap = torch.where(found == wanted, 0, found - wanted).nan_to_num(math.inf).abs()
    if wanted.dim() < 4:
        return [(name, float(gap.max()), LOGARITHM_BOUND)]
    gaps, sizes = gap.flatten(1).norm(dim=1), wanted.flatten(1).norm(dim=1)
    typical = sizes.square().mean().sqrt()
    return [
        (name, float(gaps.square().mean().sqrt() / typical), WHOLE_TENSOR_BOUND),
        (f"a row of {name}", float((gaps / (sizes + typical)).max()), WORST_ROW_BOUND),
    ]
