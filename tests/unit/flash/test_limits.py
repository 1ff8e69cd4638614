"""Refusals, for any GPU and size, and errors for bad input."""

import pytest
import torch

from te_cp_attention.adapters import flash_attn
from te_cp_attention.adapters.flash_attn.limits import padded_head_sizes
from tests.support.flash.calls import Call, check
from tests.support.flash.stand_in_kernels import TRITON
from tests.support.flash.stand_in_modules import stand_in_adapter, stand_in_module

SM75, SM80, SM86, SM90, SM100, SM120 = (7, 5), (8, 0), (8, 6), (9, 0), (10, 0), (12, 0)


def use(capability=SM90, size=128, **fields):
    return flash_attn.Use(capability, torch.bfloat16, size, size)._replace(**fields)


# The release, a refused use, a word of the reason, and the least change that is accepted.
REFUSALS = [
    ((2, "2.8.4"), use(SM75), "sm80 or later", {"capability": SM80}),
    ((2, "2.8.4"), use(dtype=torch.float32), "torch.float32", {"dtype": torch.float16}),
    ((2, "2.7.0"), use(SM100), "stops at sm90", {"capability": SM90}),
    ((2, "2.8.4"), use(SM120, v_dim=257), "head size 257", {"v_dim": 256}),
    ((2, "2.5.4"), use(SM86, 256), "head size 256 on sm86", {"needs_grad": False}),
    ((2, "2.5.4"), use(SM86, 200), "head size 200 on sm86", {"capability": SM80}),
    ((2, "2.5.5"), use(SM86, 224), "head size 224 on sm86", {"qk_dim": 232}),
    ((2, "2.6.2"), use(SM86, 224, dropout=True), "with dropout", {"dropout": False}),
    ((2, "2.8.4"), use(SM120, 256, dropout=True), "with dropout", {"capability": SM100}),
    ((2, "2.8.4"), use(softcap=True, dropout=True), "softcap with dropout", {"dropout": False}),
    ((2, "2.6.1"), use(softcap=True), "softcap out of its backward", {"needs_grad": False}),
    ((2, "2.4.3"), use(elements=2**32), "32-bit offsets", {"elements": 2**31}),
    ((2, "2.7.3"), use(heads=32, rows=2**19), "32-bit offset", {"heads": 16}),
    ((2, "2.7.3"), use(heads=32, sequences=4096, varlen=True), "32-bit", {"sequences": 4000}),
    ((2, "2.8.4"), use(heads=32, rows=2**19, sequences=2), "32-bit offset", {"sequences": 1}),
    ((2, "2.0.4", True), use((9, 4), 160), "limit is 128", {"qk_dim": 128, "v_dim": 128}),
    ((2, "2.8.3", True), use((9, 4), softcap=True), "ignores softcap", {"softcap": False}),
    ((2, "2.8.3", TRITON), use((9, 4), elements=2**31), "32-bit offsets", {"elements": 2**30}),
    ((3, "2024.11"), use(SM80), "sm90 or later", {"capability": SM90}),
    ((3, "2024.7"), use(size=256), "limit is 128", {"needs_grad": False}),
    ((3, "2025.12.4"), use(SM100), "stops at sm90", {"capability": SM86}),
    ((3, "2025.12.4"), use(size=256, deterministic=True), "limit is 192", {"deterministic": False}),
    ((4, "43"), use(SM80), "no backward on sm80", {"needs_grad": False}),
    ((4, "43"), use(SM120, deterministic=True), "deterministic", {"capability": SM100}),
    ((4, "43"), use(SM120, 192), "limit is 128", {"capability": SM100}),
    ((4, "4"), use(varlen=True), "4.0.0b5", {"capability": SM100}),
    ((4, "8"), use(softcap=True), "4.0.0b9", {"needs_grad": False}),
    ((4, "10"), use(SM100, 160), "no kernel for head sizes 160/160", {"v_dim": 128}),
    ((4, "11"), use(SM100, 256, windowed=True), "no window", {"windowed": False}),
    ((4, "33"), use(SM100, 256, softcap=True, needs_grad=False), "softcap", {"capability": SM90}),
    ((4, "33"), use((10, 3), 256, deterministic=True), "4.0.0b34", {"needs_grad": False}),
    ((4, "34"), use(SM100, 256, windowed=True, deterministic=True), "b39", {"windowed": False}),
    ((4, "34"), use((11, 0), 256, windowed=True), "sm110", {"needs_grad": False}),
    ((4, "36"), use(SM100, 192, softcap=True), "4.0.0b39", {"v_dim": 128}),
]


@pytest.mark.parametrize(("release", "refused", "word", "change"), REFUSALS)
def test_a_limit_is_one_reason_and_no_wider_than_it_must_be(release, refused, word, change):
    adapter = stand_in_adapter(*release)
    (reason,) = adapter.why_not(refused)
    assert word in reason
    assert adapter.why_not(refused, **change) == []


