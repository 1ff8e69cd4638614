"""Prove a mixer's kernel beside its torch twin, before it serves a new kind of call.

A recurrence's trial has heads that hardly forget, since fast decay would hide a lost state. Its
kernel gets a document in pieces, and the twin gets it whole.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...backends.trial import Measure, errors_of
from ...plan.ownership import Ownership
from ...plan.recurrence import Pieces, relay_for
from ...plan.routes import shift_for
from ...plan.runs import Runs
from .. import held_rows
from ..chain import RelayedChain
from . import convolution_torch, recurrent_torch
from .protocol import Convolution, ConvolutionKind, Kind, Operands, Recurrent, Taps

# A kernel that tunes itself does so here, so there are enough rows to fill a GPU. The first
# document has four pieces, one of a single row. Padding follows it, and then a whole document.
_STARTS, _STOPS = np.array([0, 900, 901, 1600, 2560]), np.array([900, 901, 1600, 2501, 3000])
_TAKES = np.array([False, True, True, True, False])
_DOCUMENTS, _ROWS = Runs(_STARTS[[0, 4]], _STOPS[[3, 4]]), 3000
_NAMES = "the output", "dQ", "dK", "dV", "the decay's gradient", "beta's gradient"


def normal(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, device=generator.device, dtype=torch.float32)


def _operands(kind: Kind) -> tuple[Operands, Tensor]:
    """And the output's gradient."""
    sizes, generator = kind.sizes, torch.Generator(kind.device).manual_seed(0)
    q, k = normal(generator, 2, _ROWS, sizes.key_heads, sizes.key_dim)
    q, k = (each if kind.normalize else F.normalize(each, dim=2) for each in (q, k))
    v, dout = normal(generator, 2, _ROWS, sizes.heads, sizes.value_dim).to(kind.dtype)
    rates = torch.logspace(-4, -1, sizes.heads, device=kind.device, dtype=torch.float32)[:, None]
    channels = sizes.key_dim if sizes.decays_by_channel else 1
    log_decay = (-rates * normal(generator, _ROWS, sizes.heads, channels).abs()).squeeze(2)
    beta = (normal(generator, _ROWS, sizes.heads) - 3).sigmoid() if sizes.is_delta_rule else None
    return Operands(q.to(kind.dtype), k.to(kind.dtype), v, log_decay, beta), dout


def _results(kernel: Recurrent, kind: Kind, is_split: bool) -> list[Tensor]:
    pieces, relay, (x, dout) = Pieces.whole(_DOCUMENTS, _ROWS), None, _operands(kind)
    if is_split:
        pieces = Pieces.of(Runs(_STARTS, _STOPS), _ROWS, _TAKES, np.roll(_TAKES, -1))
        relay = relay_for(0 * _STARTS, _TAKES, kind.sizes.heads, size=1, rank=0)
    chain = RelayedChain(kernel.chain, kind.sizes, pieces, 0.7, kind.device, relay)
    out, saved = held_rows.forward(kernel, x, kind.normalize, chain)
    real = torch.from_numpy(_DOCUMENTS.expanded()).to(kind.device)
    return [each[real] for each in (out, *held_rows.backward(kernel, saved, dout, chain))]


def measures_of(names: tuple[str, ...], found: list[Tensor], wanted: list[Tensor]) -> list[Measure]:
    pairs = zip(names, found, wanted, strict=False)
    return [
        measure
        for name, x, y in pairs
        for measure in errors_of(
            name, x.flatten(1)[:, None, None], y.flatten(1)[:, None, None].float()
        )
    ]


def measures_of_recurrent(kernel: Recurrent, kind: Kind) -> list[Measure]:
    wanted = _results(recurrent_torch.KERNEL, kind, is_split=False)
    return measures_of(_NAMES, _results(kernel, kind, is_split=True), wanted)


def measures_of_convolution(kernel: Convolution, kind: ConvolutionKind) -> list[Measure]:
    """As the second of two ranks, so that some rows are fetched."""
    layout = Ownership.over_all(np.array([0, _ROWS]), 2, passes=1)
    shift = shift_for(_DOCUMENTS, range(1 - kind.width, 1), layout, rank=1)
    rows, fetched = _ROWS // 2, 0 if shift.route is None else shift.route.arriving
    generator = torch.Generator(kind.device).manual_seed(0)
    x, dout = normal(generator, 2, rows + fetched, kind.channels).to(kind.dtype)
    weight = normal(generator, kind.channels, kind.width).to(kind.dtype)
    bias = normal(generator, kind.channels).to(kind.dtype) if kind.has_bias else None
    given = Taps(x[:rows], x[rows:], shift.sources), weight, bias, kind.silu
    real = torch.from_numpy(shift.sources[-1] < rows).to(kind.device)

    def results(each: Convolution) -> list[Tensor]:
        dtotal, dweight, dbias = each.backward(*given, dout[:rows])
        return [each.forward(*given), dtotal[real], dweight.T, dbias[None]]

    names = "the output", "the sum's gradient", "the weight's gradient", "the bias's gradient"
    return measures_of(names, results(kernel), results(convolution_torch.KERNEL))
