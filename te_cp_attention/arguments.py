"""The one way to check an argument. Each function returns it as a plain Python value, or raises.

A plain value of the right type passes the first test, so a check costs a call almost nothing.
"""

import math
import os
import reprlib
from collections.abc import Sequence
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_compiling

# Kernels hold a scale, a cap and a slope in fp32, and divide one by another. A factor that rounds
# to 0 makes NaN of a hidden score, and with a scale of 1e8 the backward overflows on unit inputs.
LEAST_FACTOR, MOST_FACTOR = 1e-20, 1e6
# Such a cap moves no score below 1e10 by a bit of fp64, but a larger one may overflow fp32.
_NO_CAP = 1e18


class ArgumentError(TypeError, ValueError):
    """It is both, as the line between a wrong type and a wrong value means little to a caller."""


def shown(value: object) -> str:
    """Short, and without reading a device's memory."""
    if isinstance(value, Tensor | np.ndarray):
        return f"<{type(value).__name__} {tuple(value.shape)} of {value.dtype}>"
    if isinstance(value, (str, int, float)):
        return f"{value!r}"
    return f"<{type(value).__name__}>" if is_compiling() else reprlib.repr(value)


def refusal(name: str, value: object, wanted: str) -> ArgumentError:
    return ArgumentError(f"{name}={shown(value)} cannot be used. Pass {wanted}.")


def _unwrapped(value: Any) -> Any:
    """The number in a NumPy scalar, or in a constant tensor or array of one element."""
    is_wrapped = isinstance(value, (np.generic, np.ndarray, Tensor)) and math.prod(value.shape) == 1
    return value.item() if is_wrapped and not getattr(value, "requires_grad", False) else value


def flag(name: str, value: Any) -> bool:
    """None is false. A string is refused, since even "false" would be true."""
    if value is True or value is False or value is None:
        return value is True
    plain = _unwrapped(value)
    if not isinstance(plain, Real) or plain not in (0, 1):
        raise refusal(name, value, "True or False")
    return bool(plain)


def optional_flag(name: str, value: Any) -> bool | None:
    return None if value is None else flag(name, value)


def integer(name: str, value: Any, least: int = 1, most: float = math.inf, wanted: str = "") -> int:
    plain = value if type(value) is int else _unwrapped(value)
    is_integer = type(plain) is int or (isinstance(plain, Integral) and type(plain) is not bool)
    if not is_integer or not least <= plain <= most:
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise refusal(name, value, wanted or f"an integer {bounds}")
    return int(plain)


def number(name: str, value: Any, wanted: str, below: float = math.inf, zero: bool = True) -> float:
    """A constant from 0 up to `below`. False stands for 0, but True for no number in particular."""
    plain = value if type(value) is float else _unwrapped(value)
    is_number = type(plain) is float or (isinstance(plain, Real) and plain is not True)
    if not is_number or not 0 <= plain < below or not (zero or plain > 0):
        raise refusal(name, value, wanted)
    try:
        return float(plain)
    except OverflowError:  # an integer of over 300 digits
        raise refusal(name, value, wanted) from None


def optional_positive(name: str, value: Any) -> float | None:
    wanted = "a finite constant above 0, or None"
    return None if value is None else number(name, value, wanted, zero=False)


def scale(name: str, value: Any) -> float | None:
    if value is None:
        return None
    wanted = f"a finite constant from {LEAST_FACTOR:g} to {MOST_FACTOR:g}, or None"
    if not LEAST_FACTOR <= (plain := number(name, value, wanted)) <= MOST_FACTOR:
        raise refusal(name, value, wanted)
    return plain


def softcap(value: Any) -> float:
    wanted = f"a finite number of at least {LEAST_FACTOR:g}, or 0 for no cap"
    if 0 < (cap := number("softcap", value, wanted)) < LEAST_FACTOR:
        raise refusal("softcap", value, wanted)
    return cap if cap < _NO_CAP else 0.0


def probability(name: str, value: Any) -> float:
    return number(name, value, "a probability of at least 0, below 1", below=1)


def window(name: str, value: Any) -> tuple[int, int]:
    wanted = "a pair of integers (left, right): the keys seen on each side, or -1 for all of them"
    if not isinstance(value, (tuple, list, Sequence)) or len(value) != 2:
        raise refusal(name, value, wanted)
    return integer(name, value[0], -1, wanted=wanted), integer(name, value[1], -1, wanted=wanted)


def switch(variable: str, default: bool = False) -> bool:
    """Of the environment."""
    value = os.environ.get(variable, "").strip().lower()
    on, off = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
    return choose(variable, value, on + off) in on if value else default


def filler(name: str, value: Any, x: Tensor) -> Any:
    """Any number that the dtype of `x` can hold."""
    plain = _unwrapped(value)
    try:
        x.new_full((), plain, device="cpu")
    except (TypeError, RuntimeError, OverflowError) as error:
        raise refusal(name, value, f"a number that fits {x.dtype}") from error
    return plain


def choose(name: str, value: object, choices: Sequence[str]) -> str:
    if isinstance(value, str) and value in choices:
        return choices[choices.index(value)]  # Plain, also for a member of a string enum.
    may_guess = isinstance(value, str) and not is_compiling()  # The compiler cannot trace difflib.
    nearest = get_close_matches(str(value).lower(), choices, n=1) if may_guess else []
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise ArgumentError(
        f"{name}={shown(value)} is unknown. Use one of: {', '.join(choices)}.{hint}"
    )


def instance(name: str, value: Any, kinds: type | tuple[type, ...], wanted: str) -> Any:
    if not isinstance(value, kinds):
        raise refusal(name, value, wanted)
    return value


def collection(name: str, value: Any, wanted: str) -> Any:
    """Several things in an order: a list, a tuple, a range, or an array along its first axis."""
    if not isinstance(value, (list, tuple, range)) and not getattr(value, "ndim", 0):
        raise refusal(name, value, wanted)
    return value


def tensor(name: str, value: Any, wanted: str = "a torch tensor") -> Tensor:
    return instance(name, value, Tensor, wanted)


def optional_tensor(name: str, value: Any, wanted: str = "a torch tensor") -> Tensor | None:
    return None if value is None else tensor(name, value, wanted)


def axis(name: str, value: Any, x: Tensor) -> int:
    """An axis of `x`, counted from the front."""
    dims = x.dim()
    return integer(name, value, -dims, dims - 1, f"an axis of the {tuple(x.shape)} tensor") % dims


def optional_group(name: str, value: Any) -> dist.ProcessGroup | None:
    wanted = "one process group that this rank is in, or None"
    return None if value is None else instance(name, value, dist.ProcessGroup, wanted)
