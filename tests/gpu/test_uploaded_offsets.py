"""The host never waits for the GPU to learn offsets that the batch had on the CPU."""

import contextlib

import pytest
import torch

from te_cp_attention import DotProductAttention
from te_cp_attention.host_values import uploaded

OFFSETS = [0, 100, 417, 511]


@contextlib.contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_even_the_first_layer_does_not_wait(target):
    options = {"qkv_format": "thd", "attn_mask_type": "padding_causal", "backend": target.backend}
    layer = DotProductAttention(4, 128, **options)
    x = torch.randn(OFFSETS[-1], 4, 128, device="cuda", dtype=target.dtype, requires_grad=True)

    def step(offsets):
        out = layer(x, x, x, cu_seqlens_q=offsets, cu_seqlens_kv=offsets)
        out.backward(out.detach())
        return out

    on_host = torch.tensor(OFFSETS, dtype=torch.int32)
    expected, unknown = step(on_host.cuda()), on_host.cuda()
    with never_waiting():
        found = step(uploaded(on_host, "cuda"))
        with pytest.raises(RuntimeError, match="synchronizing"):
            step(unknown)
    assert torch.equal(found, expected)


def test_cutting_a_pack_for_megatron_does_not_wait():
    pytest.importorskip("megatron.core")
    from te_cp_attention.integrations.megatron import shard_packed_batch
    from te_cp_attention.integrations.megatron.batches import offsets_on_host

    batch = {"tokens": torch.arange(OFFSETS[-1], device="cuda")[None]}
    with never_waiting():
        _, params = shard_packed_batch(batch, OFFSETS, 2, 1, layout="balanced")
        given = params.te_cp_pack.cu_seqlens, params.cu_seqlens_q_padded
        known = [offsets_on_host("offsets", x).tolist() for x in given]
    assert all(x.is_cuda for x in given)
    assert known == [x.tolist() for x in given] == [OFFSETS, [*OFFSETS[:-1], 512]]
