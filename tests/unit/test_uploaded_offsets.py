"""Offsets that came from the CPU are not read back. A meta tensor raises if anything tries."""

import pytest
import torch

from te_cp_attention import Layout, Mask, shard
from te_cp_attention.host_values import known_on_host, uploaded

OFFSETS = [0, 3, 14, 16]


@pytest.fixture(autouse=True)
def no_pinning(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)  # It needs a GPU.


def upload():
    return uploaded(torch.tensor(OFFSETS, dtype=torch.int32), "meta")


def test_sharding_and_masks_use_the_values_on_the_host():
    x, how = torch.arange(16), {"cp_size": 2, "cp_rank": 1, "layout": "balanced"}
    expected = shard(x, cu_seqlens_padded=OFFSETS, **how)
    assert upload().is_meta
    assert torch.equal(shard(x, cu_seqlens_padded=upload(), **how), expected)
    assert torch.equal(Layout.balanced(Mask.documents(upload()), 2).indices(1), expected)


def test_a_loader_may_reuse_its_buffer():
    buffer = torch.tensor(OFFSETS)
    offsets = uploaded(buffer, "meta")
    buffer.zero_()
    assert known_on_host(offsets).tolist() == OFFSETS


@pytest.mark.parametrize("change", [lambda x: x.add_(1), lambda x: x[1:].zero_()])
def test_a_write_discards_the_values(change):
    offsets = upload()
    change(offsets)
    assert known_on_host(offsets) is offsets


def test_a_write_is_noticed_in_inference_mode_too():
    with torch.inference_mode():
        offsets = upload()
        assert known_on_host(offsets).tolist() == OFFSETS
        offsets.add_(1)
        assert known_on_host(offsets) is offsets
