"""How intricate a mask may be."""

from ..plan.slices import Slices

MOST_SLICES = 1 << 20
MOST_RANGES = 1 << 10  # of keys, for one query. Each may be a kernel call.
# Slices that share keys each get a copy, and an index to make it with.
MOST_COPIES, FEW_KEYS = 64, 1 << 26

_ADVICE = "Let neighbouring queries share their ranges of keys, or use a shorter sequence."


def check_slices(name: str, count: int) -> None:
    if count > MOST_SLICES:
        raise ValueError(
            f"{name}: the mask needs {count} slices or more, and the limit is {MOST_SLICES}. "
            + _ADVICE
        )


def check_ranges(name: str, count: int) -> None:
    if count > MOST_RANGES:
        raise ValueError(
            f"{name}: a query has {count} ranges of keys or more, and the limit is {MOST_RANGES}. "
            "Put tokens that are seen together next to each other."
        )


def within_limits(name: str, x: Slices, tokens: int) -> Slices:
    check_slices(name, x.size)
    keys, most = int((x.k1 - x.k0).sum()), max(MOST_COPIES * tokens, FEW_KEYS)
    if keys > most:
        raise ValueError(
            f"{name}: the mask's {x.size} slices have {keys} keys between them, and the limit for "
            f"{tokens} tokens is {most}. {_ADVICE}"
        )
    return x
