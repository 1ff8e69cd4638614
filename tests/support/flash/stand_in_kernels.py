"""A CPU stand-in for flash-attn's kernels: real attention, with each release's checks and faults.

It shares nothing with the adapter's table of quirks. Memory that a kernel leaves unwritten is NaN.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import torch
from packaging.version import Version

TRITON = "triton"  # ROCm's other backend, which takes the place of the extension


@dataclass(frozen=True)
class Build:
    generation: int
    revision: str  # as in signatures.py
    rocm: bool | str = False  # True for the compiled extension, or TRITON

    @property
    def triton(self):
        return self.rocm == TRITON

    def before(self, generation, revision):
        return self.generation == generation and Version(self.revision) < Version(revision)

    @property
    def early_fa3(self):
        return self.before(3, "2025")

    @property
    def old_rocm(self):
        return self.rocm and self.before(2, "2.6.2")

    @property
    def padded_lse(self):
        return self.before(2, "2.7" if self.rocm else "2.6")

    @property
    def first_triton(self):
        return self.triton and self.before(2, "2.8.4")

    @property
    def skips_empty_sequences(self):
        return self.before(2, "2.4.1")


def forward(build, args):
    """`args` has upstream's names. Returns out, lse and rng_state."""
    q, k, v = args["q"], args["k"], args["v"]
    _check_inputs(build, args, ("q", "k", "v"))
    _require(q.numel() > 0, "invalid configuration argument")
    varlen, heads = args.get("cu_seqlens_q") is not None, q.shape[-2]
    sequences = list(_sequences(args))
    if varlen and build.generation == 2 and args["max_seqlen_q"] == 1 and heads > k.shape[-2]:
        _require(len(q) == len(sequences), "shape is invalid for input of this size")
    if build.old_rocm:
        v = v.as_strided(v.shape, k.stride())
    seed = _draw_seed() if args.get("dropout_p") and not build.triton else 0
    out = torch.full_like(
        q if q.shape[-1] == v.shape[-1] else q.new_empty(_out_shape(args)), math.nan
    )
    lse = torch.full(_lse_shape(build, args), math.nan)
    for index, rows, keys in sequences:
        if k[keys].shape[0] == 0 and build.skips_empty_sequences:
            continue
        if build.first_triton and args["causal"]:
            _require(len(k[keys]) >= max(len(q[rows]), 1), "illegal memory access")
        scores, _ = _scores(build, args, index, q[rows], k[keys], backward=False)
        total = scores.logsumexp(-1)
        weights = (scores - total.nan_to_num(neginf=0.0)[..., None]).exp()
        weights = weights * _dropout_factor(args, seed, index, weights.shape)
        out[rows] = (weights @ _by_head(v[keys], heads)).transpose(0, 1)
        if build.generation == 2 or build.early_fa3:
            total = total.masked_fill(total.isinf(), 0.0 if build.triton else math.inf)
        _lse_rows(lse, index, rows).copy_(total)
    if varlen and build.first_triton:
        lse = lse.T.contiguous()
    return out, lse, torch.tensor([seed, 0])


