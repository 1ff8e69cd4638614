"""Choose a kernel for each call: the first one, in order of speed, that has no objection."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

from ..plan.tile import Shape
from . import intervals, trial
from .blockwise import BLOCKWISE
from .flash import FLASH_2, FLASH_3, FLASH_4
from .fused import CUDNN
from .protocol import Kernel, Request, Traits
from .splitting import REACH, cannot_be_split, stored_scores
from .torch_ops import TORCH_CPU_FLASH, TORCH_CUDNN, TORCH_EFFICIENT, TORCH_FLASH
from .wide import WIDE_HEADS

logger = logging.getLogger("te_cp_attention")

_SWITCHES = {"fused": "NVTE_FUSED_ATTN", "flash": "NVTE_FLASH_ATTN", "sdpa": "NVTE_UNFUSED_ATTN"}


class Allowed(NamedTuple):
    backends: frozenset[str] = frozenset(_SWITCHES)
    because: str = ""  # the setting that excluded the others


class NoKernelError(ValueError):
    """No allowed kernel can run a call. The message has each one's reasons."""


def switches_now(backend: str, follow_nvte: bool = True) -> str:
    """An explicit backend wins; otherwise TransformerEngine's variables restrict the choice."""
    if backend != "auto" or not follow_nvte:
        return ""
    return " ".join(
        [name for name, variable in _SWITCHES.items() if os.environ.get(variable) == "0"]
    )


@lru_cache(maxsize=64)
def allowed_under(backend: str, switched_off: str) -> Allowed:
    if backend != "auto":
        return Allowed(frozenset([backend]), f"backend={backend!r}")
    off = switched_off.split()
    # Megatron switches all three off for attention_backend=local, which is plain torch.
    left = frozenset(_SWITCHES).difference(off) or frozenset(["sdpa"])
    return Allowed(left, " ".join(f"{_SWITCHES[name]}=0" for name in off))


def allowed_by(backend: str, follow_nvte: bool = True) -> Allowed:
    return allowed_under(backend, switches_now(backend, follow_nvte))


def _has_a_poor_cudnn_backward(request: Request) -> bool:
    shape = request.shape
    if shape.windowed and not shape.square:
        return True  # It skips no block of such a window.
    scores = stored_scores(shape) * request.batch * request.heads
    stores_all = request.traits.deterministic_in_cudnn
    return stores_all and (shape.varlen or scores >= REACH)


def _is_fastest_on_flash_4(request: Request) -> bool:
    """Only where that was measured: each kind of call costs it seconds of compilation.

    A pack's kinds change from step to step, so those seconds would come in mid-run.
    """
    traits, shape = request.traits, request.shape
    is_measured = traits.hardware.capability == (9, 0) and traits.qk_dim == traits.v_dim == 128
    return is_measured and not shape.varlen and min(shape.rows, shape.keys) >= 4096


def in_order(request: Request) -> list[Kernel]:
    """Fastest first. `docs/backends.md` has the measurements, which are from sm90 only."""
    hardware = request.traits.hardware
    fast: list[Kernel]
    if hardware.kind != "cuda" or hardware.capability < (9, 0):
        fast = [FLASH_2, FLASH_3, FLASH_4, CUDNN, TORCH_FLASH, TORCH_CUDNN]
    elif request.traits.needs_grad and _has_a_poor_cudnn_backward(request):
        fast = [FLASH_3, FLASH_4, FLASH_2, TORCH_FLASH, CUDNN, TORCH_CUDNN]
    elif _is_fastest_on_flash_4(request):
        fast = [FLASH_4, CUDNN, FLASH_3, TORCH_CUDNN, FLASH_2, TORCH_FLASH]
    else:
        fast = [CUDNN, FLASH_3, FLASH_4, TORCH_CUDNN, FLASH_2, TORCH_FLASH]
    fast.insert(0 if intervals.is_fastest(request) else len(fast), intervals.CUDNN_INTERVALS)
    return [*fast, WIDE_HEADS, TORCH_EFFICIENT, TORCH_CPU_FLASH, BLOCKWISE]


