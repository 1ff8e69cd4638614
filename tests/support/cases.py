"""One attention problem: how to run it on a rank, and how to judge the result."""

import sys
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import torch

from te_cp_attention import DotProductAttention, shard
from te_cp_attention.backends.selection import forget_choices, record_kernels
from te_cp_attention.runtime.plans import forget_plans, recent_calls
from tests.support import oracle

COMM_TYPES = ("p2p", "all_gather", "a2a", "a2a+p2p", "auto")
LAYOUTS = ("bshd", "sbhd", "thd")
STRATEGIES = {"zigzag": "dual_chunk_swap", "contiguous": "no_load_balance", "balanced": "balanced"}


def held_by(rooms, size, rank, layout):
    """Only `shard` says who holds what in the balanced layout."""
    if layout != "balanced":
        return oracle.held_by(rooms, size, rank, layout == "contiguous")
    offsets = torch.tensor([0, *rooms]).cumsum(0)
    return shard(torch.arange(sum(rooms)), size, rank, cu_seqlens_padded=offsets, layout=layout)


class Target(NamedTuple):
    """Where and how the tests run; see `--device` and `--backend`."""

    device: str = "cpu"
    backend: str = "auto"
    dtype: torch.dtype = torch.float32
    dim: int = 16
    stretch: int = 1  # multiplies lengths and windows, so that GPU kernels need several blocks


@dataclass(frozen=True)
class Case:
    layout: str = "bshd"
    mask: str = "causal"  # "padding" is added for thd
    # (left padding, real length, room): documents for thd, else batch entries of equal room.
    queries: tuple = ((0, 48, 48), (0, 48, 48))
    keys: tuple | None = None  # None is self attention
    window: tuple | None = None
    bottom_right: bool | None = None
    heads: tuple = (4, 2)
    dims: tuple | None = None  # None takes the target's
    scale: float | None = None
    softcap: float = 0.0
    bias: str = "no_bias"
    bias_shape: str = "1hss"  # for alibi: "default", "h" or "bh"
    softmax: str = "vanilla"
    max_logit: bool = False
    lengths_from: str = "cu_seqlens"  # or "attention_mask"
    shards: str = "zigzag"  # the token layout
    strides: str = "plain"  # "fused" projection views, "awkward", "qkv_layer" or "kv_layer"
    checkpoint: bool = False
    deterministic: bool = False
    magnitude: float = 1.0
    seed: int = 0

    @property
    def mask_type(self):
        if self.layout != "thd" or "padding" in self.mask:
            return self.mask
        return "padding" if self.mask == "no_mask" else f"padding_{self.mask}"

    @property
    def sides(self):
        return self.queries, self.keys or self.queries

    def on(self, target):
        """With the target's head size and lengths."""

        def stretched(side):
            return side and tuple(tuple(n * target.stretch for n in entry) for entry in side)

        window = self.window and tuple(max(n * target.stretch, -1) for n in self.window)
        sizes = {"queries": stretched(self.queries), "keys": stretched(self.keys), "window": window}
        return replace(self, dims=self.dims or (target.dim, target.dim), **sizes)

    def held_by(self, side, size, rank):
        rooms = [room for *_, room in self.sides[side]]
        return held_by(rooms if self.layout == "thd" else rooms[:1], size, rank, self.shards)


# Documents with gaps, an empty one, and one so short that some ranks hold only its padding.
PACK = ((0, 41, 48), (0, 24, 24), (0, 0, 24), (0, 3, 24), (0, 67, 72))


def case_for(layout, mask="causal", **options):
    return Case(layout, mask, **({"queries": PACK} if layout == "thd" else {}) | options)


def tokens_in(case, device):
    rows = ([side] if case.layout == "thd" else [[entry] for entry in side] for side in case.sides)
    return [oracle.tokens_of(each, device) for each in rows]


