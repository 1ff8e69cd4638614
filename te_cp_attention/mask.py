"""Who sees whom."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .arguments import flag, integer, refusal, window
from .encoding import Encoded, content_of, decode, encode, of_any_length
from .offsets import Offsets, check_padded, host_offsets
from .patterns import intervals, trees
from .patterns.documents import Documents, checked_spans, reach, slices_of_documents
from .patterns.limits import within_limits
from .plan.problem import Paths
from .plan.runs import Ints, Runs
from .plan.slices import Slices

Table = Tensor | Ints | Sequence[Sequence[int]]


class Contents(NamedTuple):
    """A mask's integers, in global positions."""

    slices: Slices
    query_offsets: Ints  # [documents + 1]; no slice leaves its document
    key_offsets: Ints
    diagonals: Ints  # per document, the `key - query` from which bands and ALiBi measure
    packed: bool  # The lengths change from step to step, so kernels take them as data.
    paths: Paths | None = None  # only for trees, whose offsets are not the caller's

    def encoded(self, note: int = 0) -> Tensor:
        documents = self.query_offsets, self.key_offsets, self.diagonals
        return encode([*self.slices, *documents, *(self.paths or ()), [int(self.packed)]], note)

    @property
    def real_tokens(self) -> Runs:
        """Of each document. Padding is what follows its last token that sees or is seen."""
        x, start = self.slices, self.query_offsets[:-1]
        stop = start.copy()
        np.maximum.at(stop, x.document, np.maximum(x.q1, x.k1))
        return Runs(start, stop)

    def position_of(self, tokens: Ints) -> Ints:
        """In its document, where padding counts on; or on its path from the root of its tree."""
        if self.paths is not None:
            return self.paths.position_of(tokens)
        return tokens - self.query_offsets[self.query_offsets.searchsorted(tokens, "right") - 1]

    @staticmethod
    def is_packed(content: bytes) -> bool:
        """Without decoding the rest."""
        return any(content[-8:])

    @staticmethod
    def of(content: bytes) -> "Contents":
        arrays, count = decode(content), len(Slices._fields)
        queries, keys, diagonals, *columns, (packed,) = arrays[count:]
        slices, paths = Slices(*arrays[:count]), Paths(*columns) if columns else None
        return Contents(slices, queries, keys, diagonals, bool(packed), paths)


def banded(
    queries: Documents, keys: Documents, sides: tuple[int, int], bottom_right: bool, packed: bool
) -> Contents:
    """Each document sees itself, within `sides` of a diagonal through a corner. -1 is unbounded."""
    q0, k0 = queries.starts, keys.starts
    q1, k1 = q0 + queries.lengths, k0 + keys.lengths
    diagonals = k1 - q1 if bottom_right else k0 - q0
    left, right = map(reach, sides)
    slices = Slices(q0, q1, k0, k1, diagonals - left, diagonals + right, np.arange(len(q0)))
    return Contents(slices.trimmed(), queries.offsets, keys.offsets, diagonals, packed)


def _sides(window_size: object, causal: bool) -> tuple[int, int]:
    left, right = (-1, -1) if window_size is None else window("window_size", window_size)
    if causal and right > 0:
        raise refusal("window_size", window_size, f"({left}, 0), since the mask is causal")
    return left, 0 if causal else right


def _self_attention(name: str, slices: Slices, offsets: Ints) -> Contents:
    checked = within_limits(name, slices, int(offsets[-1]))
    return Contents(checked, offsets, offsets, 0 * offsets[1:], packed=True)


class Mask(Encoded):
    """Which keys each query sees, in the global positions of a whole sequence.

    Build it once for a batch, the same on every rank, and outside any compiled function.
    """

    MAKERS = "Mask.documents, tree or intervals"

    @staticmethod
    @torch._disable_dynamo
    def documents(
        cu_seqlens: Offsets,
        *,
        cu_seqlens_padded: Offsets | None = None,
        causal: bool = True,
        window_size: tuple[int, int] | None = None,
        spans: Table | None = None,
        chunk: int | None = None,
        sink_tokens: int = 0,
    ) -> "Mask":
        """Documents that lie one after another, and see only themselves.

        `cu_seqlens` count real tokens, and `cu_seqlens_padded` say where the documents start.
        `window_size` is the keys seen to the left and the right of a query, or -1 for all of them.
        In each `(start, stop)` of `spans`, a query also sees the later tokens. It stays within its
        `chunk`, but always sees its document's first `sink_tokens`, causally.
        """
        real = offsets = host_offsets("cu_seqlens", cu_seqlens)
        if cu_seqlens_padded is not None:
            offsets = host_offsets("cu_seqlens_padded", cu_seqlens_padded)
            check_padded("cu_seqlens", real, offsets)
        if causal is None:
            raise refusal("causal", causal, "True or False")
        sides = _sides(window_size, flag("causal", causal))
        documents = Documents(offsets, offsets[:-1], np.diff(real))
        chunk = None if chunk is None else integer("chunk", chunk)
        sinks = integer("sink_tokens", sink_tokens, 0)
        if spans is None and chunk is None and not sinks:
            packed = len(real) > 2 or real[-1] != offsets[-1]
            return Mask.of(banded(documents, documents, sides, False, packed))
        runs = None if spans is None else checked_spans(spans, documents)
        slices = slices_of_documents(documents, sides, chunk, runs, sinks)
        return Mask.of(_self_attention("spans, chunk and sink_tokens", slices, offsets))

    @staticmethod
    @torch._disable_dynamo
    def tree(
        lengths: Offsets, parents: Offsets, *, window_size: tuple[int, int] | None = None
    ) -> "Mask":
        """Nodes that lie one after another. Each sees itself causally, and all its ancestors.

        A parent comes earlier than its children, and a root's is -1. A window and ALiBi count the
        positions that `tree_position_ids` gives.
        """
        forest = trees.Forest.of(lengths, parents)
        slices = forest.slices(reach(_sides(window_size, causal=True)[0]))
        contents = _self_attention(trees.NAMES, slices, forest.offsets)
        return Mask.of(contents._replace(paths=forest.paths))

    @staticmethod
    @torch._disable_dynamo
    def intervals(starts: Table, stops: Table) -> "Mask":
        """A query sees the keys in any `starts[j, query] <= key < stops[j, query]`."""
        start, stop = intervals.checked_intervals(starts, stops)
        slices, offsets = intervals.slices_of_intervals(start, stop), np.array([0, start.shape[1]])
        return Mask.of(_self_attention(intervals.NAMES, slices, offsets))

    @staticmethod
    def of(contents: Contents) -> "Mask":
        return Mask(of_any_length(contents.encoded()))

    @property
    @torch._disable_dynamo
    def contents(self) -> Contents:
        return Contents.of(content_of(self.encoded))

    @property
    def tokens(self) -> int:
        """Over all ranks, with padding."""
        return int(self.contents.query_offsets[-1])

    @property
    def is_tree(self) -> bool:
        return self.contents.paths is not None

    def __repr__(self) -> str:
        return f"Mask({len(self.contents.diagonals)} documents in {self.tokens} tokens)"


torch.serialization.add_safe_globals([Mask])  # `torch.load` takes only the classes that it knows.


@torch._disable_dynamo
def tree_position_ids(lengths: Offsets, parents: Offsets) -> Tensor:
    """Each token's position on its path from the root of `Mask.tree`, as int64 on the CPU."""
    return torch.from_numpy(trees.Forest.of(lengths, parents).positions().astype(np.int64))
