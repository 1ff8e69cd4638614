"""A kernel's repeat on bare addresses. On a CPU only a stand-in offers one; on a GPU cuDNN does."""

import ctypes
from functools import partial
from unittest.mock import patch

import pytest
import torch

from te_cp_attention.backends import launch, selection
from te_cp_attention.backends.blockwise import BLOCKWISE
from te_cp_attention.backends.protocol import Gradients, Needs, Partial, Shortcut
from tests.support.cases import case_for, check_on, forget_kernels, run_again

CASES = {
    "dense": case_for("bshd", strides="awkward"),
    "a batch of halos": case_for("sbhd", window=(5, 0), queries=((0, 48, 48),)),
    "a pack with gaps": case_for("thd", strides="fused", softmax="learnable"),
    "padded heads": case_for("sbhd", dims=(20, 20)),
}


def at_address(address, shape, strides, dtype):
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = (ctypes.c_byte * (extent * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)


class StandIn:
    """Like cuDNN, it copies some inputs, has layouts of its own, and leaves gaps unwritten."""

    name, backend, version, needs = "stand-in", "sdpa", "1", Needs(dim_multiple=8)
    repeats = 0

    def why_not(self, request):
        return []

    def _run(self, function, inputs, call, count):
        made = [
            x.mT.contiguous().mT if x.dim() == 3 else x for x in function(*inputs, call)[:count]
        ]
        layouts = [(x.shape, x.stride(), x.dtype) for x in (*inputs, *made)]

        def run(call, *addresses):
            self.repeats += 1
            x = [at_address(a, *layout) for a, layout in zip(addresses, layouts, strict=True)]
            for target, found in zip(x[-count:], function(*x[:-count], call), strict=False):
                is_gap = (found == 0) | (found == -torch.inf)
                target.copy_(torch.where(is_gap & call.tile.has_gaps, target, found))

        return made, Shortcut(run, (*inputs, *made))

    def forward(self, q, k, v, call):
        made, shortcut = self._run(
            partial(launch.forward, BLOCKWISE), (q, k.contiguous(), v), call, 2
        )
        return Partial(*made, shortcut=shortcut)

    def backward(self, dout, q, k, v, out, lse, call, state):
        inputs = dout, q.contiguous(), k, v, out, lse.clone()
        made, shortcut = self._run(partial(launch.backward, BLOCKWISE), inputs, call, 3)
        return Gradients(*made, shortcut=shortcut)


def on_the_stand_in(place, case, target, comm_type):
    kernel = StandIn()
    with patch.object(selection, "in_order", lambda request: [kernel]):
        forget_kernels()
        found = run_again(place, case, target, comm_type)
    forget_kernels()
    assert bool(kernel.repeats) == (case.dims != (20, 20))
    return found


@pytest.mark.parametrize("comm_type", ["p2p", "all_gather", "a2a"])
@pytest.mark.parametrize("name", CASES)
def test_a_repeated_call_matches(ranks, target, name, comm_type):
    run = on_the_stand_in if target.device == "cpu" else run_again
    check_on(ranks, CASES[name], target, comm_type, 2, run)
