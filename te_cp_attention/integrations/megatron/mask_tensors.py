"""What the `attention_mask` tensor that Megatron hands every layer means."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from te_cp_attention.capture import is_capturing
from te_cp_attention.host_values import unwatched

Value = TypeVar("Value")

_DOCUMENTS = "parts documents"


def _noted(mask: Tensor, name: str, work_out: Callable[[], Value]) -> Value:
    """Once for all layers. It lies on the memory, since a recompute gets a detached mask."""
    notes = vars(mask.untyped_storage()).setdefault("te_cp_notes", {})
    key = name, mask.storage_offset(), mask.shape
    version = None if mask.is_inference() else mask._version
    if key not in notes or notes[key][0] != version:
        with unwatched():
            notes[key] = version, work_out()
    return notes[key][1]


def has_a_row_per_query(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.dim() == 4 and mask.size(2) > 1


def shows_documents(whole: Any) -> bool:
    """Whether a token of a square mask sees itself, but not a real token just before it.

    That is where `--reset-attention-mask` begins a document. Padding sees nothing or is never seen.
    """
    if not has_a_row_per_query(whole) or whole.dtype != torch.bool or is_capturing():
        return False
    if whole.size(2) != whole.size(3) or isinstance(whole, FakeTensor):
        return False
    is_real = ~whole.diagonal(0, 2, 3)
    return bool((whole.diagonal(-1, 2, 3) & is_real[..., 1:] & is_real[..., :-1]).any())


def note_documents(rows: Any, whole: Any) -> None:
    """For a slicer. Only it sees the whole mask, from which all ranks reach one verdict."""
    if has_a_row_per_query(rows):
        _noted(rows, _DOCUMENTS, lambda: shows_documents(whole))


def parts_documents(mask: Any, cp_size: int) -> bool:
    """The same on every rank. Rows that no slicer of ours saw count as False."""
    if not has_a_row_per_query(mask) or torch.compiler.is_compiling():
        return False
    return _noted(mask, _DOCUMENTS, lambda: cp_size == 1 and shows_documents(mask))


def is_a_tokenizers(mask: Any) -> bool:
    """`[batch, tokens]`, where true keeps a token."""
    return isinstance(mask, Tensor) and mask.dim() == 2


def in_megatrons_form(kept: Tensor) -> Tensor:
    def inverted() -> Tensor:
        return (kept == 0)[:, None, None]

    return inverted() if torch.compiler.is_compiling() else _noted(kept, "inverted", inverted)
