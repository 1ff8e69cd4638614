"""What a hook sees of the tensors that are saved for backward, as Megatron's offloading does."""

from unittest.mock import patch

import numpy as np
import pytest
import torch

from te_cp_attention import Mask, attend
from te_cp_attention.plan import strategy
from te_cp_attention.runtime import pieces


@patch.object(strategy, "WAVES", (2,))  # A wave of documents is as long as they happen to be.
def saved_shapes(place, target, layout, comm_type):
    """For each of 30 packs. The gradients are those that it has without the hook."""
    random, found = np.random.default_rng(0), []
    q = torch.randn(128, 8, target.dim, device=target.device, dtype=target.dtype)
    k = q[:, :2].clone().requires_grad_()
    options = {"group": place.group, "layout": layout, "cp_comm_type": comm_type}
    options |= {"deterministic": True, "link_gb_per_s": 1e-3}

    def offload(x):
        found[-1].add((x.shape, x.dtype))
        return x.clone()

    for _ in range(30):
        starts = 4 * np.sort(random.choice(np.arange(1, 64), 4, replace=False))
        mask = Mask.documents([0, *starts, 256])
        (plain,) = torch.autograd.grad(attend(q, k, k, mask, **options), k, q)
        found.append(set())
        with torch.autograd.graph.saved_tensors_hooks(offload, lambda x: x):
            out = attend(q, k, k, mask, **options)
        assert torch.equal(torch.autograd.grad(out, k, q)[0], plain)
    return found


@pytest.mark.parametrize(("layout", "comm_type"), [("balanced", "all_gather"), ("zigzag", "a2a")])
def test_new_packs_bring_no_new_shapes_but_powers_of_two(ranks, target, layout, comm_type):
    for by_pack in ranks.run(2, saved_shapes, target, layout, comm_type):
        changing = set.union(*by_pack) - set.intersection(*by_pack)
        sizes = [shape[0] for shape, _ in changing if len(shape) == 1 or shape[0] % 128]
        assert all(size.bit_count() == 1 for size in sizes)
    assert sizes


@pytest.mark.parametrize("rows", [1, 7, 96, 125, 127])
def test_pieces_are_views_that_overlap_little(rows):
    x = torch.randn(8, rows).T
    parts, wholes = pieces.split([x], share=128)
    assert x.numel() <= sum(map(len, parts)) <= x.numel() * 8 / 7
    (in_place,), (copied,) = (
        pieces.rejoin(each, wholes) for each in (parts, [part.clone() for part in parts])
    )
    assert in_place.data_ptr() == x.data_ptr() != copied.data_ptr()
    assert torch.equal(in_place, x) and torch.equal(copied, x) and copied.stride() == x.stride()