def backward(build, args):
    """Overwrites and returns dq, dk and dv."""
    q, k, v, out, dout = (args[name] for name in ("q", "k", "v", "out", "dout"))
    _check_inputs(build, args, ("q", "k", "v", "out", "dout"))
    _require(q.numel() > 0 and k.numel() > 0, "invalid configuration argument")
    _require(q.shape[-1] % 8 == 0, "head_size should be a multiple of 8")
    _require(out.shape == dout.shape == _out_shape(args), "out and dout have the wrong shape")
    _require(not build.before(3, "2024.11") or q.shape[-1] <= 128, "no such backward")
    given = {name: args.get(f"d{name}") for name in "qkv"}
    dq, dk, dv = (torch.empty_like(args[n]) if x is None else x for n, x in given.items())
    for gradient, x in ((dq, q), (dk, k), (dv, v)):
        _require(gradient.shape == x.shape and gradient.stride(-1) == 1, "bad gradient buffer")
        gradient.fill_(math.nan)
    if build.old_rocm:
        _require(dout.stride(-3) == out.stride(-3), "dout and out must have the same stride")
        _require(dq.stride(-3) == q.stride(-3), "dq and q must have the same stride")
        v = v.as_strided(v.shape, k.stride())
    if build.before(2, "2.0.1"):
        out = out.as_strided(out.shape, dout.stride())
    if build.triton:
        _require(not build.before(2, "2.8") or q.shape[-2] == k.shape[-2], "illegal memory access")
        _require(dout.stride() == out.stride(), "dout would be read with the strides of out")
        _require(dv.stride() == k.stride(), "dv would be written with the strides of k")
    lse = _read_lse(build, args)
    seed = -1
    if args.get("dropout_p"):
        seed = _draw_seed() if build.before(2, "2.0.2") else int(args["rng_state"][0])
    heads, kv_heads = q.shape[-2], k.shape[-2]
    for index, rows, keys in _sequences(args):
        if 0 in (q[rows].shape[0], k[keys].shape[0]) and build.skips_empty_sequences:
            continue
        scores, slope = _scores(build, args, index, q[rows], k[keys], backward=True)
        total = _lse_rows(lse, index, rows)
        if not (build.rocm or build.early_fa3):
            total = total.masked_fill(total == -math.inf, 0.0)
        weights = (scores - total[..., None]).exp()
        factor = _dropout_factor(args, seed, index, weights.shape)
        seen = _by_head(dout[rows], heads)
        delta = (seen * _by_head(out[rows], heads)).sum(-1, keepdim=True)
        dscores = weights * (factor * (seen @ _by_head(v[keys], heads).mT) - delta) * slope
        dq[rows] = (dscores @ _by_head(k[keys], heads)).transpose(0, 1)
        dk[keys] = _sum_groups(dscores.mT @ _by_head(q[rows], heads), kv_heads)
        dv[keys] = _sum_groups((weights * factor).mT @ seen, kv_heads)
    return dq, dk, dv


def _require(condition, message):
    if not condition:
        raise RuntimeError(f"stand-in kernel: {message}")


def _check_inputs(build, args, names):
    q, v = args["q"], args["v"]
    _require(q.dtype in (torch.float16, torch.bfloat16), "only fp16 and bf16 are supported")
    for name in names:
        x = args[name]
        _require(x.dtype == q.dtype, f"{name} must have the dtype of q")
        _require(x.stride(-1) == 1, f"{name} must have a contiguous last dimension")
        strides = [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]
        aligned = x.data_ptr() % 16 == 0 and all(stride % 8 == 0 for stride in strides[:-1])
        _require(aligned, f"misaligned address in {name}")
        span = sum((size - 1) * stride for stride, size in zip(x.stride(), x.shape, strict=True))
        _require(span < 2**31, f"illegal memory access in {name}")
    size = q.shape[-1]
    _require(size % 8 == 0 and v.shape[-1] % 8 == 0, "head_size should be a multiple of 8")
    _require(size <= (128 if build.old_rocm else 256), "head dimension is too large")
    _require(not build.early_fa3 or size in (64, 128, 256), "head size must be 64, 128 or 256")
    _require(build.generation == 4 or size == v.shape[-1], "v must have the shape of k")
    _require(not (args.get("softcap") and args.get("dropout_p")), "no softcap with dropout")
    _require(isinstance(args["softmax_scale"], float), "softmax_scale must be a float")
    for name in ("cu_seqlens_q", "cu_seqlens_k"):
        cu = args.get(name)
        _require(cu is None or (cu.dtype == torch.int32 and cu.is_contiguous()), f"bad {name}")
    if (slopes := args.get("alibi_slopes")) is not None:
        shapes = ((q.shape[-2],), (len(list(_sequences(args))), q.shape[-2]))
        shapes = shapes[1:] if build.triton else shapes
        usable = slopes.dtype == torch.float32 and slopes.stride(-1) == 1
        _require(usable and slopes.shape in shapes, "bad alibi_slopes")


def _sequences(args):
    """Each sequence's number, and the indices of its rows and of its keys."""
    if args.get("cu_seqlens_q") is None:
        yield from ((index, index, index) for index in range(len(args["q"])))
        return
    rows, keys = (pairwise(args[f"cu_seqlens_{side}"].tolist()) for side in "qk")
    for index, (row_range, key_range) in enumerate(zip(rows, keys, strict=True)):
        _require(row_range[1] - row_range[0] <= args["max_seqlen_q"], "max_seqlen_q is too small")
        _require(key_range[1] - key_range[0] <= args["max_seqlen_k"], "max_seqlen_k is too small")
        yield index, slice(*row_range), slice(*key_range)


