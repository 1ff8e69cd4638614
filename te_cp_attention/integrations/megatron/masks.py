"""A batch's `Mask` for each layer."""

from collections.abc import Callable

import numpy as np

from te_cp_attention.arguments import instance
from te_cp_attention.mask import Mask

Window = tuple[int, int] | None


class LayerMasks:
    """Each is built once, for all layers and their recompute."""

    def __init__(self, given: Mask | Callable[..., Mask]) -> None:
        self._given = given
        self._known: dict[Window, Mask] = {} if callable(given) else {None: given}

    def for_window(self, window: Window) -> Mask:
        if window not in self._known:
            self._known[window] = self._built(window)
        return self._known[window]

    def _built(self, window: Window) -> Mask:
        if not callable(self._given):
            raise ValueError(
                f"A layer has window_size={window}, but the batch has one Mask for all layers. "
                "Give shard_masked_batch a function, such as partial(Mask.tree, lengths, parents)."
            )
        name = f"mask(window_size={window})"
        mask = instance(name, self._given(window_size=window), Mask, "a function that gives a Mask")
        found, first = mask.contents, self._known.get(None, mask).contents
        is_alike = np.array_equal(found.query_offsets, first.query_offsets)
        if not is_alike or not np.array_equal(found.paths or (), first.paths or ()):
            raise ValueError(
                f"{name} has other documents than mask(window_size=None), by which the batch was "
                "cut. Let only the window differ."
            )
        return mask
