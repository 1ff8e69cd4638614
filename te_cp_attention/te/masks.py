"""The mask that TransformerEngine's arguments describe."""

import ast
from functools import lru_cache
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..encoding import Opaque, content_of
from ..host_values import unwatched
from ..layout import check_divisible
from ..mask import Mask, banded
from ..offsets import MOST_TOKENS, preview
from ..patterns.documents import Documents
from ..runtime.agreement import sharing_errors
from ..runtime.compiled import TAGS, library
from ..runtime.groups import Ranks, name_of, ranks_named
from .boundaries import Boundaries, Frame, Sides, documents_of
from .settings import Settings, is_batch_as_pack
from .unread import Sight, check_unread


class Hints(NamedTuple):
    """Arguments that repeat what the offsets say. They are only checked against them."""

    max_seqlen_q: object = None
    max_seqlen_kv: object = None
    pad_between_seqs: bool | None = None


def _check_hints(hints: Hints, sides: Sides, frame: Frame) -> None:
    for name, hint, longest in zip(Hints._fields, hints, sides.longest, strict=False):
        if isinstance(hint, int) and hint * (frame.size if frame.batch else 1) < longest:
            raise ValueError(
                f"{name}={hint}, but the longest document has {longest} tokens. With thd it is "
                "global, not divided by the CP size. It may also be left out."
            )
    if not frame.batch and hints.pad_between_seqs is False and sides.has_inner_gaps:
        raise ValueError(
            "pad_between_seqs=False, but the padded offsets leave gaps between documents. Pass "
            "True, or leave it out."
        )


@lru_cache(maxsize=256)
def _unpadded(frame: Frame) -> Sides:
    """One sequence of a dense batch."""
    queries, keys = map(Documents.one, frame.tokens)
    for name, side in ("query_layer", queries), ("key_layer", keys):
        what = f"{name} has {side.offsets[-1] // frame.size} tokens per rank"
        check_divisible(what, side.offsets, frame.size, frame.layout)
    return Sides(queries, keys, frame.tokens, False, {})


def _check_corner(sides: Sides, settings: Settings) -> None:
    """The two corners are one where each document has as many queries as keys."""
    queries, keys = sides.queries.lengths, sides.keys.lengths
    if settings.corner_is_disputed and ((queries != keys) & (queries > 0) & (keys > 0)).any():
        raise ValueError(
            f"bottom_right_diagonal={not settings.bottom_right} contradicts attn_mask_type="
            f"{settings.mask_type!r} for {preview(queries)} queries and {preview(keys)} keys. "
            "Leave it out: a causal type anchors at the top left, or ends in '_bottom_right'."
        )


def _encoded(sides: Sides, settings: Settings, frame: Frame) -> Tensor:
    _check_corner(sides, settings)
    is_packed = not frame.batch or is_batch_as_pack(settings)
    band = settings.window, settings.bottom_right, is_packed
    if is_packed or sides is _unpadded(frame):
        return banded(sides.queries, sides.keys, *band).encoded()
    whole = _unpadded(frame)
    for name, side, tokens in zip(("q", "kv"), sides[:2], whole.longest, strict=True):
        if "padding" not in settings.mask_type and (side.lengths != tokens).any():
            raise ValueError(
                f"cu_seqlens_{name} gives the lengths {preview(side.lengths)}, but "
                f"attn_mask_type={settings.mask_type!r} attends to all {tokens} tokens of each "
                "sequence. Under context parallelism cu_seqlens are global. For shorter sequences "
                "use a padding mask type, and for packed documents qkv_format='thd'."
            )
    # Under a bias the padding is in a dense mask's values, so ranks compare a digest of it.
    padding = np.concatenate([*sides.queries, *sides.keys], dtype=np.int64).tobytes()
    note = int.from_bytes(blake2b(padding, digest_size=4).digest(), "little")
    return banded(whole.queries, whole.keys, *band).encoded(
        note * ("padding" in settings.mask_type)
    )


