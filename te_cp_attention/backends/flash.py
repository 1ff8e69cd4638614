"""The `flash` backend: one kernel for each generation of flash-attn."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..adapters import flash_attn
from ..plan.tile import Tile
from ..uploads import on_device
from .protocol import Call, Gradients, Needs, Partial, Request, Traits


class FlashKernel:
    backend = "flash"
    needs = Needs(no_gaps=True, aligned=True, default_generator=True)

    def __init__(self, generation: int) -> None:
        self.generation = generation
        self.name = f"flash-attn-{generation}"

    @cached_property
    def loaded(self) -> flash_attn.Adapter | str:
        """The adapter, or the reason why there is none. The first use imports flash-attn."""
        try:
            return flash_attn.load_generation(self.generation)
        except flash_attn.Unavailable as error:
            return str(error)

    @property
    def version(self) -> str:
        return str(self._adapter().release)

    def why_not(self, request: Request) -> list[str]:
        traits, shape, hardware = request.traits, request.shape, request.traits.hardware
        if not hardware.is_gpu:
            return [f"flash-attn needs a CUDA or ROCm GPU, not {hardware}."]
        adapter = self.loaded
        if isinstance(adapter, str):
            return [adapter]
        if adapter.release.rocm != (hardware.kind == "rocm"):
            return [f"{adapter.release} is not built for {hardware}. Install a build that is."]
        alibi = traits.bias == "alibi"
        lacking = {
            f"take a {traits.bias} tensor": traits.bias is not None and not alibi,
            "measure ALiBi's distance across shards": alibi and not shape.natural,
            "take an arbitrary mask": traits.mask,
            "return the largest logit": traits.max_logit,
            "seed dropout during CUDA graph capture": traits.seed_on_device,
        }
        reasons = [
            f"flash-attn cannot {action}. Use another backend."
            for action, wanted in lacking.items()
            if wanted
        ]
        # Lengths are left out: `launch` halves a call before it reaches the limits on offsets.
        return reasons + adapter.why_not(
            capability=hardware.capability,
            dtype=traits.dtype,
            qk_dim=traits.qk_dim,
            v_dim=traits.v_dim,
            heads=request.heads,
            kv_heads=request.kv_heads,
            varlen=shape.varlen,
            causal=shape.causal and not shape.windowed,
            windowed=shape.windowed,
            softcap=traits.softcap,
            dropout=traits.dropout,
            alibi=alibi,
            deterministic=traits.deterministic,
            needs_grad=traits.needs_grad,
        )

    def prepare(self, tile: Tile, traits: Traits, device: torch.device) -> None:
        if tile.segments is not None:
            _offsets(tile, device)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> Partial:
        adapter, options = self._adapter(), _options(call, q)
        if call.tile.segments is None:
            q, k, v = q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1)
            out, lse, state = adapter.forward(q, k, v, **options)
            return Partial(out.transpose(0, 1), lse.permute(2, 0, 1), state)
        out, lse, state = adapter.forward(q.squeeze(1), k.squeeze(1), v.squeeze(1), **options)
        return Partial(out.unsqueeze(1), lse.T.unsqueeze(1), state)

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
        adapter, options = self._adapter(), _options(call, q)
        options |= {"rng_state": state, "deterministic": call.traits.deterministic}
        if call.tile.segments is None:
            dout, q, k, v, out = (x.transpose(0, 1) for x in (dout, q, k, v, out))
            dq, dk, dv = adapter.backward(dout, q, k, v, out, lse.permute(1, 2, 0), **options)
            return Gradients(dq.transpose(0, 1), dk.transpose(0, 1), dv.transpose(0, 1))
        if self.generation > 2:
            dout, q, lse = _with_faults_in_the_lse(dout, q, lse)
        dout, q, k, v, out, lse = (x.squeeze(1) for x in (dout, q, k, v, out, lse))
        dq, dk, dv = adapter.backward(dout, q, k, v, out, lse.T, **options)
        return Gradients(dq.unsqueeze(1), dk.unsqueeze(1), dv.unsqueeze(1))

    def _adapter(self) -> flash_attn.Adapter:
        if isinstance(self.loaded, str):
            raise flash_attn.Unavailable(self.loaded)
        return self.loaded


def _with_faults_in_the_lse(dout: Tensor, q: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A packed backward of 4.0.0b43 reads blocks of Q and dO past the end of a sequence.

    Its weights for those rows are 0, but 0 times inf is NaN. The LSE stays inside its sequence, and
    a fault in Q has reached it already. flash-attn 3 loads its blocks in the same way.
    """
    return dout.nan_to_num(0, 0, 0), q.nan_to_num(0, 0, 0), lse + 0 * dout.sum(3, dtype=lse.dtype)


def _offsets(tile: Tile, device: torch.device) -> tuple[Tensor, Tensor]:
    """One tensor for both sides tells the adapter that no sequence is empty or off the diagonal."""
    assert tile.segments is not None
    cu_q = on_device(tile.segments.cu_q, device)
    is_shared = tile.right is not None and tile.shape.square
    return cu_q, cu_q if is_shared else on_device(tile.segments.cu_k, device)


def _options(call: Call, q: Tensor) -> dict[str, Any]:
    tile, segments = call.tile, call.tile.segments
    options = {
        "softmax_scale": call.scale,
        "window_size": (tile.left, tile.right),
        "softcap": call.softcap,
        "dropout_p": call.dropout,
        "alibi_slopes": call.slopes,
    }
    if segments is None:
        return options
    shape, (cu_q, cu_k) = tile.shape, _offsets(tile, q.device)
    lengths = {"max_seqlen_q": shape.rows, "max_seqlen_k": shape.keys}
    return {**options, **lengths, "cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k}


FLASH_2, FLASH_3, FLASH_4 = FlashKernel(2), FlashKernel(3), FlashKernel(4)


def report() -> dict[str, dict[str, Any]]:
    """For `doctor`: what was detected about each generation, or why it is unavailable."""
    return {
        kernel.name: (
            {"available": False, "reason": kernel.loaded}
            if isinstance(kernel.loaded, str)
            else {"available": True, **kernel.loaded.describe()}
        )
        for kernel in (FLASH_2, FLASH_3, FLASH_4)
    }
