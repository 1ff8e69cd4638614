"""Integer work on the host, which a compiled model runs as an operator and not between graphs."""

import ast
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...host_values import unwatched
from ...runtime.compiled import TAGS, library

Function = TypeVar("Function", bound=Callable[..., Tensor | None])
_functions: dict[str, Callable[..., Tensor | None]] = {}


def host_function(function: Function) -> Function:
    """It takes tensors, None, integers and literals, and returns a new flat CPU int64 tensor.

    One that only checks returns None, and needs no room.
    """
    _functions[function.__name__] = function
    return function


def on_host(function: Callable[..., Tensor | None], room: int, *arguments: Any) -> Any:
    """`function(*arguments)`. A graph must know sizes first, so it gets zeros up to `room`."""
    if not torch.compiler.is_compiling():
        with unwatched():
            return function(*arguments)
    tensors: list[Tensor] = []
    numbers: list[int] = []
    spelled = []
    for x in arguments:
        if isinstance(x, Tensor):
            spelled.append(f"('tensors', {len(tensors)}),")
            tensors.append(x.detach())
        elif isinstance(x, int) and not isinstance(x, bool):  # It may be a symbol.
            spelled.append(f"('numbers', {len(numbers)}),")
            numbers.append(x)
        else:
            spelled.append(f"('', {x!r}),")
    return _operator(function.__name__, tensors, numbers, " ".join(spelled), room)


@torch._disable_dynamo
def _run(name: str, tensors: list[Tensor], numbers: list[int], spelled: str, room: int) -> Tensor:
    lists: dict[str, Any] = {"tensors": tensors, "numbers": numbers}
    found = _functions[name](*[lists[at][x] if at else x for at, x in ast.literal_eval(spelled)])
    result = torch.zeros(room, dtype=torch.int64, device="cpu")
    if found is not None:
        result[: len(found)] = found
    return result


def _fake(name: str, tensors: list[Tensor], numbers: list[int], spelled: str, room: int) -> Tensor:
    return torch.empty(room, dtype=torch.int64, device="cpu")


library.define(
    "on_host(str name, Tensor[] tensors, SymInt[] numbers, str spelled, SymInt room) -> Tensor",
    tags=TAGS,
)
library.impl("on_host", _run, "CompositeExplicitAutograd")
torch.library.register_fake("te_cp_attention::on_host", _fake, lib=library)
# Some functions only check, and must not be dropped for their unused result.
_operator = torch.fx.node.has_side_effect(torch.ops.te_cp_attention.on_host.default)
