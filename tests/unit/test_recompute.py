"""A reentrant recompute first runs without gradients, and must take the same kernel both times."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from te_cp_attention import Mask, attend
from te_cp_attention.backends.blockwise import BLOCKWISE
from te_cp_attention.backends.selection import NoKernelError, record_kernels
from te_cp_attention.backends.torch_ops import TORCH_CPU_FLASH
from tests.support.cases import forget_kernels

MASK = Mask.documents([0, 32])


@pytest.fixture
def without_a_backward(monkeypatch):
    def remove_from(kernel):
        monkeypatch.setattr(kernel, "why_not", lambda x: ["no backward"] * x.traits.needs_grad)

    forget_kernels()
    yield remove_from
    forget_kernels()


def test_both_runs_take_the_kernel_that_has_a_backward(without_a_backward):
    without_a_backward(TORCH_CPU_FLASH)
    q = torch.randn(32, 2, 8, requires_grad=True)
    with record_kernels() as kernels:
        checkpoint(attend, q, q, q, MASK, use_reentrant=True).sum().backward()
    assert kernels == 3 * [BLOCKWISE.name]
    with record_kernels() as kernels, torch.inference_mode():
        attend(q, q, q, MASK)
    assert kernels == [TORCH_CPU_FLASH.name]


def test_a_kernel_without_a_backward_still_evaluates_if_it_is_the_only_one(without_a_backward):
    without_a_backward(TORCH_CPU_FLASH), without_a_backward(BLOCKWISE)
    q = torch.ones(32, 2, 8, requires_grad=True)
    with torch.no_grad():
        torch.testing.assert_close(attend(q, q, q, MASK), q)
    with pytest.raises(NoKernelError, match="no backward"):
        attend(q, q, q, MASK)
