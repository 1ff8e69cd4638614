"""Plan a batch before its layers run, so that the host does it while the GPU is still busy.

A model makes the same calls on every batch. So the latest calls are planned again for the new one,
into the caches that the layers read. Those are keyed by all that a plan depends on, and a wrong
guess therefore costs only time.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from .encoding import content_of
from .host_values import unwatched
from .mask import Mask
from .mixers import convolution
from .mixers.passes import recent_mixers
from .partition import Partition
from .runtime.facts import facts_of_batch
from .runtime.plans import recent_calls
from .runtime.preparing import prepare


def plan_ahead(part: Partition, masks: Sequence[Mask] | None = None) -> None:
    """For attention under each of `masks`, or else under the partition's own, and for the mixers.

    It sends nothing, and only queues uploads. What cannot be planned, its own call will refuse.
    """
    with torch.inference_mode(False), unwatched():  # Training may use these tables later.
        for mask in [part.mask] if masks is None else masks:
            _plan_attention(part, mask)
        _plan_mixers(part)


def _plan_attention(part: Partition, mask: Mask) -> None:
    contents = content_of(mask.encoded), content_of(part.layout.encoded)
    rows = part.mask.tokens // part.cp_size
    repr(facts_of_batch(mask.encoded, part.layout.encoded))  # which hashes both
    for call, traits in set(recent_calls):
        if (call.size, call.placement.rank) == (part.cp_size, part.cp_rank):
            with suppress(ValueError):
                prepare(call.find_plan(*contents, (rows, rows)), traits, call.allowed)


def _plan_mixers(part: Partition) -> None:
    layout = content_of(part.layout.encoded) if part.cp_size > 1 else None
    rows = part.mask.tokens // part.cp_size
    for mixer in set(recent_mixers):
        if (mixer.size, mixer.rank) == (part.cp_size, part.cp_rank):
            with suppress(ValueError):
                _route(mixer.find_plan(content_of(part.mask.encoded), layout, rows))


def _route(plan: Any) -> Any:
    """A convolution's plan finds its routes only once they are asked for."""
    return (plan.earlier, plan.later) if isinstance(plan, convolution.Plan) else None
