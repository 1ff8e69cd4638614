"""Which calls a release can run, as plain sentences, and the head sizes at which it runs them."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch

from .quirks import Release
from .signatures import Entry


class Unsupported(ValueError):
    """This flash-attn cannot run the call. `reasons` is what `why_not` says about it."""

    def __init__(self, reasons: list[str]) -> None:
        super().__init__(reasons)
        self.reasons = reasons

    def __str__(self) -> str:
        return " ".join(self.reasons)


class Use(NamedTuple):
    """A call in plain values. A `capability` or `dtype` of None is not judged."""

    capability: tuple[int, int] | None = None
    dtype: torch.dtype | None = None
    qk_dim: int = 128
    v_dim: int = 128
    heads: int = 1
    kv_heads: int = 1
    sequences: int = 1
    rows: int = 1  # of the longest sequence
    keys: int = 1
    elements: int = 0  # of the largest tensor
    varlen: bool = False
    causal: bool = False
    windowed: bool = False
    softcap: bool = False
    dropout: bool = False
    alibi: bool = False
    deterministic: bool = False
    needs_grad: bool = True


def objections(release: Release, quirks: Collection[str], use: Use) -> list[str]:
    clauses = [
        *_about_parameters(release, quirks, use),
        *_about_features(quirks, use),
        *_about_hardware(release, quirks, use),
        *_about_head_sizes(release, quirks, use),
        *_about_offsets(release, quirks, use),
    ]
    return [f"{release} {clause}" for clause in dict.fromkeys(clauses)]


def padded_head_sizes(release: Release, quirks: Collection[str], use: Use) -> tuple[int, int]:
    """The smallest Q/K and V sizes, no smaller than the given ones, that have a kernel."""
    qk_dim, v_dim = _round_up(use.qk_dim, 8), _round_up(use.v_dim, 8)
    wider = max(qk_dim, v_dim)
    major = use.capability[0] if use.capability else None
    if "three_head_sizes" in quirks:
        wider = next((size for size in (64, 128, 256) if size >= wider), wider)
    elif release.generation == 4 and major in (10, 11):
        if wider <= 128:
            return qk_dim, v_dim
        if qk_dim <= 192 and v_dim <= 128:
            return 192, 128
        wider = max(wider, 256)
    elif major == 9 and "equal_head_sizes" not in quirks:
        if release.generation == 3:
            has_kernel = 128 < qk_dim <= 192 and 96 < v_dim <= 128
        else:
            has_kernel = (qk_dim, v_dim) == (192, 128)
            has_kernel &= use.heads == use.kv_heads or not use.needs_grad
            # It accepts any size, but 4.0.0b43 makes an illegal memory access at 160 and 224.
            wider = next((size for size in (32, 64, 96, 128, 192, 256) if size >= wider), wider)
        if has_kernel:
            return qk_dim, v_dim
    return wider, wider


def _about_parameters(release: Release, quirks: Collection[str], use: Use) -> Iterator[str]:
    wanted = {"q": True, "k": True, "v": True, "softmax_scale": True}
    wanted |= {"cu_seqlens_q": use.varlen, "cu_seqlens_k": use.varlen}
    wanted |= {"causal": use.causal, "window_size": use.windowed or (use.causal and use.alibi)}
    wanted |= {"softcap": use.softcap, "dropout_p": use.dropout, "alibi_slopes": use.alibi}
    yield from _about_entry(release.interface.entry(varlen=use.varlen, backward=False), wanted)
    if use.needs_grad:
        wanted |= {"dout": True, "out": True, "lse": True, "deterministic": use.deterministic}
        wanted["rng_state"] = use.dropout and "no_rng_state" not in quirks
        yield from _about_entry(release.interface.entry(varlen=use.varlen, backward=True), wanted)


def _about_entry(entry: Entry | None, wanted: dict[str, bool]) -> Iterator[str]:
    if entry is None:
        yield "has no backward function. Install a complete release."
        return
    if entry.unknown:
        yield (
            f"requires {', '.join(entry.unknown)} in {entry.name}, which te-cp-attention does not "
            "know. Upgrade te-cp-attention, or install an older flash-attn."
        )
    for name, is_wanted in wanted.items():
        if is_wanted and not entry.carries(name):
            yield f"has no parameter for {name}. Use a release that has one, or another backend."


def _about_features(quirks: Collection[str], use: Use) -> Iterator[str]:
    if use.dtype not in (None, torch.float16, torch.bfloat16):
        yield f"cannot take dtype {use.dtype}. Use float16 or bfloat16."
    if use.windowed and "ignored_window" in quirks:
        yield "can ignore window_size. Use another backend."
    if use.dropout and "constant_dropout_seed" in quirks:
        yield "cannot draw a new mask for each call with dropout_p. Use another backend."
    if use.needs_grad and "unfinished_backward" in quirks:
        yield "has no reliable backward. Upgrade to 2.8.0 or later."
    if not use.softcap:
        return
    if use.dropout:
        yield "cannot combine softcap with dropout. Turn one off, or use another backend."
    if "ignored_softcap" in quirks:
        yield "ignores softcap. Use another backend."
    elif "broken_softcap_backward" in quirks and use.needs_grad:
        yield "leaves softcap out of its backward. Upgrade to 2.6.2 or 4.0.0b9, or later."


def _about_hardware(release: Release, quirks: Collection[str], use: Use) -> Iterator[str]:
    if release.rocm and release.generation != 2:
        yield "has no kernels for ROCm. Install flash-attn 2."
    if release.rocm or use.capability is None:
        return
    major, gpu = use.capability[0], "sm{}{}".format(*use.capability)
    lowest = 9 if release.early_fa3 else 8
    if major < lowest:
        yield f"needs sm{lowest}0 or later, not {gpu}. Use another backend."
    elif "no_gpu_after_sm90" in quirks and use.capability > (9, 0):
        yield f"stops at sm90 and cannot run on {gpu}. Install flash-attn 2.7.3 or later, or 4."
    if release.generation != 4 or not use.needs_grad:
        return
    if major == 8:
        yield f"has no backward on {gpu}. Install flash-attn 2."
    if major == 12 and use.deterministic:
        yield f"has no deterministic backward on {gpu}. Install flash-attn 2."
    is_plain = not (use.varlen or use.windowed or use.deterministic)
    if major == 9 and "plain_sm90_backward" in quirks and not is_plain:
        yield "has no varlen, windowed or deterministic backward on sm90. Upgrade to 4.0.0b5."


def _about_head_sizes(release: Release, quirks: Collection[str], use: Use) -> Iterator[str]:
    size = max(padded_head_sizes(release, quirks, use))
    given = f"head size {max(use.qk_dim, use.v_dim)}"
    major, minor = use.capability or (0, 0)
    narrow = (
        "head_size_128" in quirks
        or ("backward_head_size_128" in quirks and use.needs_grad)
        or (release.generation == 4 and major in (8, 12))
    )
    limit = 128 if narrow else 256
    if size > limit:
        yield f"cannot take {given} here: its limit is {limit}. Use another backend."
        return
    if size == 256 and major in (10, 11):
        yield from _about_256_on_sm100(quirks, use, f"sm{major}{minor}")
    if size <= 192 or not use.needs_grad:
        return
    if release.generation == 3 and use.deterministic:
        yield f"has no deterministic backward for {given}: its limit is 192. Use another backend."
    if release.rocm or not (major == 12 or (major == 8 and minor > 0)):
        return
    gpu = f"sm{major}{minor}"
    if "no_wide_backward_on_small_gpus" in quirks or (
        "no_224_backward_on_small_gpus" in quirks and size <= 224
    ):
        yield f"has no backward for {given} on {gpu}. Upgrade to 2.6.2 or later."
    elif "no_wide_dropout_on_small_gpus" in quirks and use.dropout:
        yield f"has no backward for {given} with dropout on {gpu}. Use another backend."


def _about_256_on_sm100(quirks: Collection[str], use: Use, gpu: str) -> Iterator[str]:
    """FA4 began this size, to which narrower ones are padded, with kernels of their own."""
    sizes = f"head sizes {use.qk_dim}/{use.v_dim} on {gpu}"
    if "no_256_on_sm100" in quirks:
        yield f"has no kernel for {sizes}. Upgrade to 4.0.0b39 or later."
        return
    is_plain = "plain_256_forward_on_sm100" in quirks or (
        "plain_256_backward_on_sm100" in quirks and use.needs_grad
    )
    if is_plain and (use.windowed or use.softcap):
        yield f"has no window or softcap for {sizes}. Upgrade to 4.0.0b39 or later."
    if "no_deterministic_256_on_sm100" in quirks and use.deterministic and use.needs_grad:
        yield f"has no deterministic backward for {sizes}. Upgrade to 4.0.0b34 or later."


def _about_offsets(release: Release, quirks: Collection[str], use: Use) -> Iterator[str]:
    size = max(padded_head_sizes(release, quirks, use))
    elements = use.elements * size // max(use.qk_dim, use.v_dim)
    if "int32_offsets" in quirks and elements >= 2**31:
        yield f"overflows its 32-bit offsets with {elements} elements. Split the call by heads."
    if use.needs_grad:
        # dQ is summed in a scratch whose rows and head size are rounded up, with 128 spare rows
        # for each varlen sequence. Under GQA, dK and dV are first written for every query head.
        row = use.heads * (_round_up(size, 32) if size <= 192 else 256)
        rows = _round_up(use.rows, 128) + (128 * use.sequences if use.varlen else 0)
        batched = not use.varlen and use.sequences > 1
        wraps = "int32_scratch_rows" in quirks or ("int32_scratch_batch" in quirks and batched)
        if wraps and rows * row >= 2**31:
            yield (
                f"overflows a 32-bit offset in its backward with {use.sequences} sequence(s) of up "
                f"to {use.rows} queries and {use.heads} heads. Split the call by heads."
            )
        tokens = elements // (use.kv_heads * size)
        elements = max(elements, min(tokens, use.sequences * max(use.rows, use.keys)) * row)
    if "uint32_offsets" in quirks and elements >= 2**32:
        yield f"overflows its 32-bit offsets with {elements} elements. Upgrade to 2.5.0 or later."


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
