"""The adapter on the installed flash-attn. Kinds of call are few, since FA4 compiles each."""

from dataclasses import replace

import pytest
import torch

from te_cp_attention.adapters import flash_attn
from tests.support.flash.calls import LAYOUTS, Call, check, check_merged

DENSE = Call(200, 333, causal=True, qk_dim=128, dtype=torch.bfloat16, device="cuda")
PACKED = replace(DENSE, rows=(200, 1, 0, 77, 150), keys=(333, 9, 5, 0, 130))
FEATURES = {
    "window": [replace(PACKED, causal=False, window=(40, 3))],
    "softcap": [replace(DENSE, softcap=1.5)],
    "deterministic": [replace(DENSE, deterministic=True)],
    "alibi": [replace(call, alibi=True) for call in (DENSE, PACKED, replace(DENSE, rows=1))],
    # At most 128 keys, so that one-hot values reveal the mask.
    "dropout": [
        replace(DENSE, keys=128, dropout=0.3),
        replace(PACKED, rows=(90, 140), keys=(128, 60), dropout=0.3),
    ],
}


@pytest.fixture(scope="module", params=flash_attn.GENERATIONS, ids="fa{}".format)
def adapter(request):
    try:
        found = flash_attn.load_generation(request.param)
    except flash_attn.Unavailable as error:
        pytest.skip(str(error))
    skip_if_refused(found, DENSE)
    return found


def skip_if_refused(adapter, call):
    if reasons := adapter.why_not(capability=torch.cuda.get_device_capability(), **call.use()):
        pytest.skip(" ".join(reasons))


@pytest.mark.parametrize("call", [DENSE, PACKED], ids=["dense", "packed"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides_match(adapter, call, layout):
    check(adapter, call, LAYOUTS[layout])


def test_rows_that_see_nothing_match(adapter):
    check(adapter, replace(DENSE, rows=333, keys=200))


def test_padded_head_sizes_match(adapter):
    check(adapter, replace(DENSE, qk_dim=123, v_dim=125))


def test_backward_takes_merged_results(adapter):
    check_merged(adapter, DENSE)


@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_matches(adapter, feature):
    for call in FEATURES[feature]:
        skip_if_refused(adapter, call)
        check(adapter, call)


def test_the_workarounds_for_fa2_match(adapter):
    if adapter.generation != 2:
        pytest.skip("Only FA2 needs them.")
    check(adapter, replace(PACKED, rows=(1, 0, 1), keys=(300, 2, 3), causal=False))
    for window in ((20, -1), (5, 150)):
        tall = replace(DENSE, rows=300, keys=100, causal=False, window=window)
        skip_if_refused(adapter, tall)
        check(adapter, tall)


def test_a_deterministic_backward_repeats_bit_for_bit(adapter):
    call = replace(DENSE, rows=2048, keys=2048, deterministic=True)
    skip_if_refused(adapter, call)
    q, k, v, dout = call.tensors()
    saved = (dout, q, k, v, *adapter.forward(q, k, v, causal=True))
    first, *others = (adapter.backward(*saved, deterministic=True, causal=True) for _ in range(4))
    assert all(all(map(torch.equal, first, other)) for other in others)