@lru_cache(maxsize=4)
def inputs_of(case, target):
    """Whole tensors, `[batch, tokens, heads, dim]`, with zeros in padding."""
    generator = torch.Generator().manual_seed(case.seed)

    def randn(*shape):
        return torch.randn(shape, generator=generator).to(target.device, target.dtype)

    (heads, kv_heads), (qk_dim, v_dim) = case.heads, case.dims
    real_q, real_k = (
        side.document[..., None, None] >= 0 for side in tokens_in(case, target.device)
    )
    (batch, rows), keys = real_q.shape[:2], real_k.size(1)
    x = {
        "q": randn(batch, rows, heads, qk_dim) * real_q * case.magnitude,
        "k": randn(batch, keys, kv_heads, qk_dim) * real_k,
        "v": randn(batch, keys, kv_heads, v_dim) * real_k,
        "dout": randn(batch, rows, heads, v_dim) * real_q,
        "real_q": real_q,
        "real_k": real_k,
    }
    if case.bias.endswith("scale_bias"):
        sizes = zip(case.bias_shape, (batch, heads, rows, keys), strict=True)
        x["bias"] = randn(*(1 if letter == "1" else size for letter, size in sizes))
    if case.bias == "alibi" and case.bias_shape in ("h", "bh"):
        shape = (heads,) if case.bias_shape == "h" else (len(case.queries), heads)
        x["slopes"] = randn(*shape).float().abs() / (8 * target.stretch)
    if case.mask == "arbitrary":
        x["hidden"] = randn(batch, 1 if case.bias_shape[1:2] == "1" else heads, rows, keys) > 0.3
        x["hidden"][:, :, 1::7] = True
    if case.softmax == "learnable":
        x["sinks"] = randn(heads).to(torch.promote_types(target.dtype, torch.float32)) + 2
    return x


def _alibi(case, x, queries, distance):
    slopes = x.get(
        "slopes", distance.new_tensor(oracle.alibi_slopes(case.heads[0]), dtype=torch.float32)
    )
    slopes = slopes.expand(len(case.queries), -1)
    per_row = slopes[queries.document].mT if case.layout == "thd" else slopes[:, :, None]
    return -per_row[..., None].double() * distance[:, None].abs()


@lru_cache(maxsize=8)
def expected(case, target, dtype=torch.float64):
    """The oracle's results. In a 16-bit `dtype` they show what naive attention would lose."""
    x, (queries, keys) = inputs_of(case, target), tokens_in(case, target.device)
    causal = "causal" in case.mask
    window = case.window or (-1, 0 if causal else -1)
    corner = case.mask.endswith("bottom_right") if causal else case.bottom_right is not False
    seen = oracle.visible(queries, keys, window, corner)[:, None]
    seen = seen & ~x["hidden"] if "hidden" in x else seen
    names = [name for name in ("q", "k", "v", "bias", "sinks") if name in x]
    leaves = {name: x[name].to(dtype, copy=True).requires_grad_() for name in names}
    options = {"scale": case.scale, "softcap": case.softcap, "sinks": leaves.get("sinks")}
    if case.softmax == "off-by-one":
        options["sinks"] = x["q"].new_zeros(case.heads[0], dtype=dtype)
    if case.bias == "alibi":
        options["post"] = _alibi(case, x, queries, oracle.distances(queries, keys, corner)).to(
            dtype
        )
    elif "bias" in x:
        options[case.bias.split("_")[0]] = leaves["bias"]
    out, greatest = oracle.attention(leaves["q"], leaves["k"], leaves["v"], seen, **options)
    grads = torch.autograd.grad(out, list(leaves.values()), x["dout"].to(dtype))
    found = {"out": out.detach(), **{f"d{name}": g for name, g in zip(names, grads, strict=True)}}
    found |= {"max_logit": greatest} if case.max_logit else {}
    return {name: value.double().cpu() for name, value in found.items()}


def in_layout(x, layout):
    return x if layout == "bshd" else x.transpose(0, 1) if layout == "sbhd" else x[0]


def strided(q, k, v, style):
    if style == "fused":  # Views of wider tensors, as Megatron's projection gives them.
        _, k, v = torch.cat([k, k, v], -1).split([k.size(-1), k.size(-1), v.size(-1)], -1)
        return torch.cat([q, q], -2)[..., : q.size(-2), :], k, v
    if style == "awkward":  # Heads outermost, a last stride of 2, and an unaligned start.
        q = q.movedim(-2, 0).contiguous().movedim(0, -2)
        return q, torch.stack([k, k], -1)[..., 0], torch.nn.functional.pad(v, (1, 0))[..., 1:]
    return q, k, v


def _length_arguments(case, x, device):
    if "padding" not in case.mask_type:
        return {}
    if case.lengths_from == "attention_mask":
        masks = tuple(~x[name][:, None, None, :, 0, 0] for name in ("real_q", "real_k"))
        return {"attention_mask": masks if case.keys else masks[0]}
    arguments = {}
    for name, side in zip(("q", "kv"), case.sides, strict=True):
        totals = torch.tensor([(0, 0, 0), *side]).cumsum(0).to(device, torch.int32)
        arguments[f"cu_seqlens_{name}"] = totals[:, 1].contiguous()
        if case.layout == "thd":
            arguments[f"cu_seqlens_{name}_padded"] = totals[:, 2].contiguous()
    return arguments


