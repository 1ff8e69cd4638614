"""The speed between ranks: measured once, and the same on all of them."""

from unittest.mock import patch

import torch
import torch.distributed as dist

from te_cp_attention import Mask, attend
from te_cp_attention.runtime import link, plans


def speeds_planned_for(place, target, options):
    group = dist.new_group(list(range(place.size)))
    q = torch.randn(128, 4, 128, device="cuda", dtype=target.dtype)
    plans.forget_plans()
    with (
        patch.object(link, "measure", wraps=link.measure) as measure,
        patch.object(plans, "plan", wraps=plans.plan) as plan,
    ):
        for cut in 64, 128:
            attend(q, q, q, Mask.documents([0, cut, 256]), group=group, layout="zigzag", **options)
    torch.cuda.synchronize()
    speeds = plan.call_args.args[1].link_gb_per_s, link.measured.get(group)
    dist.destroy_process_group(group)
    return measure.call_count, *speeds


def test_all_ranks_plan_for_one_measurement(ranks, target):
    (count, planned, measured), other = ranks.run(2, speeds_planned_for, target, {})
    assert other == (count, planned, measured) and count == 1 and planned == measured > 0


def test_a_given_speed_and_determinism_measure_nothing(ranks, target):
    for options, speed in ({"link_gb_per_s": 7}, 7), ({"deterministic": True}, 350):
        assert ranks.run(2, speeds_planned_for, target, options) == [(0, speed, None)] * 2
