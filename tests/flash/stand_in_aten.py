"""A CPU stand-in for torch's flash operators, which wrap flash-attn 2's kernels."""

from . import stand_in_kernels
from .stand_in_kernels import Build

_LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"


class StandInAten:
    def __init__(self, pads_lse):
        self.build = Build(2, "2.5.6" if pads_lse else "2.7.4")

    def _named(self, names, values, scale, **window):
        return dict(zip(names.split(), values, strict=True), softmax_scale=scale, **window)

    def _flash_attention_forward(self, *values, **options):
        args = self._named(f"q k v {_LENGTHS} dropout_p causal debug", values, **options)
        out, lse, rng_state = stand_in_kernels.forward(self.build, args)
        return out, lse, rng_state, rng_state, None

    def _flash_attention_backward(self, *values, **options):
        names = f"dout q k v out softmax_lse {_LENGTHS} dropout_p causal rng_state offset"
        return stand_in_kernels.backward(self.build, self._named(names, values, **options))
