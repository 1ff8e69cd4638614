"""A stand-in for the compiled module `flash_attn_2_cuda`, which is called by position."""

from types import ModuleType

import torch

from tests.support.flash import stand_in_kernels
from tests.support.flash.signatures import words_at

_MASK = "causal window_size_left[2.3:] window_size_right[2.3:] softcap[2.6:]"
_DENSE = f"alibi_slopes[2.4:] dropout_p softmax_scale {_MASK}"
_VARLEN = f"alibi_slopes[2.4:] max_seqlen_q max_seqlen_k dropout_p softmax_scale zeros {_MASK}"
_GRADIENTS = "dout q k v out softmax_lse dq dk dv"
_REPLAY = "deterministic[2.4.1:] generator rng_state[2.0.2:]"
_POSITIONS = {
    "fwd": f"q k v out {_DENSE} return_softmax generator",
    "varlen_fwd": f"""q k v out cu_seqlens_q cu_seqlens_k seqused_k[2.3.6:] leftpad_k[2.6.1:]
        block_table[2.5.7:] {_VARLEN} return_softmax generator""",
    "bwd": f"{_GRADIENTS} {_DENSE} {_REPLAY}",
    "varlen_bwd": f"{_GRADIENTS} cu_seqlens_q cu_seqlens_k {_VARLEN} {_REPLAY}",
}


def stand_in_extension(version, rocm=False):
    """Its `calls` holds the arguments of the latest call of each function, by name.

    ROCm's Triton backend is a Python module with the same four functions.
    """
    build = stand_in_kernels.Build(2, version, rocm)
    module = ModuleType(triton_module_name(build) if build.triton else "flash_attn_2_cuda")
    module.calls = {}

    def define(name, parameters):
        def function(*values):
            module.calls[name] = args = dict(zip(parameters, values, strict=True))
            if name.endswith("bwd"):
                return (*stand_in_kernels.backward(build, args), torch.empty(0))
            return forward_result(build, args)

        setattr(module, name, function)

    for name, history in _POSITIONS.items():
        define(name, words_at(history, version))
    return module


def triton_module_name(build):
    if build.first_triton:
        return "flash_attn.flash_attn_triton_amd.interface_fa"
    return "aiter.ops.triton._triton_kernels.flash_attn_triton_amd.interface_v2"


def forward_result(build, args):
    """The tuple that FA2 and early FA3 return, in C++ and in Python alike."""
    out, lse, rng_state = stand_in_kernels.forward(build, args)
    if build.generation == 2 and not build.before(2, "2.7"):
        return out, lse, torch.empty(0), rng_state
    result = (out, args["q"], args["k"], args["v"], out, lse, torch.empty(0), rng_state)
    if build.early_fa3:
        return result[: 7 if args.get("cu_seqlens_q") is None else 6]
    return result[:7] if build.before(2, "2.0.2") else result
