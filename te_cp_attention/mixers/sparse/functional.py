"""`select_keys`, `attend_selected` and `indexer_loss`: exact in any layout, alone or under CP."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from ... import arguments as check
from ...encoding import content_of
from ...functional import deterministic_default, is_deterministic
from ...mask import Mask
from ...offsets import MOST_TOKENS
from ...operands import checked_dtype
from ...partition import Partition
from ...rowops import sum_dtype
from ...runtime.groups import name_of, ranks_of
from ...runtime.tracing import traced_where_possible
from ..calling import Arranged, mixed, shaped
from . import attention, loss, selection

MOST_CHOSEN = 1 << 16
Part = Mask | Partition


def _origin(kv: Tensor, part: Part, pool: int) -> tuple[Any, ...]:
    encoded = (part.mask, part.layout) if isinstance(part, Partition) else (part,)
    version = None if kv.is_inference() else kv._version
    return version, pool, *(content_of(each.encoded) for each in encoded)


@dataclass(frozen=True)
class Prefetched:
    """Stands for `kv`, and holds what `select_keys` fetched of it."""

    kv: Tensor
    at_hand: Tensor
    origin: tuple[Any, ...]


def _unpacked(kv: Any, part: Part, pool: int) -> tuple[Tensor, Tensor | None]:
    if not isinstance(kv, Prefetched):
        return check.tensor("kv", kv), None
    if torch.compiler.is_compiling():  # A graph fetches them again.
        return kv.kv, None
    if kv.origin != _origin(kv.kv, part, pool):
        raise ValueError(
            "kv was prefetched for another part or pool, or has changed in place since. Pass "
            "select_keys the same part and pool, or pass the tensor itself here."
        )
    # Rows that another autocast has rounded are fetched again, as backward does.
    is_exact = kv.at_hand.dtype in (kv.kv.dtype, checked_dtype({"kv": kv.kv}))
    return kv.kv, kv.at_hand if is_exact else None


def _heads_of(name: str, q: Any) -> tuple[list[int], int, int]:
    """The axes of its rows, its heads and their size."""
    if check.tensor(name, q).dim() not in (3, 4) or not q.numel():
        raise check.refusal(name, q, "[rows, heads, size] or [batch, rows, heads, size], not empty")
    *rows, heads, size = q.shape
    return rows, heads, size


def _indexer(index_q: Tensor, index_k: Tensor, weights: Tensor) -> list[Tensor]:
    rows, heads, dim = _heads_of("index_q", index_q)
    shaped("index_k", index_k, index_q, (*rows, dim))
    shaped("weights", weights, index_q, (*rows, heads))
    dtype = checked_dtype({"index_q": index_q, "index_k": index_k})
    return [index_q.to(dtype), index_k.to(dtype), weights.to(sum_dtype(dtype))]


def _chosen(chosen: Any, q: Tensor) -> list[Tensor]:
    if chosen is None:
        return []
    is_integer = check.tensor("chosen", chosen).dtype in (torch.int32, torch.int64)
    if (
        not is_integer
        or chosen.shape[:-1] != q.shape[:-2]
        or not 0 < chosen.size(-1) <= MOST_CHOSEN
    ):
        wanted = f"int32 or int64 positions, {list(q.shape[:-2])} by at most {MOST_CHOSEN}"
        raise check.refusal("chosen", chosen, wanted)
    if chosen.device != q.device:
        raise ValueError(
            f"chosen is on {chosen.device}. Move it to {q.device}, where the rows are."
        )
    return [chosen]


def _by_row(q: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    return [each.flatten(0, q.dim() - 3) for each in tensors]


def _pool(pool: Any) -> int:
    return check.integer("pool", pool, 1, MOST_TOKENS)


@traced_where_possible
def select_keys(
    index_q: Tensor,
    index_k: Tensor,
    weights: Tensor,
    part: Part,
    *,
    top_k: int = 2048,
    pool: int = 1,
    prefetch: Tensor | None = None,
    prefetch_pool: int | None = None,
    check_ranks: bool | None = None,
) -> Any:
    """For each row, the visible keys with the greatest `sum(weights * relu(index_q . index_k))`.

    They are `[rows, top_k]` global positions in int32, with -1 where too few. Among equal scores
    the earlier key wins. With `prefetch=kv`, those rows travel behind the indexer, and a second
    result stands for `kv`, in calls whose `pool` is `prefetch_pool`, by default this one.
    `docs/sparse.md` has the shapes and keywords.
    """
    # A compiled graph cannot hold the fetched rows, whose number changes with the mask.
    fetches = not (torch.compiler.is_compiling() or isinstance(prefetch, FakeTensor))
    kv_pool = pool if prefetch_pool is None else prefetch_pool

    def arranged() -> Arranged:
        x, width = _indexer(index_q, index_k, weights), 0
        if prefetch is not None and fetches:
            width = check.tensor("prefetch", prefetch).size(-1)
            shaped("prefetch", prefetch, index_q, (*index_q.shape[:-2], max(width, 1)))
            x.append(prefetch.to(checked_dtype({"prefetch": prefetch})))
        count = check.integer("top_k", top_k, 1, MOST_CHOSEN)
        if prefetch is None and prefetch_pool is not None:
            raise check.refusal("prefetch_pool", prefetch_pool, "None, or prefetch as well")
        of_index, of_kv = _pool(pool), check.integer("prefetch_pool", kv_pool, 1, MOST_TOKENS)
        heads, dim = index_q.size(-2), index_q.size(-1)
        settings = selection.Settings(heads, dim, count, of_index, width, of_kv)
        return Arranged(index_q.shape[:-2], [t.detach() for t in _by_row(index_q, x)], settings)

    marked = {"queries": index_q, "keys": index_k}
    chosen, *at_hand = mixed("select_keys", part, check_ranks, marked, arranged)
    if prefetch is None:
        return chosen
    if not fetches:
        return chosen, prefetch
    return chosen, Prefetched(prefetch, at_hand[0], _origin(prefetch, part, kv_pool))


@traced_where_possible
def attend_selected(
    q: Tensor,
    kv: Tensor | Prefetched,
    chosen: Tensor | None,
    part: Part,
    *,
    v_dim: int = 512,
    scale: float | None = None,
    sinks: Tensor | None = None,
    pool: int = 1,
    window: int | None = None,
    window_kv: Tensor | None = None,
    deterministic: bool | None = None,
    check_ranks: bool | None = None,
) -> Tensor:
    """Attention over the `chosen` rows of `kv`, whose first `v_dim` columns are the values.

    A row without keys gives zeros. `docs/sparse.md` has the shapes and keywords.
    """

    def arranged() -> Arranged:
        (rows, heads, width), (own, at_hand) = _heads_of("q", q), _unpacked(kv, part, _pool(pool))
        vectors = {"q": q, "kv": shaped("kv", own, q, (*rows, width))}
        if window is not None or window_kv is not None:
            vectors["window_kv"] = shaped("window_kv", window_kv, q, (*rows, width))
        dtype = checked_dtype(vectors)
        x = _by_row(q, [each.to(dtype) for each in vectors.values()])
        x += [] if sinks is None else [shaped("sinks", sinks, q, (heads,)).to(sum_dtype(dtype))]
        x += _by_row(q, _chosen(chosen, q))
        x += [] if at_hand is None else [at_hand.to(dtype)]
        settings = attention.Settings(
            heads,
            width,
            check.integer("v_dim", v_dim, 1, width),
            _pool(pool),
            0 if window_kv is None else check.integer("window", window, 1, MOST_CHOSEN),
            is_deterministic(deterministic_default(deterministic)),
            has_sinks=sinks is not None,
            has_chosen=chosen is not None,
            is_prefetched=at_hand is not None,
        )
        return Arranged(q.shape[:-2], x, settings, check.scale("scale", scale) or width**-0.5)

    marked = {"queries": q, "keys": kv.kv if isinstance(kv, Prefetched) else kv}
    return mixed("attend_selected", part, check_ranks, marked, arranged)[0]


@traced_where_possible
def indexer_loss(
    index_q: Tensor,
    index_k: Tensor,
    weights: Tensor,
    q: Tensor,
    kv: Tensor | Prefetched,
    chosen: Tensor | None,
    part: Part,
    *,
    scale: float | None = None,
    tp_group: Any = None,
    deterministic: bool | None = None,
    check_ranks: bool | None = None,
) -> Tensor:
    """How far the indexer is from attention: a KL divergence, summed over this rank's rows.

    The target is the attention weights over the `chosen` keys, or over all visible ones for None,
    averaged over the heads of `tp_group`. Gradients reach only the first three arguments.
    """

    def arranged() -> Arranged:
        x, (own, at_hand) = _indexer(index_q, index_k, weights), _unpacked(kv, part, 1)
        rows, (_, heads, width) = index_q.shape[:-2], _heads_of("q", q)
        shaped("q", q, index_q, (*rows, heads, width))
        shaped("kv", own, q, (*rows, width))
        dtype = checked_dtype({"index_q": index_q, "q": q, "kv": own})
        constants = _by_row(q, [q, own]) if at_hand is None else [*_by_row(q, [q]), at_hand]
        x = _by_row(q, x) + [each.detach().to(dtype) for each in constants]
        settings = loss.Settings(
            index_q.size(-2),
            index_q.size(-1),
            heads,
            width,
            is_deterministic(deterministic_default(deterministic)),
            has_chosen=chosen is not None,
            is_prefetched=at_hand is not None,
            tp_group=name_of(ranks_of(check.optional_group("tp_group", tp_group))),
        )
        factor = check.scale("scale", scale) or width**-0.5
        return Arranged(rows, x + _by_row(q, _chosen(chosen, q)), settings, factor)

    marked = {"queries": index_q, "keys": index_k}
    return mixed("indexer_loss", part, check_ranks, marked, arranged)[0].sum()
