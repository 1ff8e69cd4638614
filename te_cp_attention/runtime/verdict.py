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

from ..rowops import Repeat
from ..rowops.in_triton import CAN_LAUNCH_DIRECTLY, direct_launch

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


class Verdict:
    """Its result is always the same tensor, so all calls must be on one stream."""

    def __init__(self, alarm: Tensor, device: torch.device, tag_bits: int) -> None:
        self.tag_bits = tag_bits
        self.all_match, self.alarm = torch.empty((), dtype=torch.bool, device=device), alarm
        self.launches: dict[tuple[int, int], Repeat] = {}

    def __call__(self, found: Tensor) -> Tensor:
        count, results = found.size(0), (self.all_match, self.alarm)
        kind = count, found.data_ptr() % 16  # Triton compiles for the alignment too.
        if kind in self.launches:
            self.launches[kind](found.data_ptr())
            return self.all_match
        sizes = count, triton.next_power_of_2(count), self.tag_bits, HOLD_NANOSECONDS
        compiled = _verdict[(1,)](found, *results, *sizes, num_warps=1)
        if CAN_LAUNCH_DIRECTLY:
            self.launches[kind] = direct_launch(compiled, 1, found.get_device(), results, *sizes)
        return self.all_match
