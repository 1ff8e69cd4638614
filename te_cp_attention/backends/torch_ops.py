"""torch's own attention operators, called directly: its public function hides the LSE.

On ROCm the flash and efficient operators run AOTriton. Their limits there come from its source and
torch's; they have never been run.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .. import rowops
from ..adapters.flash_attn.packing import pack_lse, unpack_lse
from ..plan.runs import expand_runs
from ..plan.tile import Shape, Tile
from ..uploads import on_device
from .hardware import Hardware
from .objections import beyond_head_size, lacking, unless_16_bit, unless_16_bit_on_ampere
from .protocol import Call, Gradients, Needs, Partial, Request

aten = torch.ops.aten

_MOST_PADDED_ROWS = 1 << 24


def _by_head(x: Tensor) -> Tensor:
    return x.permute(1, 2, 0, 3)


def _by_token(x: Tensor) -> Tensor:
    return x.permute(2, 0, 1, 3)


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    return x if x.size(2) == heads else x.repeat_interleave(heads // x.size(2), 2)


def _sum_heads(grad: Tensor, like: Tensor) -> Tensor:
    if grad.size(2) != like.size(2):
        grad = grad.unflatten(2, (like.size(2), -1)).sum(3, dtype=rowops.sum_dtype(grad.dtype))
    return grad.to(like.dtype)


def _running_totals(tile: Tile, device: torch.device) -> tuple[Any, Any, int, int]:
    if tile.segments is None:
        return None, None, tile.rows, tile.keys
    cu_q, cu_k = on_device(tile.segments.cu_q, device), on_device(tile.segments.cu_k, device)
    return cu_q, cu_k, tile.shape.rows, tile.shape.keys


@contextmanager
def _deterministic_algorithms(wanted: bool) -> Iterator[None]:
    """The flash backward has no argument for this; it reads torch's global switch."""
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    if not wanted or (enabled and not warn_only):
        yield
        return
    torch._C._set_deterministic_algorithms(True, warn_only=False)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(enabled, warn_only=warn_only)


def _too_much_padding(shape: Shape) -> list[str]:
    """For an operator whose LSE is `[sequences, heads, longest]` even for packed input."""
    if shape.sequences * shape.rows <= _MOST_PADDED_ROWS:
        return []
    return [f"it would pad {shape.sequences} sequences to {shape.rows} rows each"]


def _unless_natural_lse(hardware: Hardware) -> list[str]:
    """AOTriton 0.11 brought it, and the bottom-right diagonal.

    AMD's builds of older releases carry newer AOTritons, so the release cannot say when to convert.
    """
    is_old = hardware.torch_release < (2, 9)
    return ["on ROCm its LSE can be in base 2 before torch 2.9"] if is_old else []


def _alike_on_rocm(call: Call, *tensors: Tensor) -> Iterator[Tensor]:
    """Up to AOTriton 0.13 a short backward reads dO with the strides of O, and a V laid out unlike
    Q and K is reported to give a wrong output (ROCm/pytorch issue 3230)."""
    is_rocm = call.traits.hardware.kind == "rocm"
    return (x.contiguous() if is_rocm else x for x in tensors)


def _flash_backward_head_limit(hardware: Hardware) -> int:
    """GPUs with about 100 KB of shared memory run a forward whose backward they refuse."""
    if (
        hardware.kind != "cuda"
        or hardware.capability[0] in (9, 10)
        or hardware.capability == (8, 0)
    ):
        return 256
    return 64 if hardware.torch_release < (2, 1) else 192


