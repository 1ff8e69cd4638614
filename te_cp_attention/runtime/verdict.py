"""The kernel that compares fingerprints, and gives the host a moment to learn of a mismatch.

The assertion that follows it ends the CUDA context, after which Python sees only CUDA's own error.
So on a mismatch this first sets an alarm in host memory, and holds its stream for a while.
Its torch twin, `fingerprints._all_match`, only compares.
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
    found, all_match, alarm,
    COUNT: tl.constexpr, BLOCK: tl.constexpr, TAG_BITS: tl.constexpr, HOLD: tl.constexpr,
):  # fmt: skip
    fingerprints = tl.load(found + tl.arange(0, BLOCK) % COUNT)
    hashes, tags = fingerprints >> TAG_BITS, fingerprints & ((1 << TAG_BITS) - 1)
    tag = tl.max(tags)
    is_one = (tl.min(hashes) == tl.max(hashes)) & (tl.min(tl.where(tags == 0, tag, tags)) == tag)
    tl.store(all_match, is_one)
    if not is_one:
        tl.atomic_xchg(alarm, 1, scope="sys")
        start = globaltimer()
        now = start
        while now - start < HOLD:
            now = globaltimer()


def verdict(alarm: Tensor, tag_bits: int, found: Tensor) -> Tensor:
    all_match, count = found.new_empty((), dtype=torch.bool), len(found)
    sizes = count, triton.next_power_of_2(count), tag_bits, HOLD_NANOSECONDS
    _verdict[(1,)](found, all_match, alarm, *sizes, num_warps=1)
    return all_match
