"""What the flash kernels object to, and what they report."""

import json

import pytest
import torch

from te_cp_attention import DotProductAttention
from te_cp_attention.backends import flash
from te_cp_attention.backends.hardware import Hardware
from te_cp_attention.backends.protocol import Request, Traits
from te_cp_attention.backends.selection import NoKernelError
from te_cp_attention.plan.tile import Shape
from tests.support.flash.pretend_gpu import SM90, pretend_gpu
from tests.support.flash.releases import only_installed
from tests.support.flash.stand_in_kernels import Build

FA2 = ("generated", Build(2, "2.6.3"))


def request_with(natural=True, **traits):
    shape = Shape(64, 64, causal=True, natural=natural)
    return Request(Traits(SM90, torch.bfloat16, 128, 128)._replace(**traits), shape, 2, 8, 2)


@pytest.mark.parametrize(
    ("traits", "word"),
    [
        ({"hardware": Hardware("cpu")}, "not cpu"),
        ({"hardware": Hardware("cuda", (7, 5))}, "not sm75"),
        ({"hardware": Hardware("cuda", (12, 0))}, "sm120"),
        ({"hardware": Hardware("rocm", (9, 4))}, "not built for rocm"),
        ({"hardware": Hardware("cuda", (8, 6)), "qk_dim": 256, "dropout": True}, "sm86"),
        ({"dtype": torch.float32}, "torch.float32"),
        ({"v_dim": 512}, "head size 512"),
        ({"softcap": True, "dropout": True}, "softcap with dropout"),
        ({"bias": "pre_scale_bias"}, "pre_scale_bias"),
        ({"bias": "post_scale_bias"}, "post_scale_bias"),
        ({"bias": "alibi", "natural": False}, "ALiBi"),
        ({"mask": True}, "arbitrary mask"),
        ({"max_logit": True}, "largest logit"),
        ({"dropout": True, "seed_on_device": True}, "CUDA graph"),
    ],
)
def test_what_cannot_be_carried_is_a_reason(traits, word):
    with pretend_gpu(*FA2):
        assert flash.FLASH_2.why_not(request_with(bias="alibi", dropout=True)) == []
        (reason,) = flash.FLASH_2.why_not(request_with(**traits))
    assert word in reason


def test_a_kernel_looks_for_flash_attn_only_when_asked_about_a_gpu():
    kernel = flash.FlashKernel(4)
    with only_installed():
        kernel.why_not(request_with(hardware=Hardware("cpu")))
        assert "loaded" not in vars(kernel)
        assert kernel.why_not(request_with()) == ["flash-attn-4 is not installed."]


def test_the_report_covers_every_generation():
    with pretend_gpu(*FA2):
        report = json.loads(json.dumps(flash.report()))
    assert report["flash-attn-2"]["version"] == "2.6.3"
    assert "softcap" in report["flash-attn-2"]["signatures"]["varlen_backward"]
    assert report["flash-attn-3"] == {
        "available": False,
        "reason": "flash-attn-3 is not installed.",
    }


def test_a_broken_backward_is_refused_before_the_forward_runs():
    attention = DotProductAttention(4, 16, softcap=5.0, backend="flash")
    q = torch.randn(8, 2, 4, 16, dtype=torch.float16)
    with pretend_gpu("generated", Build(2, "2.6.0")):
        assert attention(q, q, q).isfinite().all()
        with pytest.raises(NoKernelError, match="softcap out of its backward"):
            attention(q.requires_grad_(), q, q)


@pytest.mark.parametrize("revision", ["2.0.0", "2.6.3"])
def test_dropout_is_replayed_in_the_backward(revision):
    attention = DotProductAttention(4, 16, attention_dropout=0.4, backend="flash")
    torch.manual_seed(0)
    q, k, dout = torch.randn(3, 16, 1, 4, 16, dtype=torch.float16)
    v = torch.eye(16, dtype=torch.float16)[:, None, None].repeat(1, 1, 4, 1).requires_grad_()
    with pretend_gpu("generated", Build(2, revision)):
        weights = attention(q, k, v).view(16, 4, 16)  # one-hot values show them, after dropout
        weights.backward(dout[:, 0])
    assert 0.3 < (weights[8:, :, :8] == 0).float().mean() < 0.5
    expected = torch.einsum("ihj,ihd->jhd", weights.float(), dout[:, 0].float())
    torch.testing.assert_close(v.grad[:, 0].float(), expected, atol=1e-2, rtol=0)
