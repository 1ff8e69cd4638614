"""The kernel that compares fingerprints, and gives the host a moment to learn of a mismatch.

The assertion that follows it ends the CUDA context, after which Python sees only CUDA's own error.
So on a mismatch this first sets an alarm in host memory, and holds its stream for a while.
"""

# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import globaltimer

HOLD_NANOSECONDS = 3 * 10**9


@triton.jit
def _verdict(
    found, are_equal, alarm, COUNT: tl.constexpr, BLOCK: tl.constexpr, HOLD: tl.constexpr
):  # fmt: skip
    fingerprints = tl.load(found + tl.arange(0, BLOCK) % COUNT)
    is_one = tl.min(fingerprints) == tl.max(fingerprints)
    tl.store(are_equal, is_one)
    if not is_one:
        tl.atomic_xchg(alarm, 1, scope="sys")
        start = globaltimer()
        now = start
        while now - start < HOLD:
            now = globaltimer()


def verdict(found: Tensor, alarm: Tensor) -> Tensor:
    are_equal, count = found.new_empty((), dtype=torch.bool), len(found)
    sizes = count, triton.next_power_of_2(count), HOLD_NANOSECONDS
    _verdict[(1,)](found, are_equal, alarm, *sizes, num_warps=1)
    return are_equal
