"""Stand-in interface modules, generated from signatures, over the stand-in kernels."""

import ast
import itertools
from types import ModuleType

import torch

from te_cp_attention.adapters import flash_attn
from tests.support.flash import stand_in_kernels
from tests.support.flash.signatures import signatures_at
from tests.support.flash.stand_in_extension import forward_result, triton_module_name

_UNDERSTOOD = set(
    """q k v out dout softmax_lse dq dk dv cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k
    softmax_scale causal window_size_left window_size_right softcap dropout_p alibi_slopes
    deterministic rng_state return_lse""".split()  # noqa: SIM905
)
_namespaces = (f"flash_stand_in_{number}" for number in itertools.count())


def version_of(generation, revision):
    return {2: revision, 3: "3.0.0b1", 4: f"4.0.0b{revision}"}[generation]


def stand_in_module(generation, revision, rocm=False, edit=None, operators=True):
    """`edit(name, parameters)` returns other parameters, to invent a release."""
    build = stand_in_kernels.Build(generation, revision, rocm)
    module = ModuleType(f"stand_in_fa{generation}")
    module.calls = {}
    if build.triton:
        module.USE_TRITON_ROCM, module.flash_attn_gpu = True, ModuleType(triton_module_name(build))
    first_with_operators = {2: "2.7", 3: "2025.12.4", 4: "9999"}[generation]
    namespace = next(_namespaces)
    for name, parameters in signatures_at(generation, revision).items():
        parameters = edit(name, parameters) if edit else parameters
        function = function_with(name, parameters, _body(build, module.calls, name, parameters))
        if operators and not build.before(generation, first_with_operators):
            function = _as_operator(namespace, name, parameters, function)
        setattr(module, name, function)
    return module


def stand_in_adapter(generation, revision, rocm=False):
    module = stand_in_module(generation, revision, rocm)
    return flash_attn.load(module, version_of(generation, revision), rocm=bool(rocm))


def function_with(name, parameters, body):
    """A real function with that signature, which hands its arguments to `body` by name."""
    scope = {"body": body}
    exec(f"def {name}({', '.join(parameters)}): return body(locals())", scope)
    return scope[name]


def _body(build, calls, function, parameters):
    is_backward = function.endswith(("backward", "bwd"))
    pairs = (word.partition("=") for word in parameters)
    defaults = {name: ast.literal_eval(value) for name, _, value in pairs if value}
    renames = {"is_causal": "causal", **({"lse": "softmax_lse"} if is_backward else {})}

    def body(given):
        args = {renames.get(name, name): value for name, value in given.items()}
        if "window_size" in args:
            args["window_size_left"], args["window_size_right"] = args.pop("window_size")
        for name in args.keys() - _UNDERSTOOD:
            assert args[name] == defaults[name] if name in defaults else not args[name], name
        calls[function] = args
        return (_backward_result if is_backward else _forward_result)(build, args)

    return body


def _forward_result(build, args):
    if build.generation == 2 or build.early_fa3:
        return forward_result(build, args)
    out, lse, _ = stand_in_kernels.forward(build, args)
    if build.generation == 3:
        return out, lse, torch.empty(0), torch.empty(0)
    extras = 0 if build.before(4, "19") else 2 if build.before(4, "33") else 3
    return (out, lse if args.get("return_lse") else None, *[None] * extras)


def _backward_result(build, args):
    gradients = stand_in_kernels.backward(build, args)
    if build.generation == 4:
        return gradients
    if build.before(2, "2.7") or build.before(3, "2025.12.4"):
        return (*gradients, torch.empty(0))
    return torch.empty(0)


def _as_operator(namespace, name, parameters, function):
    """Behind torch's dispatcher, which hides the signature and checks every argument's type."""
    mutated = ("dq", "dk", "dv") if name.endswith("backward") else ()
    declarations = []
    for word in parameters:
        parameter, _, default = word.partition("=")
        kind = f"Tensor({parameter}!)" if parameter in mutated else _schema_type(parameter)
        optional = "?" if default == "None" or parameter == "alibi_slopes" else ""
        declarations.append(f"{kind}{optional} {word}")
    returns = "Tensor" if mutated else "(Tensor, Tensor, Tensor, Tensor)"
    schema = f"({', '.join(declarations)}) -> {returns}"
    qualified = f"{namespace}::{name}"
    return torch.library.custom_op(qualified, function, mutates_args=mutated, schema=schema)


def _schema_type(parameter):
    if parameter in ("softmax_scale", "softcap", "dropout_p"):
        return "float"
    if parameter.startswith(("max_seqlen", "window_size", "num_", "sm_", "attention_chunk")):
        return "int"
    flags = ("causal", "deterministic", "return_softmax", "zero_tensors", "interleaved", "pack_gqa")
    return "bool" if parameter.endswith(flags) else "Tensor"
