"""Folding `kv_b_proj` into the queries and the output is exact only if it is one linear map."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

_PLAIN_TENSORS = "Parameter", "Tensor", "FakeTensor", "DTensor"
_HOLDERS = nn.ModuleDict, nn.ParameterDict, nn.Identity
_ADAPTERS = "peft.tuners.lora.layer.Linear", "peft.tuners.lora.dora.DoraLinearLayer"


def _class_of(module: nn.Module) -> str:
    """The one that has its `forward`, since FSDP2 derives another."""
    kind = next(x for x in type(module).__mro__ if "forward" in vars(x))
    return f"{kind.__module__}.{kind.__name__}"


def _is_plain(weight: Tensor) -> bool:
    is_wide = weight.is_floating_point() and weight.dtype.itemsize > 1
    return is_wide and type(weight).__name__ in _PLAIN_TENSORS


def _objections(module: Any) -> Iterator[str]:
    if isinstance(module, nn.Dropout):
        if module.training and module.p:
            yield f"has a dropout of {module.p}"
    elif _class_of(module) == "torch.nn.modules.linear.Linear":
        if module.bias is not None:
            yield "has a bias"
        if not _is_plain(module.weight):
            yield "is quantized"
    elif _class_of(module) in _ADAPTERS:
        for variant in getattr(module, "lora_variant", {}).values():
            if type(variant).__name__ != "DoraLinearVariant":
                yield f"has the adapter {type(variant).__name__}"
    elif not isinstance(module, _HOLDERS):
        yield f"runs {_class_of(module)}"


def refuse_nonlinear(layer: Any) -> None:
    objections = (x for module in layer.kv_b_proj.modules() for x in _objections(module))
    if objection := next(objections, None):
        raise NotImplementedError(
            f"{type(layer).__name__} cannot attend to its latents: its kv_b_proj {objection}, so "
            "it cannot be folded into the queries. Keep kv_b_proj unquantized, and give it either "
            "a LoRA with lora_dropout=0, or no adapter: exclude_modules=['kv_b_proj']."
        )
