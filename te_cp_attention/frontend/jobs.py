"""Describe an arranged call as a global problem, and plan it."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..backends.hardware import hardware_of
from ..backends.protocol import Traits
from ..backends.selection import allowed_by
from ..parallel.function import Job, check_job
from ..parallel.plan import Placement
from ..parallel.planner import plan_for
from ..parallel.stages import Scoring
from ..problem import Band, Documents, Problem, one_document
from ..randomness import seed_of_rank
from ..sharding import CONTIGUOUS, CONTIGUOUS_BATCH, ZIGZAG, check_divisible, preview
from .boundaries import Frame, Sides, documents_of
from .layouts import Arranged, is_batch_as_pack
from .ranks import Ranks, guess_link_gb_per_s
from .settings import Settings


class Hints(NamedTuple):
    """Arguments that repeat what the offsets say. They are only checked against them."""

    max_seqlen_q: object = None
    max_seqlen_kv: object = None
    pad_between_seqs: bool | None = None


class Gradients(NamedTuple):
    wanted: bool
    of_bias: bool


@lru_cache(maxsize=256)
def _dense_document(name: str, local_tokens: int, size: int, layout: str) -> Documents:
    tokens = local_tokens * size
    check_divisible(
        f"{name} has {local_tokens} tokens per rank", np.array([0, tokens]), size, layout
    )
    return one_document(tokens)


def _check_hints(hints: Hints, sides: Sides, frame: Frame) -> None:
    is_thd = frame.batch is None
    for name, hint, longest in zip(Hints._fields, hints, sides.longest, strict=False):
        # Dense hints are local.
        if isinstance(hint, int) and hint * (1 if is_thd else frame.size) < longest:
            raise ValueError(
                f"{name}={hint}, but the longest document has {longest} tokens. With thd it is "
                "global, not divided by the CP size. It may also be left out."
            )
    if is_thd and hints.pad_between_seqs is False and sides.has_inner_gaps:
        raise ValueError(
            "pad_between_seqs=False, but the padded offsets leave gaps between documents. Pass "
            "True, or leave it out."
        )


def _check_unpadded(sides: Sides, frame: Frame, settings: Settings) -> None:
    for name, side, tokens in zip(("q", "kv"), sides[:2], frame.tokens, strict=True):
        if (side.lengths != tokens).any():
            raise ValueError(
                f"cu_seqlens_{name} gives the lengths {preview(side.lengths)}, but "
                f"attn_mask_type={settings.mask_type!r} attends to all {tokens} tokens of each "
                "sequence. Under context parallelism cu_seqlens are global. For shorter sequences "
                "use a padding mask type, and for packed documents qkv_format='thd'."
            )


def _band(settings: Settings, queries: Documents, keys: Documents, packed: bool) -> Band:
    reach = max(queries.tokens, keys.tokens)
    left, right = (None if side < 0 or 0 < side >= reach else side for side in settings.window)
    # Where the corners coincide, name only one, so that the plan is shared.
    return Band(left, right, settings.bottom_right and (packed or queries is not keys))


def describe(
    arranged: Arranged, ranks: Ranks, hints: Hints, reader: int
) -> tuple[Problem, str, Sides]:
    """The problem, the layout of its tokens, and the documents that the caller described."""
    x, q_bounds, k_bounds, batch, settings, _ = arranged
    size, as_pack = ranks.size, is_batch_as_pack(settings)
    layout = (CONTIGUOUS_BATCH if as_pack else CONTIGUOUS) if settings.contiguous else ZIGZAG
    rows, key_rows = (each.size(0) // (batch if as_pack else 1) for each in x[:2])
    if batch:
        queries = _dense_document("query_layer", rows, size, layout)
        keys = _dense_document("key_layer", key_rows, size, layout)
    packed, frame = (
        as_pack or not batch,
        Frame((rows * size, key_rows * size), batch or None, size, layout),
    )
    if any(given is not None for given in (*q_bounds, *k_bounds)):
        sides = documents_of(q_bounds, k_bounds, frame, reader)
        if packed:
            queries, keys = sides.queries, sides.keys
        elif "padding" not in settings.mask_type:
            _check_unpadded(sides, frame, settings)
    else:
        sides = Sides(queries, keys, frame.tokens, has_inner_gaps=False)
    _check_hints(hints, sides, frame)
    problem = Problem(
        queries,
        keys,
        _band(settings, queries, keys, packed),
        packed,
        batch=x.q.size(1),
        heads=settings.heads,
        kv_heads=settings.kv_heads,
        qk_dim=settings.qk_dim,
        v_dim=x.v.size(3),
        element_size=x.q.element_size(),
        alibi=x.slopes is not None,
        pairwise=x.bias is not None or x.mask is not None,
    )
    return problem, layout, sides


def placement_of(settings: Settings, ranks: Ranks, layout: str, save_moved: bool) -> Placement:
    if ranks.size == 1:
        return Placement()
    link = settings.link_gb_per_s or guess_link_gb_per_s(ranks.groups)
    comm_type = settings.comm_type
    return Placement(ranks.size, ranks.rank, layout, comm_type, ranks.a2a_size, link, save_moved)


def job_for(
    arranged: Arranged,
    ranks: Ranks,
    problem: Problem,
    placement: Placement,
    gradients: Gradients,
    seed: Tensor | None,
) -> Job:
    x, settings = arranged.operands, arranged.settings
    # A recomputed forward first runs without gradients. With dropout, both runs must use the same
    # kernel, or they would drop different weights.
    dropout = seed is not None
    traits = Traits(
        hardware_of(x.q.device),
        x.q.dtype,
        problem.qk_dim,
        problem.v_dim,
        needs_grad=gradients.wanted or dropout,
        deterministic=settings.deterministic,
        dropout=dropout,
        softcap=settings.softcap > 0,
        bias=None if settings.bias_type == "no_bias" else settings.bias_type,
        bias_needs_grad=gradients.of_bias,
        mask=x.mask is not None,
        max_logit=settings.max_logit,
        seed_on_device=seed is not None and seed.is_cuda,
        bias_dtype=None if x.bias is None else x.bias.dtype,
    )
    allowed = allowed_by(settings.backend, settings.follow_nvte)
    rank_seed = 0 if seed is None else seed_of_rank(seed, ranks.rank)
    scoring = Scoring(
        traits, allowed, settings.scale, settings.softcap, settings.dropout, rank_seed
    )
    job = Job(plan_for(problem, placement), ranks.groups, scoring, settings.recompute)
    check_job(job, problem.batch)
    return job
