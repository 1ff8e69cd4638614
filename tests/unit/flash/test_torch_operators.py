"""torch's GPU operators in builds that we cannot run, over a stand-in, against plain torch."""

import numpy as np
import pytest
import torch

from te_cp_attention.backends import launch, torch_ops
from te_cp_attention.backends.blockwise import BLOCKWISE
from te_cp_attention.backends.hardware import Hardware
from te_cp_attention.backends.protocol import Call, Request, Traits
from te_cp_attention.plan.tile import Segments, Tile
from tests.support.flash.calls import assert_matches
from tests.support.flash.stand_in_aten import StandInAten

DENSE = Tile(7, 12, None, 0)
PACKED = Tile(12, 17, None, 0, Segments(*np.array([[0, 3, 11], [3, 8, 1], [0, 5, 13], [5, 8, 4]])))


def run(kernel, call, q, k, v, dout):
    v, dout = (x.transpose(0, 2).contiguous().transpose(0, 2) for x in (v, dout))
    out, lse, *_ = launch.forward(kernel, q, k, v, call)
    return out, lse, *launch.backward(kernel, dout, q, k, v, out, lse, call)[:3]


def check(kernel, hardware, tile):
    traits, batch = Traits(hardware, torch.float16, 16, 16), 1 if tile.segments else 2
    assert kernel.why_not(Request(traits, tile.shape, batch, 4, 2)) == []
    torch.manual_seed(0)
    sizes = (tile.rows, 4), (tile.keys, 2), (tile.keys, 2), (tile.rows, 4)
    inputs = [torch.randn(tokens, batch, heads, 16).half() for tokens, heads in sizes]
    exact = Call(tile, Traits(Hardware("cpu"), torch.float64, 16, 16), 0.25)
    expected = run(BLOCKWISE, exact, *(x.double() for x in inputs))
    assert_matches(run(kernel, Call(tile, traits, 0.25), *inputs), expected)


@pytest.mark.parametrize("tile", [DENSE, PACKED], ids=["dense", "packed"])
@pytest.mark.parametrize(
    ("release", "pads_lse"), [((2, 4), True), ((2, 6), True), ((2, 6), False), ((2, 7), False)]
)
def test_flash_takes_either_layout_of_the_lse(monkeypatch, tile, release, pads_lse):
    monkeypatch.setattr(torch_ops, "aten", StandInAten(pads_lse))
    check(torch_ops.TorchFlash(), Hardware("cuda", (8, 0), release), tile)


@pytest.mark.parametrize(
    ("kernel", "tile", "release"),
    [
        (torch_ops.TorchFlash, DENSE, (2, 9)),
        (torch_ops.TorchFlash, PACKED, (2, 11)),
        (torch_ops.TorchFlash, PACKED, (2, 13)),
        (torch_ops.TorchEfficient, DENSE, (2, 9)),
    ],
)
def test_rocm_gets_its_input_as_it_reads_it(monkeypatch, kernel, tile, release):
    monkeypatch.setattr(torch_ops, "aten", StandInAten(release < (2, 13), rocm=True))
    check(kernel(), Hardware("rocm", (9, 4), release), tile)
