"""What every kernel must do for the interpreter, whichever layout its inputs come in."""

import numpy as np
import pytest
import torch

from te_cp_attention.backends import cudnn_geometry, launch, selection
from te_cp_attention.backends.hardware import hardware_of
from te_cp_attention.backends.protocol import Call, Request, Traits
from te_cp_attention.plan.tile import Segments, Shape, Tile
from tests.support import oracle

KERNELS = {
    kernel.name: kernel
    for kernel in selection.in_order(
        Request(Traits(hardware_of(torch.device("cpu")), torch.float32, 8, 8), Shape(1, 1), 1, 1, 1)
    )
}
ROWS = 200
TILES = {
    "dense": Tile(ROWS, ROWS, None, 0),
    "packed": Tile(ROWS, ROWS, None, 0, Segments(*np.array([[0, 140], [131, 57]] * 2))),
}
LAYOUTS = {
    "more heads": lambda x: torch.cat([x, x], 2)[:, :, : x.size(2)],
    "wider heads": lambda x: torch.cat([x, x], 3)[..., : x.size(3)],
    "heads outermost": lambda x: x.transpose(0, 2).contiguous().transpose(0, 2),
    "batch outermost": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
}


def usable_traits(kernel, tile, batch, target):
    traits = Traits(hardware_of(torch.device(target.device)), target.dtype, target.dim, target.dim)
    if reasons := selection.objections(kernel, Request(traits, tile.shape, batch, 4, 2)):
        pytest.skip(reasons[0])
    return traits


@pytest.mark.parametrize("tile_name", TILES)
@pytest.mark.parametrize("name", KERNELS)
def test_backward_takes_a_foreign_result_and_any_strides(target, name, tile_name):
    """A sink makes `out` and `lse` differ from the kernel's own, as a merge does."""
    kernel, tile, batch = KERNELS[name], TILES[tile_name], 2 if tile_name == "dense" else 1
    traits = usable_traits(kernel, tile, batch, target)
    torch.manual_seed(0)
    q, k, v, dout = (
        torch.randn(ROWS, batch, heads, target.dim, device=target.device, dtype=target.dtype)
        for heads in (4, 2, 2, 4)
    )
    documents = [(0, ROWS, ROWS)] if tile_name == "dense" else [(0, 131, 140), (0, 57, 60)]
    tokens, call = (
        oracle.tokens_of([documents], target.device),
        Call(tile, traits, target.dim**-0.5),
    )
    leaves = [x.transpose(0, 1).double().requires_grad_() for x in (q, k, v)]
    sinks = torch.full((4,), 3.0, device=target.device)
    out, _ = oracle.attention(
        *leaves, oracle.visible(tokens, tokens, (-1, 0), False)[:, None], sinks=sinks
    )
    wanted = [
        x.transpose(0, 1) for x in torch.autograd.grad(out, leaves, dout.transpose(0, 1).double())
    ]
    own = launch.forward(kernel, q, k, v, call)
    lse, shrink = torch.logaddexp(own.lse, sinks), torch.sigmoid(own.lse - sinks)[..., None]
    given = {"dout": dout, "q": q, "k": k, "v": v, "out": (own.out * shrink).to(q.dtype)}
    tolerance = max(torch.finfo(target.dtype).eps, 1e-5)
    for which in given:
        for layout, relaid in LAYOUTS.items():
            x = given | {which: relaid(given[which])}
            again = launch.forward(kernel, x["q"], x["k"], x["v"], call)
            assert (again.out - own.out).norm() <= tolerance * own.out.norm(), (which, layout)
            found = launch.backward(kernel, **x, lse=lse, call=call)
            for grad, right in zip(found[:3], wanted, strict=True):
                assert (grad - right).norm() < tolerance * right.norm(), (which, layout)


@pytest.mark.parametrize("length", [192, 200])
@pytest.mark.parametrize("name", KERNELS)
def test_very_negative_scores_do_not_overflow_in_the_last_block(target, name, length):
    kernel, tile = KERNELS[name], Tile(length, length)
    traits = usable_traits(kernel, tile, 1, target)
    q = torch.full((length, 1, 4, target.dim), 4.0, device=target.device, dtype=target.dtype)
    k, call = -q[:, :, :2], Call(tile, traits, 0.5)
    v = torch.randn_like(k)
    out, lse, *_ = launch.forward(kernel, q, k, v, call)
    grads = launch.backward(kernel, torch.randn_like(q), q, k, v, out, lse, call)
    assert all(grad.isfinite().all() for grad in grads[:3])


@pytest.mark.parametrize("tile_name", TILES)
def test_a_capture_with_dropout_finds_the_lengths_that_its_warm_up_uploaded(tile_name):
    warm_up = Traits(hardware_of(torch.device("cpu")), torch.bfloat16, 64, 64, dropout=True)
    uploaded, captured = (
        cudnn_geometry.geometry_of(TILES[tile_name], 1, True, traits)
        for traits in (warm_up, warm_up._replace(seed_on_device=True))
    )
    assert captured is uploaded