def module_for(case, target, cls=DotProductAttention, **options):
    if cls is DotProductAttention:
        options = {"backend": target.backend, "deterministic": case.deterministic} | options
    module = cls(
        case.heads[0],
        case.dims,
        case.heads[1],
        qkv_format=case.layout,
        attn_mask_type=case.mask_type,
        window_size=case.window,
        bottom_right_diagonal=case.bottom_right,
        softcap=case.softcap,
        attention_type="cross" if case.keys else "self",
        softmax_scale=case.scale,
        softmax_type=case.softmax,
        return_max_logit=case.max_logit,
        **options,
    ).to(target.device)
    if case.softmax == "learnable":
        module.softmax_offset.data = inputs_of(case, target)["sinks"].clone()
    return module


def local_call(case, target, size=1, rank=0, padding=torch.nan):
    """This rank's leaf tensors, the keyword arguments of `forward`, and the output's gradient."""
    x = inputs_of(case, target)
    rows, keys = (case.held_by(side, size, rank) for side in (0, 1))

    def local(name, real, index):
        whole = x[name].masked_fill(~x[real], padding)
        return in_layout(whole[:, index], case.layout).contiguous()

    leaves = {"q": local("q", "real_q", rows)}
    leaves |= {name: local(name, "real_k", keys) for name in "kv"}
    if "bias" in x:
        leaves["bias"] = x["bias"][:, :, rows] if x["bias"].size(2) > 1 else x["bias"].clone()
    q, k, v, *bias = (leaf.requires_grad_() for leaf in leaves.values())
    if case.strides == "qkv_layer":
        arguments = {"qkv_layer": torch.stack([q, k, v], -2), "qkv_interleave_dim": -2}
    elif case.strides == "kv_layer":
        arguments = {"query_layer": q, "kv_layer": torch.stack([k, v], -3)}
    else:
        names = "query_layer", "key_layer", "value_layer"
        arguments = dict(zip(names, strided(q, k, v, case.strides), strict=True))
    arguments |= _length_arguments(case, x, target.device)
    if "hidden" in x:
        arguments["attention_mask"] = x["hidden"][:, :, rows]
    arguments |= {
        "core_attention_bias_type": case.bias,
        "core_attention_bias": bias[0] if bias else None,
        "alibi_slopes": x.get("slopes"),
        "checkpoint_core_attention": case.checkpoint,
    }
    return leaves, arguments, local("dout", "real_q", rows).flatten(-2)


@contextmanager
def dirty_memory(device):
    """Make uninitialised memory read as NaN."""
    if device == "cuda":
        sizes = [1 << 17] * 64 + [1 << 25]
        [torch.full((size,), torch.nan, device=device, dtype=torch.bfloat16) for size in sizes]
        yield
        return
    before = torch.are_deterministic_algorithms_enabled()
    torch._C._set_deterministic_algorithms(True)  # It also fills every new tensor.
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before)


def results_of(module, case, leaves, arguments, dout, call=None):
    out = (module if call is None else call)(**arguments)
    out, *greatest = out if case.max_logit else [out]
    assert out.shape == dout.shape and out.dtype == dout.dtype
    leaves = leaves | ({"sinks": module.softmax_offset} if case.softmax == "learnable" else {})
    for leaf in leaves.values():
        leaf.grad = None
    out.backward(dout)
    found = {"out": out.unflatten(-1, (case.heads[0], -1))}
    found |= {f"d{name}": leaf.grad for name, leaf in leaves.items()}
    found |= {"max_logit": greatest[0]} if greatest else {}
    return {name: value.detach().double().cpu() for name, value in found.items()}


def attach(module, case, place, comm_type):
    group = place.pair if comm_type == "a2a+p2p" else place.group
    module.set_context_parallel_group(group, None, None, comm_type, STRATEGIES[case.shards])
    return module


def run_on_rank(place, case, target, comm_type="auto"):
    """`place` is a `ranks.Place`, or None for no CP. `case` is already `on` the target."""
    module = module_for(case, target, link_gb_per_s=350)
    if place is not None:
        attach(module, case, place, comm_type)
    call = local_call(case, target, *((place.size, place.rank) if place else ()))
    with record_kernels() as kernels:
        return results_of(module, case, *call) | {"kernels": set(kernels)}


def _run_dirty(place, case, target, comm_type):
    with dirty_memory(target.device):
        return run_on_rank(place, case, target, comm_type)


