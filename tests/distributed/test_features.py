"""Every feature, in each layout where it has a meaning, under every communication type."""

from dataclasses import replace

import pytest

from te_cp_attention.adapters import cudnn
from te_cp_attention.backends import flash
from te_cp_attention.backends.selection import allowed_by
from tests.support.cases import COMM_TYPES, check_alone, check_on
from tests.support.features import FAST_KERNELS, FEATURES, UNPADDED
from tests.support.sweeps import covering

CAPPED = "softcap", "Gemma 2"  # fast only through flash-attn
LAID_OUT = [(name, layout) for name, feature in FEATURES.items() for layout in feature.layouts]


def assert_fast(kernels, name, target):
    if target.device != "cuda" or isinstance(cudnn.versions(), str):
        return
    options = FEATURES[name].options
    flashes = {kernel for kernel, found in flash.report().items() if found["available"]}
    is_fast = FEATURES[name].fast or (flashes and name in CAPPED)
    if "fused" not in allowed_by(target.backend).backends:
        is_fast = is_fast and not options.keys() & {"bias", "bias_shape", "max_logit"}
        if is_fast and flashes and target.backend != "sdpa" and "dims" not in options:
            assert kernels <= flashes
    if is_fast:
        assert kernels and kernels <= FAST_KERNELS


@pytest.mark.parametrize(
    ("name", "layout", "comm_type"), covering(LAID_OUT, ["no_cp", *COMM_TYPES], each=2)
)
def test_feature(ranks, target, name, layout, comm_type):
    case = FEATURES[name].case(layout)
    if comm_type == "no_cp":
        assert_fast(check_alone(case, target), name, target)
    else:
        assert_fast(check_on(ranks, case, target, comm_type), name, target)


BALANCED = [each for each in LAID_OUT if "shards" not in FEATURES[each[0]].options]


@pytest.mark.parametrize(("name", "layout", "comm_type"), covering(BALANCED, COMM_TYPES, each=1))
def test_feature_in_the_balanced_layout(ranks, target, name, layout, comm_type):
    case = replace(FEATURES[name].case(layout), shards="balanced")
    if layout == "thd" and case.keys is None:
        case = replace(case, queries=UNPADDED)
    assert_fast(check_on(ranks, case, target, comm_type), name, target)
