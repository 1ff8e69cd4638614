"""Read from autograd's graph what others' code has done with a model's results."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any

from torch import Tensor

Edge = tuple[Any, int]  # a node, and which of its operation's results is meant

# Operations that are linear in all their inputs together, as autograd names their nodes.
_SUMS = (
    *("Add", "Sub", "Neg", "Sum", "Mean", "Stack", "ToCopy", "Clone", "Alias"),
    *("View", "Squeeze", "Unsqueeze"),
)


def tensors_in(output: Any) -> list[Tensor]:
    if isinstance(output, Mapping):
        output = list(output.values())
    elif not isinstance(output, Tensor | tuple | list) and is_dataclass(output):
        output = list(vars(output).values())
    if isinstance(output, tuple | list):
        return [x for part in output for x in tensors_in(part)]
    return [output] if isinstance(output, Tensor) else []


def edge_of(x: Tensor) -> Edge:
    return x.grad_fn, x.output_nr


def operation_of(node: Any) -> str:
    return node.name().partition("Backward")[0]


def edges_behind(tensors: Iterable[Tensor], is_end: Callable[[Edge], bool]) -> Iterator[Edge]:
    """Those that the gradients of `tensors` would flow through before they reach an end."""
    waiting, seen = list(map(edge_of, tensors)), set()
    while waiting:
        edge = waiting.pop()
        if edge[0] is not None and edge not in seen and not is_end(edge):
            seen.add(edge)
            waiting.extend(edge[0].next_functions)
            yield edge


def is_weighted_sum(edge: Edge, terms: Collection[Edge]) -> bool:
    """As `2 * a` and `(a + b) / n` are of `a` and `b`, and `a + 1`, `a * b` and `1 / a` are not."""
    node = edge[0]
    if node is None:
        return False
    if edge in terms:
        return True
    operation, inputs = operation_of(node), node.next_functions
    variables = [x for x in inputs if x[0] is not None]
    if operation in ("Mul", "Div"):
        is_scaled = len(variables) == 1 and (operation == "Mul" or inputs[0][0] is not None)
        return is_scaled and is_weighted_sum(variables[0], terms)
    return operation in _SUMS and all(is_weighted_sum(x, terms) for x in inputs)
