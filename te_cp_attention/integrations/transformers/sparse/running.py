"""One running call of a sparse layer, whose steps hand each other what `forward` does not."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ....adapters.transformers_sparse import COMPRESSOR
from ....mixers.sparse.pooling import Groups
from ..masks import CausalMask
from .scores import Scores


class Attending:
    """It is also the layer's cache, which keeps nothing: that is where finished keys show.

    It is no dataclass, which FSDP would take apart.
    """

    def __init__(self, mask: CausalMask, dtype: torch.dtype, window: int | None) -> None:
        assert mask.binding is not None
        self.mask, self.binding, self.dtype, self.window = mask, mask.binding, dtype, window
        self.part, self.is_flat = mask.binding.translation
        self.groups: Groups | None = None  # the latest that were gathered
        self.kv: Any = None  # the latents or the pooled keys, as rows; or their prefetch
        self.pool = 1  # of `kv`
        self.chosen: Tensor | None = None
        # For latents: the key and the value that the layer was given, and each one's projection.
        self.stand_ins: tuple[Tensor, Tensor] | None = None
        self.projections: tuple[Tensor, Tensor] | None = None

    def rows(self, x: Tensor) -> Tensor:
        """From `[batch, tokens, ...]`. Rows that differ run end to end, as one sequence."""
        return x.flatten(0, 1)[None] if self.is_flat else x

    def tokens(self, x: Tensor) -> Tensor:
        """Undoes `rows`."""
        return x.reshape(*self.binding.shape, *x.shape[2:])

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values

    def get_compression_tail(self, *_: Any, **__: Any) -> None:
        """No group is left over from an earlier call."""

    def update_compressed_states(self, keys: Tensor, *_: Any, name: str = "", **__: Any) -> Any:
        """The indexer goes on with a symbol, and the compressor with no keys at all."""
        rows = self.rows(keys) if self.groups is None else self.groups.spread(keys)
        if name != COMPRESSOR:
            return Scores(rows)
        assert self.groups is not None
        self.kv, self.pool = rows.to(self.dtype), self.groups.pool
        return keys.new_empty(self.binding.shape[0], 0, keys.size(2))


class _Thread(threading.local):
    """Other models' compiled layers read it, and the compiler cannot trace a ContextVar."""

    def __init__(self) -> None:
        self.call: Attending | None = None


_thread = _Thread()


def running_layer() -> Attending | None:
    return _thread.call


@contextmanager
def attending(call: Attending) -> Iterator[None]:
    _thread.call = call
    try:
        yield
    finally:
        _thread.call = None
