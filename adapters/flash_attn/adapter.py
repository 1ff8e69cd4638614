"""The forward and backward of one loaded release, under one convention."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from . import packing
from .dropout import generator_rewound, generator_state
from .limits import Use, objections
from .quirks import Release, quirks_of
from .recipe import Recipe, Spec, make_recipe
from .strides import readable

# cu_seqlens_q, cu_seqlens_k, max_seqlen_q and max_seqlen_k
Packed = tuple[Tensor | None, Tensor | None, int | None, int | None]
# softmax_scale, causal, window_size, softcap and dropout_p
Options = tuple[float | None, bool, tuple[int | None, ...], float, float]


class Adapter:
    """Tensors are `[batch, tokens, heads, dim]`, or `[tokens, heads, dim]` with `cu_seqlens`.

    Masks align bottom-right: in a sequence of m queries and n keys, query i sees key j if
    `-left <= j - i - (n - m) <= right`. A negative side is unbounded, and `causal` sets `right` to
    0. LSE is `[batch, heads, tokens]` or `[heads, tokens]`, fp32, natural log, and -inf for a query
    that sees nothing. Results for tokens beyond the last of `cu_seqlens` are undefined. Neither
    pass records anything for autograd, or waits for the device if `max_seqlen_*` are integers.

    Head sizes are padded with zeros to the nearest that has a kernel, and empty input gives zeros.
    One tensor as both `cu_seqlens_q` and `cu_seqlens_k` says that every sequence is square, which
    saves the workarounds for empty and off-diagonal ones.
    """

    def __init__(self, release: Release) -> None:
        self.release = release
        self.quirks = quirks = quirks_of(release)
        self._contiguous = "contiguous_only" in quirks
        self._replays_generator = "no_rng_state" in quirks
        self._transposed_lse = "transposed_varlen_lse" in quirks
        # The version is a first guess, for a backward with no forward before it. Vendor builds
        # break the rule, so each varlen forward corrects it.
        self._padded_lse = "padded_varlen_lse" in quirks
        self._cached_recipe = lru_cache(maxsize=512)(
            lambda *fields: make_recipe(release, quirks, Spec(*fields))
        )

    @property
    def generation(self) -> int:
        return self.release.generation

    def why_not(self, use: Use | None = None, /, **fields: Any) -> list[str]:
        """Why such a call would be refused. Takes a `Use`, or its fields as keywords."""
        return objections(self.release, self.quirks, (use or Use())._replace(**fields))

    def describe(self) -> dict[str, Any]:
        """What was detected, in values that JSON can hold."""
        release, passes = self.release, ("forward", "varlen_forward", "backward", "varlen_backward")
        entries = {name: getattr(release.interface, name) for name in passes}
        return {
            "generation": release.generation,
            "version": None if release.version_assumed else str(release.version),
            "rocm": release.rocm,
            "newer_than_known": release.newer_than_known,
            "signatures": {name: str(entry) for name, entry in entries.items() if entry},
            "quirks": dict(self.quirks),
        }

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_k: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_k: int | None = None,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: Sequence[int | None] = (-1, -1),
        softcap: float = 0.0,
        dropout_p: float = 0.0,
        alibi_slopes: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns `out`, `lse`, and `rng_state`, which is None unless dropout was drawn."""
        packed = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
        options = (softmax_scale, causal, tuple(window_size), softcap, dropout_p)
        return self._forward(q, k, v, packed, options, alibi_slopes)

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        rng_state: Tensor | None = None,
        deterministic: bool = False,
        *,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_k: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_k: int | None = None,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: Sequence[int | None] = (-1, -1),
        softcap: float = 0.0,
        dropout_p: float = 0.0,
        alibi_slopes: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns dq, dk and dv. `out` and `lse` may be merged over more keys than `k` has."""
        packed = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
        options = (softmax_scale, causal, tuple(window_size), softcap, dropout_p)
        return self._backward(
            dout, q, k, v, out, lse, packed, options, alibi_slopes, rng_state, deterministic
        )

    def _recipe(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        packed: Packed,
        options: Options,
        slopes: Tensor | None,
        deterministic: bool,
        backward: bool,
    ) -> Recipe:
        cu_q, cu_k, max_q, max_k = packed
        return self._cached_recipe(
            q.shape,
            k.shape,
            v.shape,
            (q.dtype, k.dtype, v.dtype),
            q.device,
            None if cu_q is None else (cu_q.shape, cu_q.dtype),
            None if cu_k is None else (cu_k.shape, cu_k.dtype),
            cu_q is cu_k,
            None if max_q is None else int(max_q),
            None if max_k is None else int(max_k),
            *options,
            None if slopes is None else slopes.shape,
            deterministic,
            backward,
        )

    def _forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        packed: Packed,
        options: Options,
        slopes: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        recipe = self._recipe(q, k, v, packed, options, slopes, False, False)
        cu_q, cu_k, _, max_k = packed
        if recipe.empty:
            lse = q.new_full(recipe.lse_shape, -math.inf, dtype=torch.float32)
            return q.new_zeros(recipe.out_shape), lse, None
        if recipe.dense_as_varlen:
            flat_q, flat_k, flat_v = (x.flatten(0, 1) for x in (q, k, v))
            out, lse, state = self._forward(flat_q, flat_k, flat_v, _pack(q, k), options, slopes)
            return out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).movedim(0, 1), state
        if cu_q is not None and cu_k is not None:
            cu_q, cu_k = cu_q.contiguous(), cu_k.contiguous()
            if recipe.needs_enough_keys:
                packing.assert_enough_keys(cu_q, cu_k)
            if recipe.squared:
                back = packing.align_ends(cu_k, cu_q, len(q))
                q = packing.take_rows(q, packing.align_ends(cu_q, cu_k, len(k)))
                out, lse, state = self._forward(
                    q, k, v, (cu_k, cu_k, max_k, max_k), options, slopes
                )
                return (
                    packing.take_rows(out, back),
                    packing.take_rows(lse.T, back, -math.inf).T,
                    state,
                )

        q = readable(q, recipe.qk_dim, self._contiguous)
        k = readable(k, recipe.qk_dim, self._contiguous)
        v = readable(v, recipe.v_dim, self._contiguous)
        dropout = options[-1] > 0
        state = generator_state(q.device) if dropout and self._replays_generator else None
        slopes = None if slopes is None else _usable(slopes, recipe.slope_rows)
        result = recipe.call(q, k, v, cu_q, cu_k, slopes)

        # Older releases put their padded q, k, v and out between the output and the LSE.
        echoes_inputs = len(result) > 5 and result[1].shape == q.shape
        out, lse = result[0], result[5 if echoes_inputs else 1]
        if dropout and state is None:
            state = result[7 if echoes_inputs else 3]
        if cu_q is not None:
            self._padded_lse = lse.dim() == 3
            if self._padded_lse:
                lse = packing.pack_lse(lse, cu_q, len(q))
            elif self._transposed_lse:
                lse = lse.T
        if lse.shape != recipe.lse_shape:
            raise RuntimeError(
                f"{self.release} returned an LSE of shape {tuple(lse.shape)}, not "
                f"{recipe.lse_shape}. Upgrade te-cp-attention, or install an older flash-attn."
            )
        if recipe.fix_empty_sequences and cu_q is not None and cu_k is not None:
            unwritten = packing.without_partner(cu_q, cu_k, len(q))
            out.masked_fill_(unwritten.view(-1, 1, 1), 0)
            lse.masked_fill_(unwritten, -math.inf)
        if recipe.find_empty_rows and cu_q is not None and cu_k is not None:
            lse.masked_fill_(recipe.find_empty_rows(cu_q, cu_k, len(q)), -math.inf)
        if recipe.fix_empty_lse:
            lse.nan_to_num_(math.nan, -math.inf, -math.inf)
        return out[..., : recipe.out_shape[-1]] if recipe.padded else out, lse, state

    def _backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        packed: Packed,
        options: Options,
        slopes: Tensor | None,
        state: Tensor | None,
        deterministic: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        recipe = self._recipe(q, k, v, packed, options, slopes, deterministic, True)
        _check_results(recipe, q, dout, out, lse)
        cu_q, cu_k, _, max_k = packed
        if recipe.empty:
            return torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)
        dropout = options[-1] > 0
        if dropout and state is None:
            raise ValueError(
                f"dropout_p={options[-1]} with rng_state=None. Pass what the forward returned."
            )
        rest = (options, slopes, state, deterministic)
        if recipe.dense_as_varlen:
            q_shape, k_shape, packed = q.shape[:2], k.shape[:2], _pack(q, k)
            dout, q, k, v, out = (x.flatten(0, 1) for x in (dout, q, k, v, out))
            lse = lse.movedim(1, 0).flatten(1)
            dq, dk, dv = self._backward(dout, q, k, v, out, lse, packed, *rest)
            return dq.unflatten(0, q_shape), dk.unflatten(0, k_shape), dv.unflatten(0, k_shape)
        if cu_q is not None and cu_k is not None:
            cu_q, cu_k = cu_q.contiguous(), cu_k.contiguous()
            if recipe.squared:
                back = packing.align_ends(cu_k, cu_q, len(q))
                forth = packing.align_ends(cu_q, cu_k, len(k))
                # A filler query has no output gradient, so it adds nothing to dk and dv.
                dout, q, out, lse = (packing.take_rows(x, forth) for x in (dout, q, out, lse.T))
                packed = (cu_k, cu_k, max_k, max_k)
                dq, dk, dv = self._backward(dout, q, k, v, out, lse.T, packed, *rest)
                return packing.take_rows(dq, back), dk, dv

        qk_dim, contiguous = q.shape[-1], self._contiguous
        q = readable(q, recipe.qk_dim, contiguous)
        k = readable(k, recipe.qk_dim, contiguous)
        v = readable(v, recipe.v_dim, contiguous)
        out = readable(out, recipe.v_dim, contiguous)
        dout = readable(dout, recipe.v_dim, contiguous)
        if recipe.fix_empty_lse:
            lse = lse.nan_to_num(math.nan, math.inf, math.inf)
        if cu_q is not None and self._padded_lse:
            lse = packing.unpack_lse(lse, cu_q, recipe.max_seqlen_q)
        elif cu_q is not None and self._transposed_lse:
            lse = lse.T
        # FA2 and FA3 read the LSE through a bare pointer.
        lse = lse.contiguous()
        dq, dk, dv = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
        slopes = None if slopes is None else _usable(slopes, recipe.slope_rows)
        tensors = (q, k, v, cu_q, cu_k, slopes, dout, out, lse, dq, dk, dv)
        if dropout and state is not None and self._replays_generator:
            with generator_rewound(state, q.device):
                result = recipe.call(*tensors, None)
        else:
            result = recipe.call(*tensors, state if dropout else None)
        if not recipe.fills_buffers:
            dq, dk, dv = result[:3]

        if recipe.fix_empty_sequences and cu_q is not None and cu_k is not None:
            dq.masked_fill_(packing.without_partner(cu_q, cu_k, len(q)).view(-1, 1, 1), 0)
            unwritten = packing.without_partner(cu_k, cu_q, len(k)).view(-1, 1, 1)
            dk.masked_fill_(unwritten, 0)
            dv.masked_fill_(unwritten, 0)
        if recipe.padded:
            return dq[..., :qk_dim], dk[..., :qk_dim], dv[..., : recipe.out_shape[-1]]
        return dq, dk, dv


def _pack(q: Tensor, k: Tensor) -> Packed:
    """The boundaries under which dense tensors are varlen ones."""
    batch, rows, keys = q.shape[0], q.shape[1], k.shape[1]
    cu_q = packing.even_boundaries(batch, rows, q.device)
    return cu_q, packing.even_boundaries(batch, keys, q.device), rows, keys


def _usable(slopes: Tensor, rows: int | None) -> Tensor:
    """flash-attn takes fp32 [heads] or [sequences, heads], and does not broadcast."""
    if slopes.requires_grad:
        slopes = slopes.detach()
    if slopes.dim() == 2 and slopes.shape[0] == 1:
        slopes = slopes[0]
    if slopes.stride(-1) != 1:
        slopes = slopes.clone(memory_format=torch.contiguous_format)
    return slopes.float() if rows is None else slopes.float().expand(rows, -1)


def _check_results(recipe: Recipe, q: Tensor, dout: Tensor, out: Tensor, lse: Tensor) -> None:
    """The kernels check little of this, and would read the wrong memory."""
    shape, dtype = recipe.out_shape, q.dtype
    if not (dout.shape == out.shape == shape and dout.dtype == out.dtype == dtype):
        raise ValueError(
            f"dout is {dout.dtype} {tuple(dout.shape)} and out is {out.dtype} {tuple(out.shape)}. "
            f"Both must be {dtype} {shape}."
        )
    lse_dtype = torch.float64 if dtype is torch.float64 else torch.float32
    if lse.shape != recipe.lse_shape or lse.dtype not in (torch.float32, lse_dtype):
        raise ValueError(
            f"lse is {lse.dtype} {tuple(lse.shape)}. It must be torch.float32 {recipe.lse_shape}."
        )
