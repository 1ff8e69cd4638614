"""Where the documents lie, from `cu_seqlens` or a padding mask. Both are global under CP."""

import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..arguments import optional_tensor
from ..host_values import known_on_host, read_once
from ..layout import CONTIGUOUS, check_divisible
from ..offsets import check_count, check_offsets, check_padded, preview
from ..patterns.documents import Documents
from ..plan.runs import Ints

_NAMES = "cu_seqlens_q", "cu_seqlens_kv"


class Boundaries(NamedTuple):
    """The arguments that describe one side, queries or keys."""

    cu_seqlens: Tensor | None = None
    cu_seqlens_padded: Tensor | None = None
    padding_mask: Tensor | None = None


def boundaries_of(name: str, real: Any, padded: Any) -> Boundaries:
    wanted = "an int32 tensor of running totals"
    return Boundaries(
        optional_tensor(name, real, wanted), optional_tensor(name + "_padded", padded, wanted)
    )


class Frame(NamedTuple):
    """The tensors that the boundaries describe."""

    tokens: tuple[int, int]  # global: of the queries and of the keys
    batch: int  # 0 for thd
    size: int
    layout: str


class Sides(NamedTuple):
    queries: Documents
    keys: Documents
    longest: tuple[int, int]
    has_inner_gaps: bool
    masks: dict[Any, Tensor]  # of these documents, for each window that a layer has asked for


def _check_cu_seqlens(name: str, x: Tensor) -> None:
    if x.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} has dtype {x.dtype}. Pass torch.int32 running totals.")
    if x.dim() != 1:
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}. Pass a 1-D tensor such as [0, 8, 24]."
        )
    check_count(name, len(x) - 1)


def _real_run(mask: Tensor, batch: int, tokens: int, size: int) -> Tensor:
    """For each sequence: its first real token, their number, and how many runs they form."""
    if mask.shape not in ((batch, 1, 1, tokens), (batch, tokens)):
        whole = f", the whole sequence over all {size} CP ranks" if size > 1 else ""
        raise ValueError(
            f"attention_mask has shape {tuple(mask.shape)}. A padding mask must be "
            f"[{batch}, 1, 1, {tokens}]{whole}; for other masks use attn_mask_type='arbitrary'."
        )
    real = ~mask.reshape(batch, tokens)
    runs = real[:, :1].sum(1) + (real[:, 1:] & ~real[:, :-1]).sum(1)
    return torch.cat([real.to(torch.uint8).argmax(1), real.sum(1), runs])


def _to_host(tensors: list[Tensor]) -> list[Ints]:
    """With one wait for the device, however many tensors there are."""
    distinct = {key: known_on_host(x) for key, x in {id(x): x for x in tensors}.items()}
    on_device = [x for x in distinct.values() if not x.is_cpu]
    parts: Sequence[Tensor]
    if len(on_device) > 1:
        parts = torch.cat(on_device).cpu().split([len(x) for x in on_device])
    else:
        parts = [x.cpu() for x in on_device]
    copies = dict(zip(map(id, on_device), parts, strict=True))
    arrays = {key: np.array(copies.get(id(x), x).numpy(), np.int64) for key, x in distinct.items()}
    return [arrays[id(x)] for x in tensors]


def _packed(name: str, real: Ints, padded: Ints | None, tokens: int, frame: Frame) -> Documents:
    """With one more, empty document, which holds any rows past the last offset."""
    check_offsets(name, real)
    lengths, offsets = real[1:] - real[:-1], real
    if padded is not None and not np.array_equal(padded, real):
        check_padded(name, real, padded)
    if padded is not None:
        name, offsets = f"{name}_padded", padded
    size, end = frame.size, int(offsets[-1])
    if size > 1 and end < tokens and end <= tokens // size:
        raise ValueError(
            f"{name}={preview(offsets)} ends at {end}, within this rank's {tokens // size} tokens. "
            "Under context parallelism cu_seqlens are global: they describe the whole pack of "
            f"{tokens} tokens over all {size} ranks, and are the same on each. Pass the offsets "
            "from before sharding, and rejoin outputs with te_cp_attention.unshard, not torch.cat. "
            "If the rest really is padding, count it in the last padded offset."
        )
    by_document = size > 1 and frame.layout != CONTIGUOUS
    whole = np.append(offsets, max(end, tokens)) if by_document else np.array([0, tokens])
    check_divisible(name, whole, size, frame.layout)
    # Without padded offsets, nothing says whether a tail was sharded alone or with its document.
    if end > tokens or (end < tokens and by_document and padded is None):
        ranks = f" over {size} ranks" if size > 1 else ""
        raise ValueError(
            f"{name} ends at {end}, but the tensor has {tokens} tokens{ranks}. The global offsets "
            "must cover the pack; count trailing padding in the last padded offset."
        )
    return Documents(np.append(offsets, tokens), offsets, np.append(lengths, 0))


