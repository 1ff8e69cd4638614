"""How a forward's buffers leave the operator, and come back to its backward.

What is saved depends on the program, and so on the mask's values. A compiled graph must know its
sizes beforehand, so under CP it gets one buffer that any program's share fits into. Eager code
keeps the buffers as they are. Both then run the same backward, and send the same messages.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..layout import ZIGZAG
from ..plan.keys import SAVED_SHARE, SAVED_SHARE_IF_WHOLE
from ..plan.program import BIAS, GIVEN, HIDDEN, Place
from ..rowops import sum_dtype
from .jobs import Job, Options, Order
from .views import Slots

_ALIGNMENT = 256
_MOST_BUFFERS = 16  # five for each wave


def new_rows(like: Tensor, shape: Sequence[int], batch_major: bool) -> Tensor:
    if batch_major:
        return like.new_empty((shape[1], shape[0], *shape[2:])).transpose(0, 1)
    return like.new_empty(shape)


def in_order(x: Tensor, batch_major: bool) -> Tensor:
    """With the strides of `new_rows`."""
    if not batch_major:
        return x.contiguous()
    return x if x.transpose(0, 1).is_contiguous() else new_rows(x, x.shape, True).copy_(x)


def names_lse(options: Options, size: int) -> bool:
    """Whether the LSE is the operator's second result. Without CP it is, for the backward."""
    return options.return_lse or size == 1


def shaped_lse(job: Job, flat: Tensor) -> Tensor:
    assert job.program.lse is not None
    return flat.as_strided(*job.setting.geometry(job.program.lse))


def results_of(job: Job, slots: Slots, options: Options, size: int) -> list[Tensor]:
    """The output, and the LSE if it is among the operator's named results."""
    program, setting = job.program, job.setting
    results = [in_order(slots[program.out.buffer], setting.batch_major)]
    if program.lse is not None and names_lse(options, size):
        lse = slots[program.lse.buffer]
        results.append(
            (lse if setting.lse_by_token else lse.permute(1, 2, 0)).contiguous().view(-1)
        )
    return results


def is_in_one_buffer(options: Options, size: int) -> bool:
    return options.is_traced and size > 1 and options.needs_grad and not options.recompute


def room_for(sizes: Sequence[Any], dtype: torch.dtype, options: Options) -> Any:
    """In bytes: a rank's share of Q, K, V, the output and the LSE, and a halo."""
    rows, keys, batch, heads, kv_heads, qk_dim, v_dim = sizes
    share = (rows * heads + keys * kv_heads) * batch * (qk_dim + v_dim) * dtype.itemsize
    lse = rows * batch * heads * sum_dtype(dtype).itemsize
    halo = SAVED_SHARE if options.layout.startswith(ZIGZAG) else SAVED_SHARE_IF_WHOLE
    return share + share // round(1 / halo) + lse + _ALIGNMENT * _MOST_BUFFERS


def _parts(job: Job, whole: Tensor) -> Iterator[tuple[Place, Tensor]]:
    start = 0
    for place in job.program.saved:
        if place.buffer not in (BIAS, HIDDEN):
            (shape, strides), dtype = job.setting.geometry(place), job.setting.dtype(place)
            stop = start + math.prod(shape) * dtype.itemsize
            yield place, whole[start:stop].view(dtype).as_strided(shape, strides)
            start = stop + -stop % _ALIGNMENT


def _unnamed(job: Job, options: Options, size: int) -> list[Place]:
    """The saved buffers that are neither inputs nor named results."""
    program = job.program
    named = program.out, program.lse if names_lse(options, size) else None
    return [place for place in program.saved if place.buffer >= GIVEN and place not in named]


def others_of(job: Job, slots: Slots, options: Options, order: Order) -> list[Tensor]:
    if not options.needs_grad or options.recompute or order.size == 1:
        return []
    if not options.is_traced:
        return [slots[place.buffer] for place in _unnamed(job, options, order.size)]
    room = room_for([order.rows, order.keys, *order.tensors[:5]], order.dtype, options)
    whole = torch.zeros(room, dtype=torch.uint8, device=order.device)
    for place, part in _parts(job, whole):
        part.copy_(slots[place.buffer])
    return [whole]


def restore(
    job: Job, slots: Slots, results: Sequence[Any], named: int, options: Options, size: int
) -> None:
    """`results` are the forward's, of which the first `named` are not from `others_of`."""
    program = job.program
    if is_in_one_buffer(options, size):
        found = list(_parts(job, results[named]))
    else:
        found = [(program.out, results[0])]
        if program.lse is not None and names_lse(options, size):
            found.append((program.lse, shaped_lse(job, results[1].contiguous())))
        found += zip(_unnamed(job, options, size), results[named:], strict=True)
    for place, x in found:
        # A hook may have changed the strides, and the columns of a message assume them.
        slots[place.buffer] = x if place.column is None else x.contiguous()
