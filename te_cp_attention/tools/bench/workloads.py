"""The benchmark's cases."""

import random
from dataclasses import dataclass, replace

K = 1024
LENGTH_SPREAD = 1.2  # of the logarithm of a document's length


@dataclass(frozen=True)
class Workload:
    """Causal attention in bf16."""

    name: str
    tokens: int
    heads: tuple[int, int] = (32, 8)
    window: int | None = None  # keys seen, counting the query's own
    median_document: int | None = None  # None is one dense sequence
    long_document: int = 0  # one such document among the others
    cp_size: int = 8
    batch: int = 1
    dims: tuple[int, int] = (128, 128)

    @property
    def is_packed(self) -> bool:
        return self.median_document is not None

    def for_cp_size(self, size: int) -> "Workload":
        """With the most tokens, up to its own, that `size` ranks can share."""
        tokens, longest = (n - n % (2 * size) for n in (self.tokens, self.long_document))
        return replace(self, cp_size=size, tokens=tokens, long_document=longest)

    def documents(self, seed: int) -> list[int]:
        """Log-normal lengths that fill the pack, each a multiple of twice the CP size."""
        assert self.median_document is not None
        rng, multiple = random.Random(seed), 2 * self.cp_size
        lengths, left = (
            [self.long_document] * bool(self.long_document),
            self.tokens - self.long_document,
        )
        while left:
            length = int(self.median_document * rng.lognormvariate(0, LENGTH_SPREAD))
            lengths.append(min(left, max(multiple, length - length % multiple)))
            left -= lengths[-1]
        return lengths


TABLE = (
    Workload("causal 32k", 32 * K),
    Workload("causal 64k", 64 * K),
    Workload("causal 128k", 128 * K),
    Workload("causal 64k, 8/1 heads", 64 * K, (8, 1)),
    Workload("window 4096 of 128k", 128 * K, window=4096),
    Workload("window 4096 of 128k, 8/1", 128 * K, (8, 1), window=4096),
    Workload("window 128 of 64k", 64 * K, window=128),
    Workload("packed 64k, median 2k", 64 * K, median_document=2000),
    Workload("packed 64k, median 500", 64 * K, median_document=500),
    Workload("packed 128k, median 2k, 8/1", 128 * K, (8, 1), median_document=2000),
)
OTHER_SHAPES = (
    Workload("causal 16k, CP=2", 16 * K, cp_size=2),
    Workload("packed 16k, median 500, CP=2", 16 * K, median_document=500, cp_size=2),
    Workload("causal 64k, CP=16", 64 * K, cp_size=16),
    Workload("packed 128k, median 2k, CP=16", 128 * K, median_document=2000, cp_size=16),
    Workload("causal 16k, batch 4", 16 * K, batch=4),
    Workload("causal 32k, MHA", 32 * K, (32, 32)),
    Workload("causal 32k, 192/128", 32 * K, (16, 16), dims=(192, 128)),
    Workload("packed 64k, one of 48k", 64 * K, median_document=300, long_document=48 * K),
)