class TorchFlash:
    name = "torch-flash"
    backend = "sdpa"
    version = f"torch {torch.__version__}"
    needs = Needs(8, equal_dims=True, no_gaps=True, aligned=True, default_generator=True)
    # Packed LSE is `[sequences, heads, longest]` before torch 2.7, and on ROCm before 2.13. Vendor
    # builds backport, so the release is no guide: each packed forward tells the backward.
    _pads_lse = False

    def why_not(self, request: Request) -> list[str]:
        traits, hardware = request.traits, request.traits.hardware
        if hardware.kind == "rocm":
            return _unless_natural_lse(hardware) or self._why_not_on_rocm(request)
        reasons = unless_16_bit_on_ampere(traits) + beyond_head_size(traits, 256)
        if traits.needs_grad and not reasons:
            limit = _flash_backward_head_limit(hardware)
            reasons += beyond_head_size(traits, limit, f" in backward on {hardware}")
        if hardware.torch_release < (2, 7):
            reasons += _too_much_padding(request.shape)
        return reasons + lacking(request, "dropout", "varlen", "windowed", "offset")

    def _why_not_on_rocm(self, request: Request) -> list[str]:
        traits, release = request.traits, request.traits.hardware.torch_release
        # No windows: AOTriton measures them from the top left, and 0.11 uses the left side twice.
        reasons = lacking(request, "dropout", "varlen", "offset")
        reasons += unless_16_bit(traits) + beyond_head_size(traits, 512)
        if release < (2, 11) and request.shape.varlen:  # torch's own tests of them begin there.
            reasons.append("on ROCm packed sequences need torch 2.11")
        if release < (2, 13):  # which has AOTriton 0.12
            reasons += _too_much_padding(request.shape)
            if traits.deterministic and traits.needs_grad:
                reasons.append("on ROCm it has no deterministic backward before torch 2.13")
        return reasons

    def _options(self, call: Call, device: torch.device) -> tuple[tuple[Any, ...], dict[str, Any]]:
        tile = call.tile
        options: dict[str, Any] = {"scale": call.scale}
        if tile.shape.windowed:
            left = -1 if tile.left is None else tile.left
            options.update(window_size_left=left, window_size_right=tile.right)
        causal = tile.shape.causal and not tile.shape.windowed
        return (*_running_totals(tile, device), call.dropout, causal), options

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> Partial:
        arguments, options = self._options(call, q.device)
        inputs = _alike_on_rocm(call, *(_sequences(x, call.tile) for x in (q, k, v)))
        out, lse, *rng, _ = aten._flash_attention_forward(*inputs, *arguments, False, **options)
        if call.tile.segments is None:
            lse = lse.permute(2, 0, 1)
        else:
            self._pads_lse = lse.dim() == 3
            lse = (pack_lse(lse, arguments[0], len(q)) if self._pads_lse else lse).T.unsqueeze(1)
        return Partial(_tokens(out, call.tile), lse, rng if call.dropout else None)

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        call: Call,
        state: Any,
    ) -> Gradients:
        arguments, options = self._options(call, q.device)
        inputs = _alike_on_rocm(call, *(_sequences(x, call.tile) for x in (dout, q, k, v, out)))
        lse = lse.permute(1, 2, 0).contiguous()  # It is read through a bare pointer.
        if call.tile.segments is not None:
            lse = unpack_lse(lse[0], arguments[0], arguments[2]) if self._pads_lse else lse[0]
        rng = state or [q.new_empty(2, dtype=torch.int64)] * 2
        with _deterministic_algorithms(call.traits.deterministic):
            grads = aten._flash_attention_backward(*inputs, lse, *arguments, *rng, **options)
        dq, dk, dv = (_tokens(grad, call.tile) for grad in grads)
        return Gradients(dq, dk, dv)


def _sequences(x: Tensor, tile: Tile) -> Tensor:
    return x.transpose(0, 1) if tile.segments is None else x[:, 0]


def _tokens(x: Tensor, tile: Tile) -> Tensor:
    return x.transpose(0, 1) if tile.segments is None else x.unsqueeze(1)


