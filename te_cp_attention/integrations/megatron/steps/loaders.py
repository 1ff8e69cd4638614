"""See each batch as it leaves its loader, while the script keeps its very own iterator."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from threading import get_ident
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

# By thread, since a script may also load its batches in the background.
_listeners: dict[int, Callable[[Any], None]] = {}


@contextmanager
def listening(listener: Callable[[Any], None]) -> Iterator[None]:
    """It hears a batch twice if one kind of loader wraps the other."""
    _listeners[get_ident()] = listener
    try:
        yield
    finally:
        _listeners.pop(get_ident(), None)


def _telling(plain_next: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(plain_next)
    def telling_next(iterator: Any) -> Any:
        batch = plain_next(iterator)
        if (listener := _listeners.get(get_ident())) is not None:
            listener(batch)
        return batch

    return telling_next


def watch_loaders(undo: ExitStack) -> None:
    """Megatron-LM and Bridge wrap every iterator in the first, and other loops have the second."""
    from megatron.core.rerun_state_machine import RerunDataIterator

    kind: Any
    for kind in RerunDataIterator, _BaseDataLoaderIter:
        undo.callback(setattr, kind, "__next__", kind.__next__)
        kind.__next__ = _telling(kind.__next__)