def forget_kernels():
    """Their trials, their order, their plans, and the calls that would be planned again ahead."""
    forget_choices()
    forget_plans()
    recent_calls.clear()


@contextmanager
def fresh_plans():
    """Around a patched limit or choice: no earlier plan hides it, and none outlives it."""
    forget_plans()
    try:
        yield
    finally:
        forget_plans()


@contextmanager
def functions_called():
    """The names of the Python functions that this thread enters."""
    names = set()
    sys.setprofile(lambda frame, *_: names.add(frame.f_code.co_name))
    try:
        yield names
    finally:
        sys.setprofile(None)


def run_again(place, case, target, comm_type="auto"):
    """Plan on other values, and then run `case` on the plan that was kept."""
    _run_dirty(place, replace(case, seed=case.seed + 1), target, comm_type)
    with torch.autograd.set_multithreading_enabled(False), functions_called() as called:
        found = _run_dirty(place, case, target, comm_type)
    assert "plan_for" in called and not {"plan", "calls_on"} & called
    return found


def assemble(case, parts):
    """Whole `[batch, tokens, heads, dim]` results from each rank's."""
    orders = [
        torch.cat([case.held_by(side, len(parts), r) for r in range(len(parts))]) for side in (0, 1)
    ]
    whole = {}
    for name in parts[0]:
        values = [part[name] for part in parts]
        if name == "kernels":
            whole[name] = set().union(*values)
        elif name == "max_logit":
            assert all(torch.equal(value, values[0]) for value in values)
            whole[name] = values[0]
        elif name == "dsinks" or (name == "dbias" and case.bias_shape[2] == "1"):
            whole[name] = sum(values)
        elif name == "dbias":
            whole[name] = torch.cat(values, 2)[:, :, orders[0].argsort()]
        else:
            values = [
                x[None] if case.layout == "thd" else in_layout(x, case.layout) for x in values
            ]
            whole[name] = torch.cat(values, 1)[:, orders[name in ("dk", "dv")].argsort()]
    return whole


@lru_cache(maxsize=8)
def without_cp(case, target):
    return assemble(case, [_run_dirty(None, case, target, "auto")])


def errors(found, wanted):
    gap = torch.where(found == wanted, 0, found - wanted).nan_to_num(torch.inf)
    return torch.stack([gap.square().mean().sqrt(), gap.abs().max()])


def assert_matches(found, case, target, baseline=None):
    """16-bit error is held to a multiple of `baseline`'s, by default of naive attention's."""
    wanted, x = expected(case, target), inputs_of(case, target)
    for name, value in wanted.items():
        assert found[name].shape == value.shape, name
        if not value.numel():
            continue
        error, size = (
            errors(found[name], value),
            errors(value.nan_to_num(0, 0, 0), 0 * value.nan_to_num()),
        )
        if target.dtype.itemsize == 2:
            reference = (baseline or expected(case, target, target.dtype))[name]
            # One rounding of the result is allowed on top, as the reference may be exact by chance.
            rounding = torch.finfo(target.dtype).eps / 2 * size.clamp(min=1e-3)
            few = 4 if value.dim() == 1 else 1  # A handful of values gives a noisy reference.
            bound = few * (errors(reference, value) * torch.tensor([1.5, 3]) + rounding)
        else:
            bound = 100 * torch.finfo(target.dtype).eps * size.clamp(min=1) * max(case.magnitude, 1)
        assert (error <= bound).all(), f"{name}: rms and max error {error}, allowed {bound}"
    for name, real in ("out", "real_q"), ("dq", "real_q"), ("dk", "real_k"), ("dv", "real_k"):
        assert not found[name][~x[real][..., 0, 0].cpu()].any(), f"{name} is not zero in padding"
    sees_nothing = ~wanted["out"].any(3)
    assert not found["out"][sees_nothing].any() and not found["dq"][sees_nothing].any()


def check_alone(case, target):
    """Check `case` without CP. Returns the names of the kernels that ran."""
    case = case.on(target)
    found = without_cp(case, target)
    assert_matches(found, case, target)
    return found["kernels"]


def check_on(ranks, case, target, comm_type, size=4, run=_run_dirty):
    """Check `case` on `size` of `ranks`. Returns the names of the kernels that ran."""
    case = case.on(target)
    found = assemble(case, ranks.run(size, run, case, target, comm_type))
    baseline = without_cp(case, target) if target.dtype.itemsize == 2 else None
    assert_matches(found, case, target, baseline)
    return found["kernels"]