def _batched(name: str, real: Ints | None, run: Ints | None, tokens: int, batch: int) -> Documents:
    offsets, first, lengths = (
        np.arange(batch + 1) * tokens,
        np.zeros(batch, int),
        np.full(batch, tokens),
    )
    if run is not None:
        first, lengths, runs = run.reshape(3, batch)
        if (runs > 1).any():
            raise ValueError(
                f"attention_mask hides tokens in the middle of sequence {int(runs.argmax())}. A "
                "padding mask may hide only the two ends; use attn_mask_type='arbitrary'."
            )
    if real is not None:
        check_offsets(name, real)
        if len(real) != batch + 1 or np.diff(real).max() > tokens:
            raise ValueError(
                f"{name}={preview(real)} must give one global length of at most {tokens} for each "
                f"of the {batch} sequences. To pack several documents in one, use qkv_format='thd'."
            )
        if run is not None and (np.diff(real) != lengths).any():
            raise ValueError(
                f"{name} gives lengths {preview(np.diff(real))} but attention_mask gives "
                f"{preview(lengths)}. Pass only one of them."
            )
        lengths = np.diff(real)
    return Documents(offsets, offsets[:-1] + first, lengths)


def _read(sides: tuple[Boundaries, Boundaries], frame: Frame) -> Sides:
    small = []
    is_shared = frame.tokens[0] == frame.tokens[1] and all(map(operator.is_, *sides))
    for name, side, tokens in zip(_NAMES[: 2 - is_shared], sides, frame.tokens, strict=False):
        real, padded, mask = side
        for suffix, x in ("", real), ("_padded", padded):
            if x is not None:
                _check_cu_seqlens(name + suffix, x)
        run = None if mask is None else _real_run(mask, frame.batch or 1, tokens, frame.size)
        small += [real, padded, run]
    arrays = iter(_to_host([x for x in small if x is not None]))
    return _understood(frame, *[None if x is None else next(arrays).tobytes() for x in small])


@lru_cache(maxsize=32)
def _understood(frame: Frame, *values: bytes | None) -> Sides:
    """Offsets on the CPU are read by every layer, but checked once."""
    arrays = [None if x is None else np.frombuffer(x, np.int64) for x in values]
    found = []
    for name, at, tokens in zip(_NAMES, range(0, len(arrays), 3), frame.tokens, strict=False):
        totals, offsets, runs = arrays[at : at + 3]
        if not frame.batch:
            assert totals is not None
            found.append(_packed(name, totals, offsets, tokens, frame))
            continue
        found.append(_batched(name, totals, runs, tokens, frame.batch))
        redundant = found[-1].offsets.tolist(), None if totals is None else totals.tolist()
        if offsets is not None and offsets.tolist() not in redundant:
            raise ValueError(f"{name}_padded={preview(offsets)} needs qkv_format='thd'.")
    queries, keys = found[0], found[-1]
    is_padded_once = not frame.batch and (values[1] is None) != (values[-2] is None)
    is_alike = np.array_equal(queries.lengths, keys.lengths) and frame.tokens[0] == frame.tokens[1]
    if is_padded_once and is_alike and not np.array_equal(queries.offsets, keys.offsets):
        raise ValueError(
            "Only one of cu_seqlens_q_padded and cu_seqlens_kv_padded is given, though queries "
            "and keys have the same documents and size. Pass both."
        )
    if len(queries.starts) != len(keys.starts):
        raise ValueError(
            f"cu_seqlens_q has {len(queries.starts) - 1} documents and cu_seqlens_kv has "
            f"{len(keys.starts) - 1}. Each document of queries needs one of keys, even if empty."
        )
    gaps = any((x.offsets[1:] - x.offsets[:-1] > x.lengths)[:-2].any() for x in found)
    if not frame.batch and all(x.starts[-1] == x.offsets[-1] for x in found):
        queries, keys = (Documents(*[column[:-1] for column in x]) for x in (queries, keys))
    return Sides(queries, keys, (int(queries.lengths.max()), int(keys.lengths.max())), gaps, {})


forget_documents = _understood.cache_clear


def documents_of(queries: Boundaries, keys: Boundaries, frame: Frame, reader: int) -> Sides:
    arguments = (*queries, *keys)
    context = frame, *(x is None for x in arguments)
    given = [x for x in arguments if x is not None]
    return read_once(given, context, lambda: _read((queries, keys), frame), reader)
