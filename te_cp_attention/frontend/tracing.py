"""Keep a torch whose compiler cannot trace our argument handling from trying to."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch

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
