"""What the mixers ask of their kernels.

A recurrence is cut into chunks. Most of its work is local to a chunk, and a `Recurrent` kernel does
that. Only the *chain* goes from chunk to chunk, and so only the chain meets other ranks.

A state is `[value_dim, key_dim]`. With `c` the decay of a whole chunk, the chain is:

    forward    values = u - w S'        S  = c S + values' k
    backward   dvalues += k dS'         dS = c dS + scale dout' q - dvalues' w

Here `q` has decayed since the chunk's start, and `k` until its end. Without the delta rule there is
no `w`, and the chain changes neither `values` nor `dvalues`.
"""

from collections.abc import Callable
from typing import ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from ...plan.recurrence import Pieces, Sizes
from ...plan.runs import Ints


class Operands(NamedTuple):
    """Contiguous, with rows first. The gates are in fp32 or wider."""

    q: Tensor
    k: Tensor
    v: Tensor
    log_decay: Tensor
    beta: Tensor | None = None


class Kind(NamedTuple):
    """A recurrence, as far as it decides on a kernel."""

    sizes: Sizes
    normalize: bool
    dtype: torch.dtype
    device: torch.device


class Walk(NamedTuple):
    """What one direction of the chain reads, each `[rows, heads, ...]`."""

    k: Tensor
    w: Tensor | None
    values: Tensor | None  # or their gradient. With `w`, the chain completes them in place.
    decay: Tensor  # its logarithm, summed from the start of each chunk, in the kernel's own base
    q: Tensor | None = None  # These two are given in backward.
    dout: Tensor | None = None
    scale: float = 1.0


class Scan(NamedTuple):
    """Rows of states, or of summaries, and where each link's are. See `plan.recurrence.End`."""

    rows: Tensor
    places: Ints


class ChainKernel(Protocol):
    """`jobs` are rows of `Pieces.table`. States of pieces are `[heads, slots, rows, key_dim]`."""

    def summarize(self, walk: Walk, jobs: Ints, summaries: Tensor) -> None:
        """Each piece's last state, from zeros. In forward its map follows: `S_out = S_in M + H`.

        A piece that starts a document needs no map, and may leave it unwritten.
        """

    def run(self, walk: Walk, jobs: Ints, first: Tensor | None, states: Tensor) -> None:
        """Fill `[chunks, heads, value_dim, key_dim]` with the state on reaching each chunk."""

    def scan(
        self, target: Scan, source: Scan, summaries: Scan, documents: Ints, heads: int, back: bool
    ) -> None:
        """The state at each link, from what each piece adds and from the maps in `summaries`."""


class NormKernel(Protocol):
    def forward(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Both with a length of 1, contiguous, and their `[rows, heads, 2]` factors."""

    def backward(self, q: Tensor, k: Tensor, factors: Tensor, dq: Tensor, dk: Tensor) -> None:
        """From the results of `forward`. It turns their gradients into its arguments', in place."""


class Chain(Protocol):
    """A kernel's handle on its call. Both directions return the state at each chunk."""

    chunk: ClassVar[int]  # rows

    @property
    def pieces(self) -> Pieces: ...

    @property
    def scale(self) -> float: ...

    def table(self, array: Ints) -> Tensor:
        """One of the tables of `pieces`, on the device."""

    def forward(self, k: Tensor, w: Tensor | None, u: Tensor, decay: Tensor) -> Tensor: ...

    def backward(
        self,
        q: Tensor,
        k: Tensor,
        w: Tensor | None,
        dvalues: Tensor | None,
        decay: Tensor,
        dout: Tensor,
    ) -> Tensor: ...


class Recurrent(NamedTuple):
    """Rows that are in no piece are never read, and their results may hold anything."""

    name: str
    chain: ChainKernel
    norm: NormKernel
    # The output, and what backward needs. The first of that takes the place of `log_decay`.
    forward: Callable[[Operands, Chain], tuple[Tensor, list[Tensor]]]
    backward: Callable[[Operands, list[Tensor], Tensor, Chain], list[Tensor]]


class ConvolutionKind(NamedTuple):
    channels: int
    width: int
    has_bias: bool
    silu: bool
    dtype: torch.dtype
    device: torch.device


class Taps(NamedTuple):
    """The rows that each tap of a convolution reads."""

    x: Tensor  # [rows, channels]
    fetched: Tensor  # the rows that came from other ranks
    sources: Ints  # [taps, rows], as in `Shift`. A row whose last tap reads nothing is padding.


class Convolution(NamedTuple):
    """Both take the taps, the weight, the bias, and whether SiLU follows."""

    name: str
    forward: Callable[[Taps, Tensor, Tensor | None, bool], Tensor]
    # From the output's gradient: that before the activation, and the weight's and bias's in fp32.
    backward: Callable[[Taps, Tensor, Tensor | None, bool, Tensor], tuple[Tensor, Tensor, Tensor]]
