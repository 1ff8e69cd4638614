"""What the planner is asked. Ranks differ only in `Placement.rank` and `Tensors.irregular`.

Two causal documents of 12 and 4 tokens on 2 ranks are two slices, the offsets [0, 12, 16], and a
layout in which each rank has a share of 8 rows.
"""

from typing import NamedTuple

import numpy as np

from .ownership import Ownership
from .runs import Ints
from .slices import UNBOUNDED, Slices


class Side(NamedTuple):
    """The queries or the keys."""

    offsets: Ints  # [documents + 1]; no slice leaves its document
    layout: Ownership

    @property
    def share(self) -> int:
        """The rows of each rank."""
        return self.layout.tokens // self.layout.size


class Tensors(NamedTuple):
    """What the call's tensors and options mean for its plan."""

    batch: int
    heads: int
    kv_heads: int
    qk_dim: int
    v_dim: int
    element_size: int = 2
    is_pairwise: bool = False  # It has a bias or a dense mask.
    bias_gradient: bool = False
    slopes: int = 0  # their rows, for ALiBi
    dropout: bool = False
    return_lse: bool = False
    irregular: bool = False  # Its kernel takes any range of keys for each row. No message changes.

    @property
    def flops_per_pair(self) -> int:
        """Of one head: two matrix products in the forward, and five in the backward."""
        return 2 * (4 * self.qk_dim + 3 * self.v_dim)

    @property
    def alibi(self) -> bool:
        return self.slopes > 0

    @property
    def is_positional(self) -> bool:
        return self.alibi or self.is_pairwise


class Paths(NamedTuple):
    """Where the tokens of trees lie on their paths, for runs of tokens that follow each other.

    A prompt of 8 tokens with two answers of 12 has the starts [0, 20] and skips [0, 12]: the token
    that is stored at 20 is at position 8.
    """

    start: Ints
    skipped: Ints  # the earlier tokens that are not on the run's path
    tree: Ints  # numbered in the order of the roots

    def _run_of(self, tokens: Ints) -> Ints:
        return self.start.searchsorted(tokens, "right") - 1

    def position_of(self, tokens: Ints) -> Ints:
        return (tokens - self.skipped[self._run_of(tokens)]).astype(tokens.dtype)

    def as_causal(self, tokens: int) -> Slices:
        """Slices in which each row has as many keys as its path has tokens, though other ones."""
        stop = np.append(self.start[1:], tokens)
        return Slices.of(self.start, stop, self.skipped, stop, -UNBOUNDED, 0, self.tree)

    def tree_of(self, tokens: Ints) -> Ints:
        return self.tree[self._run_of(tokens)]


class Problem(NamedTuple):
    slices: Slices
    queries: Side
    keys: Side  # the same object, for self attention
    diagonals: Ints  # per document, the `key - query` from which ALiBi measures
    packed: bool  # The lengths change from step to step, so kernels take them as data.
    tensors: Tensors
    paths: Paths | None = None  # only for trees

    @property
    def size(self) -> int:
        return self.queries.layout.size

    @property
    def is_ragged(self) -> bool:
        """A bias is indexed by row and key, which no ragged kernel does."""
        return self.packed and not self.tensors.is_pairwise


class Placement(NamedTuple):
    rank: int = 0
    comm_type: str = "auto"
    a2a_size: int = 1  # of the inner group, for "a2a+p2p"
    link_gb_per_s: float = 350.0


class Strategy(NamedTuple):
    head_ranks: int  # that swap tokens for heads, as in Ulysses; 1 is the ring alone
    peers_per_stage: int  # of the ring: the ranks whose keys are held at one time
    waves: int = 1  # of Ulysses


class HeadSplit(NamedTuple):
    """Each of `heads`, `repeat` times, then zeros, given to `ranks` ranks in blocks of `slots`."""

    heads: int
    repeat: int
    ranks: int
    slots: int

    @property
    def is_exact(self) -> bool:
        return self.heads == self.ranks * self.slots
