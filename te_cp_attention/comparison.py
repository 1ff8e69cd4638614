"""The comparison behind `te-cp-attention check`, for your own group and tensors."""

from .tools.comparison import (
    ERROR_MULTIPLE,
    Baseline,
    Comparison,
    Error,
    Inputs,
    ModuleFactory,
    baseline_of,
    compare,
)

__all__ = [
    "ERROR_MULTIPLE",
    "Baseline",
    "Comparison",
    "Error",
    "Inputs",
    "ModuleFactory",
    "baseline_of",
    "compare",
]
