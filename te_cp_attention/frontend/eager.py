"""One call outside `torch.compile`."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from ..parallel.function import Attention, unwatched
from ..randomness import draw_seed
from .agreement import agreement, facts_of
from .checks import check_slopes
from .jobs import Gradients, Hints, describe, job_for, placement_of
from .layouts import Arguments, arrange, restore
from .ranks import Ranks
from .settings import Settings


def gradients_wanted(x: tuple[Tensor | None, ...]) -> Gradients:
    wanted = [torch.is_grad_enabled() and each is not None and each.requires_grad for each in x[:5]]
    return Gradients(any(wanted), wanted[3])


def attend(
    resolve: Callable[[], tuple[Arguments, Settings, Hints]],
    ranks: Ranks,
    check_ranks: bool,
    tracker: Callable[[], Any] | None,
    reader: int,
) -> tuple[Tensor, Tensor | None]:
    """`resolve` runs inside the check, so that one rank's bad argument reaches the others."""
    with agreement(ranks) if check_ranks and ranks.size > 1 else nullcontext() as facts:
        given, settings, hints = resolve()
        arranged = arrange(given, settings, ranks)
        gradients = gradients_wanted(arranged.operands)
        with unwatched():
            check_slopes(given.slopes)
            problem, layout, sides = describe(arranged, ranks, hints, reader)
            placement = placement_of(settings, ranks, layout, save_moved=True)
            seed = draw_seed(given.q.device, tracker) if settings.dropout else None
            job = job_for(arranged, ranks, problem, placement, gradients, seed)
        if facts is not None:
            facts.update(facts_of(arranged, sides, placement, job, gradients))
    out, max_logit = Attention.apply(job, *arranged.operands)
    return restore(out, arranged), max_logit
