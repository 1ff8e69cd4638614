"""The adapter against fp64, on the real Python layers and on every generated signature."""

import pytest
import torch

from te_cp_attention.adapters import flash_attn
from tests.support.flash.calls import LAYOUTS, Call, assert_near, check, check_merged, oracle
from tests.support.flash.releases import VERSIONS, real_layer
from tests.support.flash.signatures import REVISIONS
from tests.support.flash.stand_in_kernels import TRITON, Build
from tests.support.flash.stand_in_modules import stand_in_adapter

REAL = [Build(2, version) for version in VERSIONS]
REAL += [Build(2, "2.0.4", rocm=True), Build(2, "2.8.3", TRITON)]
GENERATED = [
    *(
        Build(generation, name)
        for generation in REVISIONS
        for name in REVISIONS[generation].split()
    ),
    *(Build(2, version, rocm=True) for version in ("2.0.4", "2.6.3", "2.8.3")),
    Build(2, "2.8.4", TRITON),
]

MASKS = [
    Call(),
    Call(causal=True, scale=0.3),
    Call(5, 12, causal=True),
    Call(12, 5, causal=True),
    Call(1, 9, causal=True),
    Call(7, window=(-1, 0)),
    Call((3, 9, 1), causal=True),
    Call((3, 9, 1), (7, 2, 4)),
    Call((3, 9, 1), (7, 2, 4), causal=True),
    Call((4, 0, 3, 0), (0, 5, 6, 0)),
    Call((4, 0, 3, 0), (0, 5, 6, 0), causal=True),
    Call((1, 0, 1), (4, 2, 3)),
    Call((6,), (9,), causal=True),
    Call((1, 3), causal=True),  # as many tokens as heads, so the LSE's shape hides its layout
]
HEAD_SIZES = [
    Call(causal=True, qk_dim=20),
    Call((3, 9), (7, 9), causal=True, qk_dim=24, v_dim=12),
    Call(qk_dim=8, v_dim=80),
]
FEATURES = {
    "window_size": [
        Call(window=(3, 2)),
        Call(5, 12, causal=True, window=(4, -1)),
        Call(window=(2, -1)),
        Call(window=(-1, 2)),
        Call(window=(0, 0)),
        Call(window=(2**31 - 1, 1)),
        Call(9, 3, window=(1, -1)),
        Call(9, 3, window=(0, 4)),
        Call((9, 2), (3, 2), window=(1, 5)),
    ],
    "alibi_slopes": [
        Call(alibi=True),
        Call(5, 12, alibi=True, causal=True),
        Call(1, 12, alibi=True, causal=True),
        Call(9, 1, alibi=True, causal=True),
        Call(alibi=True, window=(40, 0)),
        Call(9, 3, alibi=True, window=(1, -1)),
        Call((3, 9, 1), (7, 2, 4), alibi=True, causal=True),
    ],
    "softcap": [Call(softcap=1.5, causal=True), Call((3, 9), (7, 2), softcap=1.5)],
    "dropout_p": [Call(dropout=0.3), Call((8, 12), (14, 12), causal=True, dropout=0.3)],
    "deterministic": [Call(deterministic=True), Call((3, 9), deterministic=True)],
}
# The first revision of each generation with the feature in both passes.
SINCE = {
    "window_size": {2: "2.3", 3: "2024.11", 4: "3"},
    "alibi_slopes": {2: "2.4"},
    "softcap": {2: "2.6.2", 3: "2025", 4: "9"},
    "dropout_p": {2: "2.0"},
    "deterministic": {2: "2.4.1", 3: "2024.11", 4: "3"},
}
LACKING = {False: (), True: ("softcap",), TRITON: ("softcap", "window_size", "dropout_p")}


def label(source):
    kind, build = source
    platform = {False: "", True: "-rocm", TRITON: "-rocm-triton"}[build.rocm]
    return f"{kind}-fa{build.generation}-{build.revision}{platform}"


@pytest.fixture(
    scope="module",
    params=[("real", build) for build in REAL] + [("generated", build) for build in GENERATED],
    ids=label,
)
def release(request):
    kind, build = request.param
    if kind == "generated":
        yield build, stand_in_adapter(build.generation, build.revision, build.rocm)
        return
    with real_layer(build.revision, build.rocm) as module:
        adapter = flash_attn.load(module, rocm=bool(build.rocm))
        assert adapter.describe()["version"] == build.revision
        yield build, adapter


def check_unless_it_would_overrun(build, adapter, call):
    too_few_keys = any(keys < max(rows, 1) for rows, keys in zip(*call.lengths, strict=True))
    if build.first_triton and call.causal and too_few_keys:
        with pytest.raises(RuntimeError, match="more queries than keys"):
            check(adapter, call)
    else:
        check(adapter, call)


def test_masks_and_head_sizes_match(release):
    build, adapter = release
    for call in MASKS + HEAD_SIZES:
        assert adapter.why_not(**call.use()) == []
        check_unless_it_would_overrun(build, adapter, call)


def test_any_strides_match(release):
    _, adapter = release
    for relayout in LAYOUTS.values():
        check(adapter, Call(causal=True), relayout)
        check(adapter, Call((3, 9), (7, 2)), relayout)


def test_backward_takes_merged_results(release):
    check_merged(release[1], Call(5, 12, causal=True))


@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_matches_or_is_refused_by_name(release, feature):
    build, adapter = release
    since = SINCE[feature].get(build.generation)
    present = since is not None and not build.before(build.generation, since)
    for call in FEATURES[feature]:
        reasons = adapter.why_not(**call.use())
        if build.triton and call.window != (-1, -1) and feature != "window_size":
            continue
        if present and feature not in LACKING[build.rocm]:
            assert reasons == []
            check_unless_it_would_overrun(build, adapter, call)
            continue
        assert any(feature in reason for reason in reasons)
        with pytest.raises(flash_attn.Unsupported, match=feature):
            check(adapter, call)


def test_triton_gets_slopes_for_each_sequence():
    adapter, call = stand_in_adapter(2, "2.8.3", TRITON), Call((3, 9), causal=True, alibi=True)
    q, k, v, dout = call.tensors()
    results = []
    for slopes in (call.slopes()[0], call.slopes()[0].repeat(2, 1)):
        keywords = call.keywords() | {"alibi_slopes": slopes}
        out, lse, _ = adapter.forward(q, k, v, **keywords)
        results.append((out, *adapter.backward(dout, q, k, v, out, lse, **keywords)))
    assert all(map(torch.equal, *results))


def test_the_first_triton_backend_serves_the_forward_only():
    call = Call((3, 9), (7, 9), causal=True, alibi=True)
    q, k, v, dout = call.tensors()
    with real_layer("2.7.4.post1", TRITON) as module:
        adapter = flash_attn.load(module, rocm=True)
        out, lse, _ = adapter.forward(q, k, v, **call.keywords())
        with pytest.raises(flash_attn.Unsupported, match="no reliable backward"):
            adapter.backward(dout, q, k, v, out, lse, **call.keywords())
    expected = oracle(call, q, k, v, dout)
    assert_near("out", out, expected[0])
    assert_near("lse", lse, expected[1])


@pytest.mark.parametrize("revision", ["2.3.0", "2.6.3"])
def test_every_small_window_matches(revision):
    adapter = stand_in_adapter(2, revision)
    for rows, keys in ((5, 1), (5, 3), (4, 3), (3, 3), (2, 4)):
        for window in ((left, right) for left in range(-1, 5) for right in range(-1, 6)):
            check(adapter, Call(rows, keys, window=window))