class TorchEfficient:
    """The route for fp32, for GPUs before Ampere, and for head sizes above 256."""

    name = "torch-efficient"
    backend = "sdpa"
    version = f"torch {torch.__version__}"
    needs = Needs(8, no_gaps=True, aligned=True)
    _NO_MASK, _BOTTOM_RIGHT_CAUSAL = 0, 2
    _LSE_MULTIPLE = 32

    def why_not(self, request: Request) -> list[str]:
        traits, hardware, shape = request.traits, request.traits.hardware, request.shape
        if hardware.kind == "rocm":
            return _unless_natural_lse(hardware) or self._why_not_on_rocm(request)
        reasons = lacking(request, "varlen", "offset")
        if hardware.kind != "cuda":
            reasons.append(f"it needs a GPU, not {hardware}")
        elif traits.dtype == torch.float64 or (
            traits.dtype == torch.bfloat16 and hardware.capability < (8, 0)
        ):
            reasons.append(f"it has no {traits.dtype} kernel on {hardware}")
        return reasons + _too_much_padding(shape)

    def _why_not_on_rocm(self, request: Request) -> list[str]:
        traits = request.traits
        # No packs: with AOTriton 0.11 the LSE has room for one sequence, and the kernel writes all.
        reasons = lacking(request, "offset") + beyond_head_size(traits, 512)
        if traits.dtype == torch.float64:
            reasons.append(f"it has no {traits.dtype} kernel on {traits.hardware}")
        if traits.qk_dim != traits.v_dim and traits.hardware.torch_release < (2, 13):
            reasons.append("on ROCm it needs equal head sizes before torch 2.13")
        if traits.deterministic and traits.needs_grad:  # It raises for `num_splits_key`.
            reasons.append("on ROCm it has no deterministic backward")
        return reasons

    def _mask(self, tile: Tile) -> int:
        return self._BOTTOM_RIGHT_CAUSAL if tile.shape.causal else self._NO_MASK

    def _lse_places(self, tile: Tile, device: torch.device) -> tuple[Tensor, Tensor]:
        """Its LSE is `[sequences, heads, longest]` even for packed input."""
        parts = tile.segments
        assert parts is not None
        within = torch.from_numpy(expand_runs(0 * parts.q_len, parts.q_len))
        return on_device(tile.row_ranges, device)[2], within.to(device, non_blocking=True)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> Partial:
        tile = call.tile
        inputs = (_repeat_heads(x, q.size(2)).transpose(0, 1) for x in (q, k, v))
        out, lse, *_ = aten._efficient_attention_forward(
            *_alike_on_rocm(call, *inputs), None, *_running_totals(tile, q.device), 0.0,
            self._mask(tile), True, scale=call.scale,
        )  # fmt: skip
        if tile.segments is None:
            return Partial(out.transpose(0, 1), lse[..., : tile.rows].permute(2, 0, 1))
        sequence, within = self._lse_places(tile, q.device)
        return Partial(out.transpose(0, 1), lse[sequence, :, within].unsqueeze(1))

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        call: Call,
        state: Any,
    ) -> Gradients:
        tile, shape, heads = call.tile, call.tile.shape, q.size(2)
        multiple = 1 if call.traits.hardware.kind == "rocm" else self._LSE_MULTIPLE
        longest = shape.rows + -shape.rows % multiple
        padded = lse.new_full((shape.sequences * q.size(1), heads, longest), torch.inf)
        if tile.segments is None:
            padded[..., : tile.rows] = lse.permute(1, 2, 0)
        else:
            sequence, within = self._lse_places(tile, q.device)
            padded[sequence, :, within] = lse[:, 0]
        inputs = (_repeat_heads(x, heads).transpose(0, 1) for x in (dout, q, k, v))
        alike = _alike_on_rocm(call, *inputs)
        unused_rng = torch.zeros((), dtype=torch.int64, device="cpu")
        dq, dk, dv, _ = aten._efficient_attention_backward(
            # It assumes the strides of a contiguous `out`.
            *alike, None, out.transpose(0, 1).contiguous(), *_running_totals(tile, q.device),
            padded, 0.0, unused_rng, unused_rng, self._mask(tile), False,
            scale=call.scale, num_splits_key=1 if call.traits.deterministic else None,
        )  # fmt: skip
        dq, dk, dv = (grad.transpose(0, 1) for grad in (dq, dk, dv))
        return Gradients(dq, _sum_heads(dk, k), _sum_heads(dv, v))


