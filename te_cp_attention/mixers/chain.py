"""The chain of one call, with its states passed between ranks. Backward is forward, mirrored.

1. Summarize each piece that another waits for, and send each head's summary to its scanner.
2. While those travel, run the pieces that start from zeros.
3. Scan, in fp32 and in the order of the tokens, and send each waiting piece its first state.
4. Run the waiting pieces.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..plan.recurrence import CHUNK, End, Pieces, Relay, Sizes
from ..plan.runs import Ints
from ..rowops import sum_dtype
from ..runtime.route import Transfer
from ..uploads import on_device
from .kernels.protocol import ChainKernel, Scan, Walk


@dataclass
class RelayedChain:
    """The backward's is built with what the forward's has kept, so it passes only gradients."""

    chunk: ClassVar[int] = CHUNK

    kernel: ChainKernel
    sizes: Sizes
    pieces: Pieces
    scale: float
    device: torch.device
    relay: Relay | None = None
    group: Any = None  # None for a rank that has all the pieces, as in a trial
    first: Tensor | None = None  # the states that this rank's pieces took
    summaries: Tensor | None = None  # of the heads that this rank scans

    def table(self, array: Ints) -> Tensor:
        return on_device(array, self.device)

    def forward(self, k: Tensor, w: Tensor | None, u: Tensor, decay: Tensor) -> Tensor:
        walk, states = Walk(k, w, u, decay), self._new_states(k)
        if self.relay is not None and self.first is None:
            self.first, self.summaries = self._relayed(self.relay, walk, states)
        else:
            first = self.relay and self._by_slot(self.first, self.relay.takers)
            self.kernel.run(walk, self.pieces.table, first, states)
        return states

    def backward(
        self,
        q: Tensor,
        k: Tensor,
        w: Tensor | None,
        dvalues: Tensor | None,
        decay: Tensor,
        dout: Tensor,
    ) -> Tensor:
        walk, dstates = Walk(k, w, dvalues, decay, q, dout, self.scale), self._new_states(k)
        if self.relay is None:
            self.kernel.run(walk, self.pieces.table, None, dstates)
        else:
            self._relayed(self.relay, walk, dstates)
        return dstates

    def _new_states(self, like: Tensor) -> Tensor:
        sizes = self.sizes
        return like.new_empty(self.pieces.chunk_count, sizes.heads, sizes.value_dim, sizes.key_dim)

    def _by_slot(self, rows: Any, end: End) -> Tensor:
        return rows.unflatten(0, (self.sizes.heads, end.slots))

    def _relayed(self, relay: Relay, walk: Walk, states: Tensor) -> tuple[Tensor, Tensor]:
        """The first states of the waiting pieces, and the summaries that were scanned here."""
        back, (_, _, key_dim, value_dim, *_) = walk.dout is not None, self.sizes
        source, target = (relay.takers, relay.givers) if back else (relay.givers, relay.takers)
        jobs, height = self.pieces.jobs[back], value_dim if back else self.sizes.summary_rows
        like = states.new_empty(0, 1, dtype=sum_dtype(states.dtype))

        going = Transfer(source.route, self.group, like, [(height, key_dim)], back=False)
        self.kernel.summarize(walk, jobs.summarized, self._by_slot(going.message[0][:, 0], source))
        going.post()
        self.kernel.run(walk, jobs.free, None, states)
        arrived = going.wait().view(-1, height, key_dim)

        coming = Transfer(target.route, self.group, like, [(value_dim, key_dim)], back=True)
        maps = Scan(arrived if self.summaries is None else self.summaries, relay.givers.places)
        scanned, added = Scan(coming.message[0][:, 0], target.places), Scan(arrived, source.places)
        if relay.heads:
            self.kernel.scan(scanned, added, maps, relay.documents, relay.heads, back)
        first = coming.post().wait().view(-1, value_dim, key_dim)
        self.kernel.run(walk, jobs.waiting, self._by_slot(first, target), states)
        return first, arrived
