"""What torch's compiler and autograd cannot do with our code."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])

CAN_TRACE = torch.__version__ >= "2.9"  # A TorchVersion, which compares as a version.


def traced_where_possible(function: Function) -> Function:
    """On an older torch, a compiled caller breaks its graph and runs `function` eagerly.

    `fullgraph=True` then raises, and all that torch's error shows of the cause is one line of code.
    """
    if CAN_TRACE:
        return function
    fullgraph_needs_torch_2_9 = torch.compiler.disable(function)

    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        return fullgraph_needs_torch_2_9(*args, **kwargs)

    return cast(Function, run)


def refuse_second_derivative(name: str) -> None:
    """Called in a backward, which has gradients enabled only under `create_graph=True`."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"{name} has no second derivative. Run backward without create_graph=True."
        )


def refuse_tangents(name: str, tensors: Iterable[torch.Tensor | None]) -> None:
    """They would be dropped without a word."""
    if forward_ad._current_level >= 0 and any(
        x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors
    ):
        raise NotImplementedError(f"{name} has no forward-mode derivative. Use backward.")
