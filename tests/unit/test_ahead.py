"""After `plan_ahead`, the calls of a model find the plans of a new batch already made."""

import pytest
import torch

from te_cp_attention import Mask, Partition, attend, convolve, recur
from te_cp_attention.ahead import plan_ahead
from te_cp_attention.mixers import convolution, passes, recurrent
from te_cp_attention.runtime import plans

CACHES = plans._packed_plan, convolution.plan_for, recurrent.plan_for


def plans_made(offsets, is_planned):
    """By one layer of each kind, and a second attention layer with a window."""
    part = Partition(Mask.documents(offsets))
    masks = [part.mask, Mask.documents(offsets, window_size=(3, 0))]
    if is_planned:
        plan_ahead(part, masks)
    before, x = [cache.cache_info().misses for cache in CACHES], torch.randn(offsets[-1], 2, 8)
    for mask in masks:
        attend(x, x, x, part.with_mask(mask))
    convolve(x.flatten(1), torch.ones(16, 3), part)
    recur(x, x, x, part, log_decay=-x[..., 0].abs())
    return [cache.cache_info().misses - n for cache, n in zip(CACHES, before, strict=True)]


@pytest.fixture(autouse=True)
def after_one_batch():
    plans.forget_plans()
    passes.forget_mixer_plans()
    assert plans_made([0, 7, 20], is_planned=False) == [2, 1, 1]


def test_no_call_plans_a_batch_that_was_planned_ahead():
    assert plans_made([0, 5, 11, 26], is_planned=True) == [0, 0, 0]


def test_a_mask_that_a_mixer_would_refuse_is_no_error():
    plan_ahead(Partition(Mask.documents([0, 4, 9], causal=False)))
