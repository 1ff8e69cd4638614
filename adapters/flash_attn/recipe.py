"""Everything about a call that follows from shapes and options, worked out once and cached."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from . import packing
from .limits import Unsupported, Use, objections, padded_head_sizes
from .quirks import Release

# The order in which the adapter hands its tensors to `Recipe.call`. The forward stops after six.
TENSOR_NAMES = (
    *("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "alibi_slopes"),
    *("dout", "out", "lse", "dq", "dk", "dv", "rng_state"),
)


class Spec(NamedTuple):
    """The arguments of a call, with each tensor reduced to what a recipe depends on."""

    q: torch.Size
    k: torch.Size
    v: torch.Size
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype]
    device: torch.device
    cu_seqlens_q: tuple[torch.Size, torch.dtype] | None
    cu_seqlens_k: tuple[torch.Size, torch.dtype] | None
    shared_boundaries: bool  # cu_seqlens_q is cu_seqlens_k
    max_seqlen_q: int | None
    max_seqlen_k: int | None
    softmax_scale: float | None
    causal: bool
    window_size: tuple[int | None, ...]
    softcap: float
    dropout_p: float
    alibi_slopes: torch.Size | None
    deterministic: bool
    backward: bool


@dataclass(frozen=True, slots=True)
class Recipe:
    function: Callable[..., Any]
    constants: dict[str, Any]
    slots: tuple[tuple[str, int], ...]  # upstream's name, and the place in TENSOR_NAMES
    out_shape: tuple[int, ...]
    lse_shape: tuple[int, ...]
    qk_dim: int  # as the kernel sees them
    v_dim: int
    max_seqlen_q: int
    padded: bool
    empty: bool  # there is nothing to compute
    dense_as_varlen: bool
    squared: bool  # queries are laid out like the keys, against the end of each sequence
    fix_empty_lse: bool
    fix_empty_sequences: bool
    # From both boundaries and the number of queries, the rows whose LSE must be set to -inf.
    find_empty_rows: Callable[[torch.Tensor, torch.Tensor, int], torch.Tensor] | None
    needs_enough_keys: bool
    slope_rows: int | None  # ALiBi's slopes must be expanded to this many
    fills_buffers: bool  # the backward writes into dq, dk and dv

    def call(self, *tensors: torch.Tensor | None) -> Any:
        return self.function(**self.constants, **{name: tensors[i] for name, i in self.slots})


def make_recipe(release: Release, quirks: Collection[str], spec: Spec) -> Recipe:
    _check_tensors(spec)
    _check_options(spec)
    varlen = spec.cu_seqlens_q is not None
    if spec.cu_seqlens_q is not None:
        sequences = spec.cu_seqlens_q[0][0] - 1
        rows, keys = spec.max_seqlen_q or 0, spec.max_seqlen_k or 0
    else:
        sequences, rows, keys = spec.q[0], spec.q[1], spec.k[1]
    left, right = _band(spec, rows, keys)
    causal = left < 0 and right == 0
    on_gpu = spec.device.type == "cuda"
    use = Use(
        # Off the GPU there is no compiled kernel whose limits we could know.
        capability=torch.cuda.get_device_capability(spec.device) if on_gpu else None,
        dtype=spec.dtypes[0] if on_gpu else None,
        qk_dim=spec.q[-1],
        v_dim=spec.v[-1],
        heads=spec.q[-2],
        kv_heads=spec.k[-2],
        sequences=sequences,
        rows=rows,
        keys=keys,
        elements=max(spec.q[:-1].numel(), spec.k[:-1].numel()) * max(spec.q[-1], spec.v[-1]),
        varlen=varlen,
        causal=causal,
        windowed=not causal and (left >= 0 or right >= 0),
        softcap=spec.softcap > 0,
        dropout=spec.dropout_p > 0,
        alibi=spec.alibi_slopes is not None,
        deterministic=spec.deterministic,
        needs_grad=spec.backward,
    )
    if reasons := objections(release, quirks, use):
        raise Unsupported(reasons)
    entry = release.interface.entry(varlen=varlen, backward=spec.backward)
    assert entry is not None  # or there would be an objection

    square = spec.shared_boundaries if varlen else rows == keys
    off_corner = causal and not square and "top_left_causal" in quirks
    tall_window = use.windowed and rows >= keys + 2 and "tall_window" in quirks
    if use.alibi and causal and "causal_alibi_offset" in quirks:
        left, causal = max(keys - 1, 0), False
    unbounded = None if "none_is_unbounded" in quirks else -1
    window = (unbounded if left < 0 else left, unbounded if causal or right < 0 else right)
    max_seqlen_q = max(rows, 2) if "single_query_fold" in quirks else rows
    values = {
        "max_seqlen_q": max_seqlen_q if varlen else None,
        "max_seqlen_k": (rows if tall_window else keys) if varlen else None,
        "softmax_scale": spec.q[-1] ** -0.5
        if spec.softmax_scale is None
        else float(spec.softmax_scale),
        "causal": causal,
        "window_size": window,
        "window_size_left": window[0],
        "window_size_right": window[1],
        "softcap": float(spec.softcap),
        "dropout_p": float(spec.dropout_p),
        "deterministic": bool(spec.deterministic),
    }
    spelling = entry.spelling
    constants = {spelling[name]: value for name, value in values.items() if name in spelling}
    qk_dim, v_dim = padded_head_sizes(release, quirks, use)
    # A row can be empty if its sequence has no keys, or if the band leaves the keys above it.
    may_have_empty_rows = not square if varlen else 0 <= right < rows - keys
    infinity_quirk = "backward_wants_positive_empty_lse" if spec.backward else "positive_empty_lse"
    hides_empty_rows = may_have_empty_rows and "zero_empty_lse" in quirks
    find_empty_rows = packing.above_diagonal if causal else packing.without_partner
    return Recipe(
        function=entry.function,
        constants={**entry.fixed, **constants},
        slots=tuple((spelling[name], i) for i, name in enumerate(TENSOR_NAMES) if name in spelling),
        out_shape=(*spec.q[:-1], spec.v[-1]),
        lse_shape=(use.heads, spec.q[0]) if varlen else (sequences, use.heads, rows),
        qk_dim=qk_dim,
        v_dim=v_dim,
        max_seqlen_q=max_seqlen_q,
        padded=(qk_dim, v_dim) != (use.qk_dim, use.v_dim),
        empty=0 in (spec.q[0], spec.k[0], sequences, rows, keys),
        dense_as_varlen=not varlen and (off_corner or tall_window or hides_empty_rows),
        squared=varlen and off_corner,
        fix_empty_lse=may_have_empty_rows and infinity_quirk in quirks,
        fix_empty_sequences=varlen and not square and "unwritten_empty_sequences" in quirks,
        find_empty_rows=find_empty_rows if hides_empty_rows else None,
        needs_enough_keys=causal and "empty_causal_block_overrun" in quirks,
        slope_rows=sequences if "slopes_for_each_sequence" in quirks else None,
        fills_buffers=all(name in spelling for name in ("dq", "dk", "dv")),
    )


def _band(spec: Spec, rows: int, keys: int) -> tuple[int, int]:
    """The window with `causal` folded in, and -1 for a side that hides nothing."""
    left, right = (-1 if side is None or side < 0 else int(side) for side in spec.window_size)
    if spec.causal:
        right = 0
    # Kernels add the sides to 32-bit positions, so a huge one must not reach them.
    return -1 if left >= keys else left, -1 if right >= max(rows, 1) else right


def _check_tensors(spec: Spec) -> None:
    q, k, v = spec.q, spec.k, spec.v
    values = (spec.cu_seqlens_q, spec.cu_seqlens_k, spec.max_seqlen_q, spec.max_seqlen_k)
    names = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
    missing = [name for name, value in zip(names, values, strict=True) if value is None]
    if 0 < len(missing) < len(names):
        raise ValueError(f"{', '.join(missing)}=None: give all of {', '.join(names)}, or none.")
    dims, layout = (4, "[batch, tokens, heads, dim]") if missing else (3, "[tokens, heads, dim]")
    shapes = f"q {tuple(q)}, k {tuple(k)} and v {tuple(v)}"
    if not len(q) == len(k) == len(v) == dims:
        given = "without" if missing else "with"
        raise ValueError(f"{shapes} must be {layout} {given} cu_seqlens.")
    if k[:-1] != v[:-1] or q[-1] != k[-1] or q[:-3] != k[:-3] or 0 in (*q[-2:], *v[-2:]):
        raise ValueError(
            f"{shapes} do not fit as {layout}: q and k share batch and dim, k and v share all but "
            "dim, and heads and dim are positive."
        )
    if q[-2] % k[-2]:
        raise ValueError(f"q has {q[-2]} heads, which must be a multiple of the {k[-2]} of k.")
    if len(set(spec.dtypes)) > 1:
        raise ValueError("q is {}, k is {} and v is {}. Cast them to one.".format(*spec.dtypes))
    sequences = q[0]
    if spec.cu_seqlens_q is not None and spec.cu_seqlens_k is not None:
        (shape, dtype), (k_shape, k_dtype) = spec.cu_seqlens_q, spec.cu_seqlens_k
        if len(shape) != 1 or not shape[0] or shape != k_shape or {dtype, k_dtype} != {torch.int32}:
            raise ValueError(
                f"cu_seqlens_q is {dtype} {tuple(shape)} and cu_seqlens_k is {k_dtype} "
                f"{tuple(k_shape)}. Both must be torch.int32 [sequences + 1]."
            )
        sequences = shape[0] - 1
    if spec.alibi_slopes not in (None, (q[-2],), (1, q[-2]), (sequences, q[-2])):
        raise ValueError(
            f"alibi_slopes is {tuple(spec.alibi_slopes or ())}. It must be ({q[-2]},), one for "
            f"each head, or ({sequences}, {q[-2]})."
        )


def _check_options(spec: Spec) -> None:
    if not 0 <= spec.softcap < math.inf:
        raise ValueError(f"softcap={spec.softcap} must be finite and positive, or 0 for no cap.")
    if not 0 <= spec.dropout_p < 1:
        raise ValueError(f"dropout_p={spec.dropout_p} must be at least 0 and below 1.")
    if len(spec.window_size) != 2:
        raise ValueError(f"window_size={spec.window_size} must be (left, right); -1 is unbounded.")
    for name, value in (("max_seqlen_q", spec.max_seqlen_q), ("max_seqlen_k", spec.max_seqlen_k)):
        if value is not None and value < 0:
            raise ValueError(f"{name}={value} must be the length of the longest sequence.")