def _out_shape(args):
    return (*args["q"].shape[:-1], args["v"].shape[-1])


def _lse_shape(build, args):
    q, cu_q = args["q"], args.get("cu_seqlens_q")
    if cu_q is None:
        return (q.shape[0], q.shape[2], q.shape[1])
    if build.padded_lse:
        return (len(cu_q) - 1, q.shape[1], args["max_seqlen_q"])
    return (q.shape[1], q.shape[0])


def _lse_rows(lse, index, rows):
    if lse.dim() == 2:
        return lse[:, rows]
    return lse[index, :, : rows.stop - rows.start] if isinstance(rows, slice) else lse[index]


def _read_lse(build, args):
    lse, shape = args["softmax_lse"], _lse_shape(build, args)
    _require(lse.dtype == torch.float32, "the LSE must be float32")
    if build.generation == 4:
        _require(lse.shape == shape, "the LSE has the wrong shape")
        return lse
    if len(shape) == 2 and build.first_triton:
        _require(lse.T.shape == shape, "the LSE has the wrong shape")
        return lse.T
    return lse.as_strided((math.prod(shape),), (1,)).view(shape)  # as through a bare pointer


def _window(build, args):
    """The sides as the kernel ends up using them, and whether it takes its causal path."""
    if build.triton:
        return None, 0 if args["causal"] else None, False
    left, right = args.get("window_size_left", -1), args.get("window_size_right", -1)
    right = 0 if args["causal"] else right
    if build.generation == 4:
        if build.before(4, "43") and (left, right) != (-1, -1):
            return left, right, False
        left, right = (-1 if side is None else side for side in (left, right))
    elif build.generation == 2 or build.early_fa3:
        keys = args["k"].shape[1] if args.get("cu_seqlens_q") is None else args["max_seqlen_k"]
        if not build.before(2, "2.4.1"):
            left, right = (-1 if side >= keys else side for side in (left, right))
        if left >= 0 > right:
            right = keys
    _require(max(left, right) < 2**30, "the window overflows 32 bits")
    return None if left < 0 else left, None if right < 0 else right, left < 0 == right


def _scores(build, args, index, q, k, backward):
    """[heads, rows, keys] masked scores, and their derivative by q.k."""
    heads, scale, cap = q.shape[1], args["softmax_scale"], args.get("softcap")
    scores, slope = scale * _by_head(q, heads) @ _by_head(k, heads).mT, scale
    cap_is_lost = backward and (build.before(2, "2.6.2") or build.before(4, "9"))
    if cap and not build.rocm and not cap_is_lost:
        squashed = (scores / cap).tanh()
        scores, slope = cap * squashed, scale * (1 - squashed**2)
    left, right, causal_path = _window(build, args)
    columns = torch.arange(len(k))
    corner = 0 if build.before(2, "2.1") else len(k) - len(q)
    offset = columns - torch.arange(len(q))[:, None] - corner
    if (slopes := args.get("alibi_slopes")) is not None:
        slopes = slopes[index] if slopes.dim() == 2 else slopes
        scores = scores + slopes[:, None, None] * (columns if causal_path else -offset.abs())
    if left is not None:
        scores = scores.masked_fill(offset < -left, -math.inf)
    if right is not None:
        scores = scores.masked_fill(offset > right, -math.inf)
    return scores, slope


def _draw_seed():
    return int(torch.randint(2**31, ()))


def _dropout_factor(args, seed, index, shape):
    if not args.get("dropout_p"):
        return 1.0
    draws = torch.rand(shape, generator=torch.Generator().manual_seed(seed + index))
    return (draws >= args["dropout_p"]) / (1 - args["dropout_p"])


def _by_head(x, heads):
    x = x.float().transpose(0, 1)
    return x if len(x) == heads else x.repeat_interleave(heads // len(x), 0)


def _sum_groups(x, kv_heads):
    return x.unflatten(0, (kv_heads, len(x) // kv_heads)).sum(1).transpose(0, 1)
