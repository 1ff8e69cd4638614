"""Number the getters of RNG trackers, since an operator takes no callable."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

Getter = Callable[[], Any]


@dataclass(frozen=True)
class Numbered:
    """Its number is valid while a module holds this. A getter may be a method of a whole model."""

    number: int
    getter: Getter | None


NO_TRACKER = Numbered(0, None)
_known: WeakValueDictionary[int, Numbered] = WeakValueDictionary({0: NO_TRACKER})
_numbers = count(1)


def numbered(getter: Getter | None) -> Numbered:
    """Layers that share a tracker share its number, and so a compiled graph."""
    found = next((each for each in list(_known.values()) if each.getter == getter), None)
    found = found or Numbered(next(_numbers), getter)
    return _known.setdefault(found.number, found)


def getter_of(number: int) -> Getter | None:
    return _known[number].getter
