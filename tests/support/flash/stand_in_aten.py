"""A CPU stand-in for torch's flash operators, and for its efficient ones on ROCm."""

from tests.support.flash import stand_in_kernels
from tests.support.flash.stand_in_kernels import Build

_LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
_BOTTOM_RIGHT = 2


class StandInAten:
    def __init__(self, pads_lse, rocm=False):
        self.build, self.rocm = Build(2, "2.5.6" if pads_lse else "2.7.4"), rocm

    def _named(self, names, values, scale, num_splits_key=None):
        args = dict(zip(names.split(), values, strict=True), softmax_scale=scale)
        if self.rocm:
            assert num_splits_key is None
            assert args["k"].stride() == args["v"].stride()
            assert "dout" not in args or args["dout"].stride() == args["out"].stride()
        if "mask" in args:
            assert self.rocm and args["cu_seqlens_q"] is None
            args["causal"] = args["mask"] == _BOTTOM_RIGHT
        return args

    def _flash_attention_forward(self, *values, **options):
        args = self._named(f"q k v {_LENGTHS} dropout_p causal debug", values, **options)
        out, lse, rng_state = stand_in_kernels.forward(self.build, args)
        return out, lse, rng_state, rng_state, None

    def _flash_attention_backward(self, *values, **options):
        names = f"dout q k v out softmax_lse {_LENGTHS} dropout_p causal rng_state offset"
        return stand_in_kernels.backward(self.build, self._named(names, values, **options))

    def _efficient_attention_forward(self, *values, **options):
        names = f"q k v bias {_LENGTHS} dropout_p mask wants_lse"
        return stand_in_kernels.forward(self.build, self._named(names, values, **options))

    def _efficient_attention_backward(self, *values, **options):
        names = f"dout q k v bias out {_LENGTHS} softmax_lse dropout_p seed offset mask wants_dbias"
        args = self._named(names, values, **options)
        assert args["softmax_lse"].size(-1) == args["max_seqlen_q"]
        return *stand_in_kernels.backward(self.build, args), None
