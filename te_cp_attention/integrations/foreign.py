"""Find code that another library has put in the way of an attention that we are about to replace.

Ulysses and ring libraries cut the tokens in one place, and patch attention in another. A swap that
dropped their patch would leave each rank attending to its own tokens alone, with no error.
"""

import functools
import inspect
from collections.abc import Collection, Iterator
from typing import Any

# These wrap a forward to compile it, to place it on a device, or to record its outputs.
_HARMLESS = "torch", "accelerate", "transformers", "te_cp_attention"


def package_of(name: str) -> str:
    return name.partition(".")[0]


def origins_of(function: Any) -> Iterator[str]:
    """The dotted name of a callable, and of each one that it wraps.

    `functools.wraps` copies `__module__` and `__name__`, so a function is known by its code.
    """
    if inspect.ismethod(function):
        yield from origins_of(function.__func__)
        return
    if isinstance(function, functools.partial):
        yield from origins_of(function.func)
    elif inspect.isfunction(function):
        yield f"{function.__globals__.get('__name__')}.{function.__code__.co_name}"
    elif inspect.isbuiltin(function):
        yield f"{function.__module__}.{function.__name__}"
    else:
        yield f"{type(function).__module__}.{type(function).__name__}"
    if (wrapped := getattr(function, "__wrapped__", None)) is not None:
        yield from origins_of(wrapped)


def foreign_origin(function: Any, packages: Collection[str]) -> str | None:
    return next((x for x in origins_of(function) if package_of(x) not in packages), None)


def patched_forward(owner: Any) -> str | None:
    """Says who has replaced or wrapped the `forward` of a module, or of a class of modules."""
    kind = owner if isinstance(owner, type) else type(owner)
    packages = {*_HARMLESS, *(package_of(base.__module__) for base in kind.__mro__)}
    for holder in owner, *kind.__mro__:
        forward = vars(holder).get("forward")
        if forward is not None and (origin := foreign_origin(forward, packages)):
            return f"{kind.__name__}.forward is patched with {origin}"
    return None