class TorchCpuFlash:
    """Runs 16-bit input in fp32, because its backward sums gradients in the input's dtype."""

    name = "torch-cpu-flash"
    backend = "sdpa"
    version = f"torch {torch.__version__}"
    needs = Needs(equal_dims=True, aligned=True)

    def why_not(self, request: Request) -> list[str]:
        hardware = request.traits.hardware
        return lacking(request) if hardware.kind == "cpu" else [f"it is for CPUs, not {hardware}"]

    def _inputs(self, heads: int, *tensors: Tensor) -> Iterator[Tensor]:
        return (_by_head(_repeat_heads(x.to(rowops.sum_dtype(x.dtype)), heads)) for x in tensors)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> Partial:
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu(
            *self._inputs(q.size(2), q, k, v), 0.0, call.tile.shape.causal, scale=call.scale
        )
        return Partial(_by_token(out).to(q.dtype), lse.permute(2, 0, 1))

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        call: Call,
        state: Any,
    ) -> Gradients:
        grads = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *self._inputs(q.size(2), dout, q, k, v, out), lse.permute(1, 2, 0), 0.0,
            call.tile.shape.causal, scale=call.scale,
        )  # fmt: skip
        dq, dk, dv = map(_by_token, grads)
        return Gradients(dq.to(q.dtype), _sum_heads(dk, k), _sum_heads(dv, v))


class TorchCudnn:
    """cuDNN without nvidia-cudnn-frontend. Dense only: torch's packed route is ten times slower."""

    name = "torch-cudnn"
    backend = "fused"
    version = f"torch {torch.__version__}"
    needs = Needs(8, aligned=True)

    def why_not(self, request: Request) -> list[str]:
        traits, shape = request.traits, request.shape
        reasons = unless_16_bit_on_ampere(traits) + beyond_head_size(traits, 128) + lacking(request)
        if traits.hardware.torch_release < (2, 9):
            reasons.append("it mishandles strided input before torch 2.9")
        if traits.deterministic and traits.needs_grad:
            reasons.append("it has no deterministic backward")
        if traits.needs_grad and shape.keys % 128 == 64:  # pytorch issue 196678
            reasons.append(f"with {shape.keys} keys its dQ is NaN if all scores are very negative")
        if min(shape.rows, shape.keys) == 1:
            reasons.append("it does not support a single query or key")
        return reasons

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> Partial:
        out, lse, *_ = aten._scaled_dot_product_cudnn_attention(
            *map(_by_head, (q, k, v)), None, True, 0.0, call.tile.shape.causal, scale=call.scale
        )
        return Partial(_by_token(out), lse.view(out.shape[:3]).permute(2, 0, 1))

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        call: Call,
        state: Any,
    ) -> Gradients:
        # torch caches its graphs by the strides of q, k and v alone, so the rest must not vary.
        dout, q, k, v, out = (_by_head(x.contiguous()) for x in (dout, q, k, v, out))
        unused_rng = q.new_zeros((), dtype=torch.int64)
        grads = aten._scaled_dot_product_cudnn_attention_backward(
            dout, q, k, v, out, lse.permute(1, 2, 0).contiguous().unsqueeze(3),
            unused_rng, unused_rng, None, None, None, call.tile.rows, call.tile.keys,
            0.0, call.tile.shape.causal, scale=call.scale,
        )  # fmt: skip
        dq, dk, dv = map(_by_token, grads)
        return Gradients(dq, dk, dv)


TORCH_FLASH, TORCH_EFFICIENT = TorchFlash(), TorchEfficient()
TORCH_CPU_FLASH, TORCH_CUDNN = TorchCpuFlash(), TorchCudnn()
