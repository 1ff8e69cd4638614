"""The masks of today's models, for a workload of any length."""

import numpy as np

from ...mask import Mask
from ..workload import Workload

PARTS = 512  # A picture is one of so many parts of the sequence: 256 tokens of 128k.


def image_spans(workload: Workload, seed: int) -> Mask:
    """In each document, pictures take turns with half as much text."""
    size = max(workload.tokens // PARTS, 4)
    spans = [
        (first + start, first + start + size)
        for first, length in zip(workload.offsets(seed), workload.documents(seed), strict=False)
        for start in range(size // 2, length - size + 1, size + size // 2)
    ]
    return workload.documents_mask(seed, spans=spans)


def chunks(workload: Workload, seed: int) -> Mask:
    return workload.documents_mask(seed, chunk=workload.tokens // 16)


def shared_prefixes(workload: Workload, seed: int) -> Mask:
    """Rollouts: eight prompts of 4k to 8k tokens in 128k, each with eight uneven answers."""
    rng, tokens = np.random.default_rng(seed), workload.tokens
    prompts, shares = rng.integers(tokens // 32, tokens // 16, (8, 1)), rng.lognormal(0, 0.8, 64)
    answers = rng.multinomial(tokens - prompts.sum(), shares / shares.sum()).reshape(8, 8)
    node = np.arange(8 * 9)
    return Mask.tree(np.hstack([prompts, answers]).ravel(), np.where(node % 9, node - node % 9, -1))


def video(workload: Workload, seed: int) -> Mask:
    """Each of 64 blocks sees itself and all earlier ones."""
    query, block = np.arange(workload.tokens)[None], -(-workload.tokens // 64)
    return Mask.intervals(0 * query, np.minimum(query - query % block + block, workload.tokens))