def _read(
    queries: Boundaries,
    keys: Boundaries,
    settings: Settings,
    frame: Frame,
    hints: Hints,
    reader: int,
) -> Tensor:
    sides = _unpadded(frame) if frame.batch else None
    if sides is None or any(given is not None for given in (*queries, *keys)):
        sides = documents_of(queries, keys, frame, reader)
    _check_hints(hints, sides, frame)
    if settings not in sides.masks:
        sides.masks[settings] = _encoded(sides, settings, frame)
    return sides.masks[settings]


def mask_of_offsets(offsets: Boundaries, settings: Settings, frame: Frame, reader: int) -> Mask:
    """For self-attention. A later call on equal offsets finds them checked, and this mask made."""
    return Mask(Opaque(_read(offsets, offsets, settings, frame, Hints(), reader)))


def _sight(
    mask: Tensor, settings: Settings, frame: Frame, rank: int, device: torch.device
) -> Sight:
    return Sight(
        mask=content_of(mask),
        mask_type=settings.mask_type,
        window=settings.window,
        is_self=settings.attention_type == "self" and frame.tokens[0] == frame.tokens[1],
        batch=frame.batch,
        layout=frame.layout,
        size=frame.size,
        rank=rank,
        device=device,
    )


def mask_of(
    queries: Boundaries,
    keys: Boundaries,
    unread: list[Tensor],
    device: torch.device,
    settings: Settings,
    frame: Frame,
    hints: Hints,
    module: Any,
    ranks: Ranks,
) -> Tensor:
    """A compiled graph holds the offsets only as tensors, so it reads them in an operator."""
    if not torch.compiler.is_compiling():
        with unwatched():
            mask = _read(queries, keys, settings, frame, hints, id(module))
            if unread:
                check_unread(unread, _sight(mask, settings, frame, ranks.rank, device), id(module))
            return mask
    window = [min(side, MOST_TOKENS) for side in settings.window]
    numbers = [*frame.tokens, frame.batch, *window]  # The compiler may treat these as symbols.
    literals = [
        value for name, value in zip(Settings._fields, settings, strict=True) if name != "window"
    ]
    rest = ", ".join(
        [f"{x!r}" for x in (frame.layout, name_of(ranks), module.check_ranks, *literals)]
    )
    read = torch.ops.te_cp_attention.read_mask.default
    return read([*queries, *keys], numbers, rest, unread, device, module._layer)


def _room_for(boundaries: list[Any], batch: Any) -> Any:
    """No fewer values than any mask has that these arguments can describe."""
    return 32 + 10 * (batch + sum([x.numel() for x in boundaries[:1] if x is not None]))


@torch._disable_dynamo
def _read_mask(
    boundaries: list[Any],
    numbers: list[int],
    rest: str,
    unread: list[Tensor],
    device: torch.device,
    layer: Tensor,
) -> Tensor:
    """Layers that share a graph differ only in their number, so that says who reads."""
    (layout, groups, check_ranks, *literals), (rows, keys, batch, *window) = (
        ast.literal_eval(rest),
        numbers,
    )
    literals.insert(Settings._fields.index("window"), tuple(window))
    ranks, settings = ranks_named(groups), Settings(*literals)
    frame = Frame((rows, keys), batch, ranks.size, layout)
    with sharing_errors(ranks, check_ranks):
        sides = Boundaries(*boundaries[:3]), Boundaries(*boundaries[3:])
        found = _read(*sides, settings, frame, Hints(), int(layer))
        check_unread(unread, _sight(found, settings, frame, ranks.rank, device), int(layer))
    return torch.nn.functional.pad(found, (0, _room_for(boundaries, batch) - len(found)))


def _fake_read_mask(boundaries: list[Any], numbers: list[int], *_: Any) -> Tensor:
    _rows, _keys, batch, *_window = numbers
    return torch.empty(_room_for(boundaries, batch), dtype=torch.int64, device="cpu")


library.define(
    "read_mask(Tensor?[] boundaries, SymInt[] numbers, str rest, Tensor[] unread, Device device, "
    "Tensor layer) -> Tensor",
    tags=TAGS,
)
library.impl("read_mask", _read_mask, "CompositeExplicitAutograd")
torch.library.register_fake("te_cp_attention::read_mask", _fake_read_mask, lib=library)
