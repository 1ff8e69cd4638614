"""The one buffer in which a compiled call under CP saves everything for its backward.

What is saved depends on the plan, and so on the mask's values. A graph must know its sizes
beforehand, so it gets room for any plan's share. Eager code keeps the tensors as they are.
"""

import math

import torch
from torch import Tensor

from ..layout import ZIGZAG
from ..plan.planner import Plan
from ..plan.stages import SAVED_SHARE, SAVED_SHARE_IF_WHOLE
from ..rowops import sum_dtype
from .context import Geometry, Named, Options

_ALIGNMENT = 256
_MOST_TENSORS = 16  # five for each wave


def is_in_one_buffer(options: Options, size: int) -> bool:
    return options.is_traced and size > 1 and options.needs_grad and not options.recompute


def room_for(x: Geometry, dtype: torch.dtype, options: Options) -> int:
    """In bytes: a rank's share of Q, K, V, the output and the LSE, and some fetched keys."""
    heads = x.rows * x.heads + x.keys * x.kv_heads
    share = heads * x.batch * (x.qk_dim + x.v_dim) * dtype.itemsize
    lse = x.rows * x.batch * x.heads * sum_dtype(dtype).itemsize
    fetched = SAVED_SHARE if options.layout.startswith(ZIGZAG) else SAVED_SHARE_IF_WHOLE
    return share + share // round(1 / fetched) + lse + _ALIGNMENT * _MOST_TENSORS


def saved_in(buffer: Tensor, plan: Plan, dtype: torch.dtype) -> Named:
    start, views = 0, {}
    for name, sizes in plan.saved.items():
        own = sum_dtype(dtype) if name.startswith("lse") else dtype
        stop = start + math.prod(sizes) * own.itemsize
        views[name] = buffer[start:stop].view(own).view(sizes)
        start = stop + -stop % _ALIGNMENT
    return views
