"""Read the arguments of a model's call."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...adapters.transformers import MARKERS
from .forwards import Forward

Call = Callable[..., Any]


def by_name(forward: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The compiler cannot read the signature of our guard, so this reads the function inside.

    Nor can it unwrap a bound method, which is a new object at each look-up.
    """
    function = forward.__func__ if inspect.ismethod(forward) else forward
    names = list(inspect.signature(inspect.unwrap(function)).parameters) if args else []
    return {**dict(zip(names[names[:1] == ["self"] :], args, strict=False)), **kwargs}


def tokens_of(given: dict[str, Any]) -> Any:
    tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    return tokens if isinstance(tokens, Tensor) and tokens.dim() > 1 else None


def shape_of(given: dict[str, Any]) -> Any:
    tokens = tokens_of(given)
    return None if tokens is None else tuple(tokens.shape[:2])


def known_to(forward: Forward) -> dict[str, Any]:
    """Each argument as the outermost call that has it got it."""
    calls = [each.given for each in forward.outwards()]
    return {name: x for given in calls for name, x in given.items() if x is not None}


def restore_markers(forward: Forward) -> None:
    """For a decoder that reads no positions, whose head may therefore hand on no marker."""
    known = known_to(forward)
    for name in "position_ids", *MARKERS:
        if forward.given.get(name) is None and name in known:
            forward.given[name] = known[name]
