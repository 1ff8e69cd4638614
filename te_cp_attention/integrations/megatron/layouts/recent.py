"""What Megatron's slicers cut lately, for the tensors of which no tag can tell."""

from collections import deque
from typing import Any

from torch import Tensor

from te_cp_attention.integrations.megatron.errors import cannot_follow
from te_cp_attention.integrations.megatron.layouts.cuts import Tag, leave_tag, tag_on

_OF_A_BATCH = {"tokens", "input_ids", "decoder_input", "labels"}
_PACK, _LOOSE = "a pack", "tensors that are no batch"

_last_cut: list[tuple[str, int]] = []  # what it was, and its tokens over all ranks
# Tokens and labels that were cut without offsets. A script may cut several microbatches ahead.
_rows: deque[tuple[Tensor, Tag]] = deque(maxlen=32)


def forget() -> None:
    _last_cut.clear()
    _rows.clear()


def note_pack(layout: str, tokens: int) -> None:
    """For a pack that we may cut in another way than the caller asked for."""
    _note(layout, _PACK, tokens)


def note_dense(layout: str, batch: dict[str, Any]) -> None:
    """Before a cut without offsets, as of a teacher's logits in a call of their own."""
    lengths = [x.size(1) for x in batch.values() if isinstance(x, Tensor) and x.dim() > 1]
    if lengths and _OF_A_BATCH.isdisjoint(batch):
        _note(layout, _LOOSE, max(lengths))
    else:
        _last_cut.clear()


def last_cut_a_pack() -> bool:
    return any(kind == _PACK for kind, _ in _last_cut)


def _note(layout: str, kind: str, tokens: int) -> None:
    is_apart = {*_last_cut, (kind, tokens)} == {(_PACK, tokens), (_LOOSE, tokens)}
    _last_cut[:] = [] if is_apart else [(kind, tokens)]
    if is_apart:
        what = (
            f"tensors of {tokens} tokens were cut apart from their pack and without its offsets, "
            "so their rows would not be the pack's"
        )
        raise cannot_follow(layout, what, "Cut them with it, or beside its cu_seqlens")


def note_row(share: Tensor, tag: Tag) -> None:
    leave_tag(share, tag)
    _rows.append((share, tag))


def recognize(x: Tensor | None) -> None:
    """Give a copy of a recent row, as `.cuda()` makes, that row's tag."""
    if x is None or tag_on(x) is not None:
        return
    for share, tag in reversed(_rows):
        if share.numel() == x.numel() and share.flatten().to(x).equal(x.flatten()):
            leave_tag(x, tag)
            return
