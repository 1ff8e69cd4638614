"""The steps that are played: their shapes, and packs as a data loader hands them out."""

from typing import NamedTuple

import numpy as np

from ....plan.runs import Ints
from ...workload import WEB_BOUNDS, WEB_PERCENT, K

ROWS, CP_SIZE = 8 * K, 8  # of each rank in a microbatch
PACK = ROWS * CP_SIZE

# Bounds of documents' lengths, and the running percentages at them.
LENGTHS = {
    "web": ((1, *WEB_BOUNDS[1:]), (0, *WEB_PERCENT)),
    # ChatQA2-Long-SFT, whose tail is thin.
    "long SFT": ((1, K, 4 * K, 8 * K, 32 * K, 99 * K), (0, 21.92, 31.48, 40.43, 99.86, 100)),
}


class Case(NamedTuple):
    lengths: str
    replicas: int
    stages: int
    tokens: int  # of a step
    steps: int

    @property
    def name(self) -> str:
        shape = f"{self.replicas} x {CP_SIZE} x {self.stages}"
        return f"{self.lengths}, {shape}, {self.tokens // K // K}M"


# Megatron's scheduler takes minutes for a step on 512 GPUs, where steps also differ less.
_SHAPES = (8, 1, 4 * K * K, 8), (2, 4, 4 * K * K, 8), (64, 1, 16 * K * K, 2)
CASES = tuple(Case(lengths, *shape) for lengths in LENGTHS for shape in _SHAPES)


def packs_of(lengths: str, count: int, seed: int, tokens: int = PACK) -> list[Ints]:
    """A stream of documents, cut into full packs. The parts of a cut document count as two."""
    (bounds, percent), random = LENGTHS[lengths], np.random.default_rng(seed)
    ends = np.zeros(1, np.int64)
    while ends[-1] < count * tokens:
        drawn = np.interp(random.uniform(0, 100, 4096), percent, bounds).astype(np.int64)
        ends = np.append(ends, ends[-1] + drawn.cumsum())
    cuts = tokens * np.arange(count + 1)
    ends = np.union1d(ends[ends < cuts[-1]], cuts)
    return np.split(np.diff(ends), ends.searchsorted(cuts[1:-1]))


def squares_of(pack: Ints) -> float:
    return float(np.square(pack, dtype=np.float64).sum())


def across_the_range(count: int, tokens: int = PACK) -> list[Ints]:
    """Web packs whose attention is about evenly spaced, from the least work to the most."""
    packs = packs_of("web", 512, seed=0, tokens=tokens)
    work = np.array([squares_of(pack) for pack in packs])
    nearest = np.abs(work - np.linspace(work.min(), work.max(), count)[:, None]).argmin(1)
    return [packs[at] for at in nearest]