def test_fa4_has_every_feature_at_head_size_256_on_sm100_from_b39():
    asked = use(SM100, 256, windowed=True, softcap=True, deterministic=True)
    assert stand_in_adapter(4, "39").why_not(asked) == []


def test_only_fa2_runs_on_rocm():
    assert "ROCm" in stand_in_adapter(4, "43", rocm=True).why_not(use())[0]


@pytest.mark.parametrize(
    ("release", "asked", "sizes"),
    [
        ((2, "2.8.4"), use(qk_dim=192), (192, 192)),
        ((3, "2024.11"), use(size=80), (128, 128)),
        ((3, "2025.4.10"), use(qk_dim=192), (192, 192)),
        ((3, "2025.12.4"), use(qk_dim=192), (192, 128)),
        ((3, "2025.12.4"), use(SM80, qk_dim=192), (192, 192)),
        ((4, "43"), use(qk_dim=192), (192, 128)),
        ((4, "43"), use(qk_dim=192, heads=4), (192, 192)),
        ((4, "43"), use(qk_dim=192, heads=4, needs_grad=False), (192, 128)),
        ((4, "43"), use(size=160), (192, 192)),
        ((4, "43"), use(size=224, needs_grad=False), (256, 256)),
        ((4, "43"), use(qk_dim=32, v_dim=80), (96, 96)),
        ((4, "43"), use(SM100, qk_dim=60), (64, 128)),
        ((4, "43"), use(SM100, qk_dim=160, v_dim=64), (192, 128)),
        ((4, "43"), use(SM100, 160), (256, 256)),
    ],
)
def test_head_sizes_are_padded_to_the_nearest_kernel(release, asked, sizes):
    adapter = stand_in_adapter(*release)
    assert padded_head_sizes(adapter.release, adapter.quirks, asked) == sizes


def test_the_error_carries_the_reasons_that_why_not_gives():
    adapter, call = stand_in_adapter(2, "2.3.0"), Call(softcap=2.0, alibi=True)
    with pytest.raises(flash_attn.Unsupported) as caught:
        check(adapter, call)
    assert caught.value.reasons == adapter.why_not(**call.use())
    assert len(caught.value.reasons) == 2


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"v": a["v"].bfloat16()}, "v is torch.bfloat16"),
        (lambda a: {"k": a["k"][:5]}, "do not fit"),
        (lambda a: {"q": a["q"][:, :3]}, "q has 3 heads"),
        (lambda a: {"q": a["q"][None]}, r"must be \[tokens, heads, dim\]"),
        (lambda a: {"max_seqlen_k": None}, "max_seqlen_k=None"),
        (lambda a: {"max_seqlen_q": -1}, "max_seqlen_q=-1"),
        (lambda a: {"cu_seqlens_q": a["cu_seqlens_q"].long()}, "cu_seqlens_q is torch.int64"),
        (lambda a: {"cu_seqlens_k": int32(0, 12)}, r"cu_seqlens_k is torch.int32 \(2,\)"),
        (lambda a: {"alibi_slopes": torch.ones(3)}, r"alibi_slopes is \(3,\)"),
        (lambda a: {"window_size": (1,)}, r"window_size=\(1,\)"),
        (lambda a: {"dropout_p": 1.0}, "dropout_p=1.0"),
        (lambda a: {"dropout_p": 0.5}, "rng_state=None"),
        (lambda a: {"lse": a["lse"].T}, r"lse is torch.float32 \(12, 4\)"),
        (lambda a: {"lse": a["lse"].half()}, "lse is torch.float16"),
        (lambda a: {"dout": a["dout"].float()}, "dout is torch.float32"),
    ],
)
def test_bad_input_is_named_before_it_reaches_a_kernel(change, message):
    call, module = Call((3, 9)), stand_in_module(2, "2.6.2")
    arguments = dict(zip(("q", "k", "v", "dout"), call.tensors(), strict=True)) | call.keywords()
    arguments |= {"out": arguments["dout"], "lse": torch.zeros(4, 12)}
    with pytest.raises(ValueError, match=message):
        flash_attn.load(module).backward(**arguments | change(arguments))
    assert not module.calls


def test_arguments_may_come_in_the_forms_that_callers_use():
    adapter, call = stand_in_adapter(2, "2.7.3"), Call((3, 9), window=(4, -1))
    q, k, v, _ = call.tensors()
    slopes = torch.tensor([0.5, 0.25, 0.125, 0.0625])
    plain = call.keywords() | {"alibi_slopes": slopes, "softmax_scale": 1.0}
    loose = plain | {"window_size": [4, None], "max_seqlen_q": torch.tensor(9), "softmax_scale": 1}
    loose |= {"cu_seqlens_k": int32(0, 0, 3, 0, 12)[::2], "alibi_slopes": slopes.half()[None]}
    expected = adapter.forward(q, k, v, **plain)[0]
    out = adapter.forward(q.requires_grad_(), k, v, **loose)[0]
    assert torch.equal(out, expected) and not out.requires_grad
