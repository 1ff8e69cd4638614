"""What a call asks of a kernel, and what it gets back.

Tensors are strided `[tokens, batch, heads, dim]` views. LSE is a strided `[tokens, batch, heads]`
view in fp32 (fp64 for fp64 input), natural log, and `-inf` for a row that sees nothing.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from ..plan.tile import Shape, Tile
from .hardware import Hardware


class Traits(NamedTuple):
    """What one attention call asks for, apart from its shapes. Equal on all ranks."""

    hardware: Hardware
    dtype: torch.dtype
    qk_dim: int
    v_dim: int
    needs_grad: bool = True
    deterministic: bool = False
    dropout: bool = False
    softcap: bool = False
    bias: str | None = None  # "pre_scale_bias", "post_scale_bias" or "alibi"
    bias_needs_grad: bool = False
    mask: bool = False
    max_logit: bool = False
    seed_on_device: bool = False  # dropout during CUDA graph capture
    bias_dtype: torch.dtype | None = None
    # Kernels are chosen as if it did, since the first run of a recompute cannot tell.
    bias_may_need_grad: bool = False

    @property
    def may_need_bias_grad(self) -> bool:
        return self.bias_needs_grad or self.bias_may_need_grad

    @property
    def is_256_on_blackwell(self) -> bool:
        return self.hardware.capability[0] == 10 and self.qk_dim == self.v_dim == 256

    @property
    def deterministic_in_cudnn(self) -> bool:
        """Its only backward for head size 256 on sm100 and sm103 is the deterministic one."""
        return self.deterministic or self.is_256_on_blackwell


class Request(NamedTuple):
    """Everything on which a kernel may base an objection."""

    traits: Traits
    shape: Shape
    batch: int
    heads: int
    kv_heads: int

    def __str__(self) -> str:
        """The kind of call, without its lengths."""
        traits, shape = self.traits, self.shape
        flags = {
            "packed": shape.varlen,
            "causal": shape.causal,
            "windowed": shape.windowed,
            "irregular": shape.irregular,
            "more keys than queries": not shape.square,
            "dropout": traits.dropout,
            "softcap": traits.softcap,
            str(traits.bias): traits.bias,
            "explicit mask": traits.mask,
            "max logit": traits.max_logit,
            "deterministic": traits.deterministic,
            "with gradients" if traits.needs_grad else "forward only": True,
        }
        sizes = f"{self.heads}/{self.kv_heads} heads of {traits.qk_dim}/{traits.v_dim}"
        return ", ".join(
            [str(traits.hardware), str(traits.dtype), sizes, *filter(flags.get, flags)]
        )


class Call(NamedTuple):
    """One kernel call. Scores are `scale * (q.k + pre-scale bias)`, capped, then biased."""

    tile: Tile
    traits: Traits
    scale: float
    softcap: float = 0.0
    dropout: float = 0.0
    seed: int | Tensor = 0  # an int64 scalar on the device if `traits.seed_on_device`
    bias: Tensor | None = None  # [rows, batch or 1, heads or 1, keys]
    mask: Tensor | None = None  # bool, laid out like `bias`; True hides
    slopes: Tensor | None = None  # ALiBi, fp32: [sequences or 1, heads]


def hiding_bias(bias: Tensor) -> Tensor:
    """Make a bias of -1e5 or less hide its key, as additive masks intend.

    Left finite, a row of such values would have an LSE too coarse to give its gradient.
    """
    return bias if bias.dtype == torch.float16 else torch.threshold(bias, -1e5, -torch.inf)


class Partial(NamedTuple):
    """Attention over the keys of one call. Rows in no segment hold 0 and `-inf`."""

    out: Tensor
    lse: Tensor
    state: Any = None  # handed back to `backward`
    max_logit: Tensor | None = None  # [heads], if `traits.max_logit`


class Gradients(NamedTuple):
    """Rows and keys in no segment hold 0."""

    dq: Tensor
    dk: Tensor
    dv: Tensor
    dbias: Tensor | None = None  # shaped like `Call.bias`, if `traits.bias_needs_grad`


@dataclass(frozen=True)
class Needs:
    """What `launch` must arrange before it calls a kernel, and undo afterwards."""

    dim_multiple: int = 1  # zero-pad head sizes to a multiple of this
    equal_dims: bool = False  # zero-pad the narrower of Q/K and V
    no_gaps: bool = False  # segments lie end to end and fill the tensors
    own_blocks: bool = False  # no block has two documents, and gaps hold zeros
    aligned: bool = False  # unit last stride, 16-byte rows, no broadcast, offsets below 2**31
    stores_scores: bool = False  # its deterministic backward keeps a value for every pair
    default_generator: bool = False  # dropout draws from the device's generator, not `Call.seed`
    mask_is_data: bool = False  # one compiled kernel serves every tile, so one trial does too
    band: bool = True  # it cannot run an irregular tile


class Kernel(Protocol):
    name: str
    backend: str  # "fused", "flash" or "sdpa"
    needs: Needs

    @property
    def version(self) -> str:
        """Of the libraries behind it. Asked only of a kernel that has no objection."""

    def why_not(self, request: Request) -> list[str]:
        """Plain sentences, covering the backward if it is needed. Empty if the kernel can run."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> Partial: ...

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
        """`out` and `lse` may be merged over more keys than this call has."""


@runtime_checkable
class Preparing(Protocol):
    """A kernel that keeps something for each tile, and can make that before the tile's call."""

    def prepare(self, tile: Tile, traits: Traits, device: torch.device) -> None:
        """It must not wait for the device."""