def known_objections(kernel: Kernel, request: Request) -> list[str]:
    too_large = cannot_be_split(request, kernel.needs) if kernel.needs.aligned else []
    no_band = ["it needs a band"] if request.shape.irregular and kernel.needs.band else []
    return kernel.why_not(request) + too_large + no_band


def objections(kernel: Kernel, request: Request) -> list[str]:
    """Runs the kernel's trial, if the tables have nothing against it and the kind is new."""
    return known_objections(kernel, request) or trial.objections(kernel, request)


def objections_under(allowed: Allowed, kernel: Kernel, request: Request) -> list[str]:
    if kernel.backend in allowed.backends:
        return objections(kernel, request)
    return [f"excluded by {allowed.because}", *known_objections(kernel, request)]


def _report(kernels: list[Kernel], request: Request, allowed: Allowed) -> str:
    return "\n".join(
        f"  {kernel.backend} ({kernel.name}): "
        + "; ".join(objections_under(allowed, kernel, request))
        for kernel in kernels
    )


@lru_cache(maxsize=1024)
def _first_willing(request: Request, backends: frozenset[str]) -> Kernel | None:
    allowed = (kernel for kernel in in_order(request) if kernel.backend in backends)
    return next((kernel for kernel in allowed if not objections(kernel, request)), None)


def require_kernel(request: Request, allowed: Allowed) -> Kernel:
    kernel = _first_willing(request, allowed.backends)
    if kernel is None:
        report = _report(in_order(request), request, allowed)
        fix = f"Remove {allowed.because} to allow every backend." if allowed.because else ""
        raise NoKernelError(f"No backend can run attention ({request}):\n{report}\n{fix}")
    return kernel


@lru_cache(maxsize=256)
def takes_irregular_tiles(traits: Traits, heads: int, kv_heads: int, allowed: Allowed) -> bool:
    """Whether the one fast kernel that does can serve these calls."""
    request = Request(traits, Shape(1, 1, varlen=True, irregular=True), 1, heads, kv_heads)
    kernel = intervals.CUDNN_INTERVALS
    return intervals.is_fastest(request) and not objections_under(allowed, kernel, request)


_announced: set[tuple[str, str]] = set()


@lru_cache(maxsize=1024)
def select(request: Request, allowed: Allowed) -> Kernel:
    """The kernel for one call of a plan that `require_kernel` has accepted.

    If only this rank's tile defeats the allowed kernels, raising would leave the other ranks
    waiting, so another exact kernel takes it, with a warning.
    """
    kernel = _first_willing(request, allowed.backends) or require_kernel(request, Allowed())
    kind = str(request)
    if (kind, kernel.name) not in _announced:
        _announced.add((kind, kernel.name))
        logger.info("attention (%s) runs on %s (%s)", kind, kernel.backend, kernel.name)
        is_slow = kernel is BLOCKWISE and request.traits.hardware.is_gpu
        if is_slow or kernel.backend not in allowed.backends:
            order = in_order(request)
            report = _report(order[: order.index(kernel)], request, allowed)
            how = "plain torch, which is slow" if is_slow else kernel.name
            warnings.warn(f"Attention ({kind}) falls back to {how}:\n{report}", stacklevel=2)
    return kernel


_recordings: list[list[str]] = []


@contextmanager
def record_kernels() -> Iterator[list[str]]:
    """Collect the name of the kernel behind each forward and backward call inside the block."""
    names: list[str] = []
    _recordings.append(names)
    try:
        yield names
    finally:
        _recordings[:] = [other for other in _recordings if other is not names]


def note_use(name: str) -> None:
    for names in _recordings:
        names.append(name)


def forget_choices() -> None:
    _first_willing.cache_clear()
    select.cache_clear()
    takes_irregular_tiles.cache_clear()
    _announced.clear()
    trial.verdicts.clear()
