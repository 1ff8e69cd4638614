"""Attention and its helpers under torch's modes and transforms."""

from enum import Enum

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad

from te_cp_attention import DotProductAttention, Layout, Mask, attend, shard, unshard

Q, MASK = torch.randn(16, 1, 2, 8), Mask.documents([0, 4, 16])


def test_forward_mode_is_refused():
    module = DotProductAttention(2, 8)
    with pytest.raises((NotImplementedError, RuntimeError), match="forward-mode"):
        torch.func.jvp(lambda v: module(Q, Q, v), (Q,), (Q,))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        module(Q, Q, forward_ad.make_dual(Q, Q))


def test_fake_tensors_give_the_shapes():
    with FakeTensorMode():
        q = torch.empty(16, 1, 2, 8, requires_grad=True)
        out = DotProductAttention(2, 8)(q, q, q)
        out.sum().backward()
    assert out.shape == (16, 1, 16) and q.grad.shape == q.shape


@pytest.mark.parametrize("kind", [np.str_, lambda name: Enum("Name", {"x": name}, type=str).x])
def test_any_kind_of_string_is_an_option(kind):
    found = DotProductAttention(2, 8, cp_comm_type=kind("p2p"), backend=kind("sdpa"))(Q, Q, Q)
    assert torch.equal(found, DotProductAttention(2, 8)(Q, Q, Q))


def test_the_helpers_break_a_compiled_graph_cleanly():
    def function(x, offsets):
        layout = Layout.zigzag(Mask.documents(offsets), 2)
        parts = [shard(x, layout.cp_size, rank, layout=layout) * 2 for rank in range(2)]
        return unshard(parts, layout=layout), layout.indices(1)

    torch._dynamo.reset()
    arguments = Q, torch.tensor([0, 4, 16])
    found = torch.compile(function, backend="eager")(*arguments)
    torch.testing.assert_close(found, function(*arguments))


@pytest.mark.fullgraph
def test_a_mask_from_inference_mode_serves_compiled_training():
    with torch.inference_mode():
        mask = Mask.documents([0, 4, 16])
    torch._dynamo.reset()
    q, compiled = Q[:, 0].clone().requires_grad_(), torch.compile(attend, backend="aot_eager")
    found, wanted = (torch.autograd.grad(f(q, q, q, mask).sum(), q) for f in (compiled, attend))
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: Mask(torch.tensor([0, 16])), "Mask.documents"),
        (lambda: Layout("zigzag"), "Layout.zigzag"),
        (lambda: Mask.documents([0, 16], causal=None), "causal=None"),
        (lambda: attend(*[Q[:, 0]] * 3, MASK, alibi_slopes=torch.ones(0, 2)), "alibi_slopes"),
    ],
)
def test_likely_slips_are_named(call, words):
    with pytest.raises(ValueError, match=words):
        call()
