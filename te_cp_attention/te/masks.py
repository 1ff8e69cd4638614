"""The mask that TransformerEngine's arguments describe."""

import ast
from functools import lru_cache
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..encoding import content_of
from ..host_values import unwatched
from ..layout import check_divisible
from ..mask import banded
from ..offsets import MOST_TOKENS, preview
from ..patterns.documents import Documents
from ..runtime.agreement import sharing_errors
from ..runtime.groups import Ranks, name_of, ranks_named
from ..runtime.operator import TAGS, library
from .boundaries import Boundaries, Frame, Sides, documents_of
from .unread import Sight, check_unread


class Hints(NamedTuple):
    """Arguments that repeat what the offsets say. They are only checked against them."""

    max_seqlen_q: object = None
    max_seqlen_kv: object = None
    pad_between_seqs: bool | None = None


class Spelling(NamedTuple):
    rows: int  # of this rank's queries, in each sequence of a batch
    keys: int
    batch: int  # 0 for thd
    left: int
    right: int
    bottom_right: bool
    corner_is_disputed: bool
    attention_type: str
    mask_type: str
    layout: str
    packed: bool  # thd, or a padded batch that runs as one pack with gaps
    size: int


def _check_hints(hints: Hints, sides: Sides, spelling: Spelling) -> None:
    for name, hint, longest in zip(Hints._fields, hints, sides.longest, strict=False):
        if isinstance(hint, int) and hint * (spelling.size if spelling.batch else 1) < longest:
            raise ValueError(
                f"{name}={hint}, but the longest document has {longest} tokens. With thd it is "
                "global, not divided by the CP size. It may also be left out."
            )
    if not spelling.batch and hints.pad_between_seqs is False and sides.has_inner_gaps:
        raise ValueError(
            "pad_between_seqs=False, but the padded offsets leave gaps between documents. Pass "
            "True, or leave it out."
        )


@lru_cache(maxsize=256)
def _unpadded(spelling: Spelling) -> Sides:
    """One sequence of a dense batch."""
    found, size = [], spelling.size
    for name, rows in ("query_layer", spelling.rows), ("key_layer", spelling.keys):
        found.append(Documents.one(rows * size))
        what = f"{name} has {rows} tokens per rank"
        check_divisible(what, found[-1].offsets, size, spelling.layout)
    return Sides(found[0], found[1], (spelling.rows * size, spelling.keys * size), False, {})


def _check_corner(sides: Sides, spelling: Spelling) -> None:
    """The two corners are one where each document has as many queries as keys."""
    queries, keys = sides.queries.lengths, sides.keys.lengths
    if spelling.corner_is_disputed and ((queries != keys) & (queries > 0) & (keys > 0)).any():
        raise ValueError(
            f"bottom_right_diagonal={not spelling.bottom_right} contradicts attn_mask_type="
            f"{spelling.mask_type!r} for {preview(queries)} queries and {preview(keys)} keys. "
            "Leave it out: a causal type anchors at the top left, or ends in '_bottom_right'."
        )


def _encoded(sides: Sides, spelling: Spelling) -> Tensor:
    _check_corner(sides, spelling)
    band = (spelling.left, spelling.right), spelling.bottom_right, spelling.packed
    if spelling.packed or sides is _unpadded(spelling):
        return banded(sides.queries, sides.keys, *band).encoded()
    whole = _unpadded(spelling)
    for name, side, tokens in zip(("q", "kv"), sides[:2], whole.longest, strict=True):
        if "padding" not in spelling.mask_type and (side.lengths != tokens).any():
            raise ValueError(
                f"cu_seqlens_{name} gives the lengths {preview(side.lengths)}, but "
                f"attn_mask_type={spelling.mask_type!r} attends to all {tokens} tokens of each "
                "sequence. Under context parallelism cu_seqlens are global. For shorter sequences "
                "use a padding mask type, and for packed documents qkv_format='thd'."
            )
    # Under a bias the padding is in a dense mask's values, so ranks compare a digest of it.
    padding = np.concatenate([*sides.queries, *sides.keys], dtype=np.int64).tobytes()
    note = int.from_bytes(blake2b(padding, digest_size=4).digest(), "little")
    return banded(whole.queries, whole.keys, *band).encoded(
        note * ("padding" in spelling.mask_type)
    )


def _read(
    queries: Boundaries, keys: Boundaries, spelling: Spelling, hints: Hints, reader: int
) -> Tensor:
    rows, key_rows, batch, *_, layout, _, size = spelling
    sides = _unpadded(spelling) if batch else None
    if sides is None or any(given is not None for given in (*queries, *keys)):
        frame = Frame((rows * size, key_rows * size), batch or None, size, layout)
        sides = documents_of(queries, keys, frame, reader)
    _check_hints(hints, sides, spelling)
    if spelling not in sides.masks:
        sides.masks[spelling] = _encoded(sides, spelling)
    return sides.masks[spelling]


def _sight(mask: Tensor, spelling: Spelling, ranks: Ranks, device: torch.device) -> Sight:
    return Sight(
        mask=content_of(mask),
        mask_type=spelling.mask_type,
        window=(spelling.left, spelling.right),
        is_self=spelling.attention_type == "self" and spelling.rows == spelling.keys,
        batch=spelling.batch,
        layout=spelling.layout,
        size=ranks.size,
        rank=ranks.rank,
        device=device,
    )


def mask_of(
    queries: Boundaries,
    keys: Boundaries,
    unread: list[Tensor],
    device: torch.device,
    spelling: Spelling,
    hints: Hints,
    module: Any,
    ranks: Ranks,
    check_ranks: bool | None,
) -> Tensor:
    """A compiled graph holds the offsets only as tensors, so it reads them in an operator."""
    if not torch.compiler.is_compiling():
        with unwatched():
            mask = _read(queries, keys, spelling, hints, id(module))
            if unread:
                check_unread(unread, _sight(mask, spelling, ranks, device), id(module))
            return mask
    numbers = [*spelling[:3], min(spelling.left, MOST_TOKENS), min(spelling.right, MOST_TOKENS)]
    rest = ", ".join([f"{value!r}" for value in (*spelling[5:], name_of(ranks), check_ranks)])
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
    *others, groups, check_ranks = ast.literal_eval(rest)
    ranks, spelling = ranks_named(groups), Spelling._make([*numbers, *others])
    with sharing_errors(ranks, check_ranks):
        sides = Boundaries(*boundaries[:3]), Boundaries(*boundaries[3:])
        found = _read(*sides, spelling, Hints(), int(layer))
        check_unread(unread, _sight(found, spelling, ranks, device), int(layer))
    return torch.nn.functional.pad(found, (0, _room_for(boundaries, numbers[2]) - len(found)))


def _fake_read_mask(boundaries: list[Any], numbers: list[int], *_: Any) -> Tensor:
    return torch.empty(_room_for(boundaries, numbers[2]), dtype=torch.int64, device="cpu")


library.define(
    "read_mask(Tensor?[] boundaries, SymInt[] numbers, str rest, Tensor[] unread, Device device, "
    "Tensor layer) -> Tensor",
    tags=TAGS,
)
library.impl("read_mask", _read_mask, "CompositeExplicitAutograd")
torch.library.register_fake("te_cp_attention::read_mask", _fake_read_mask, lib=library)
