"""Refuse a wrapper that keeps the markers of a trainer's pack from the model inside it."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .forwards import expected_pack
from .host import host_function, on_host
from .inputs import shape_of
from .markers import Documents, documents_in, packed_lengths, unflattened


def shape_of_pack(batch: Mapping[str, Any]) -> tuple[int, int] | None:
    """None unless a row of `batch` holds several documents."""
    shape, mask = shape_of(dict(batch)), batch.get("attention_mask")
    if shape is None:
        return None
    padding = mask if isinstance(mask, Tensor) and mask.shape == shape else None
    documents = documents_in(batch, [shape], [] if padding is None else [padding])
    return shape if len(packed_lengths(documents, padding, shape)) else None


def refuse_dropped_pack(documents: Documents, padding: Tensor | None, shape: Any) -> None:
    """`documents` are all that a decoder's call on whole rows knows."""
    if expected_pack() is not None:
        on_host(_refuse_dropped_pack, 0, padding, *shape, *documents.flat())


@host_function
def _refuse_dropped_pack(padding: Tensor | None, rows: int, tokens: int, *markers: Any) -> None:
    shape = rows, tokens  # A wrapper that gives each document a row has changed it.
    if shape == expected_pack() and not len(packed_lengths(unflattened(markers), padding, shape)):
        raise ValueError(
            "The trainer's batch packs documents, but the module around the model handed on "
            "nothing that marks them, so they would attend to each other. Pass the batch's "
            "position_ids, seq_idx, cu_seq_lens_q and attention_mask to the model."
        )
