"""Agreement with the real TransformerEngine, on the same arguments."""

import inspect
import os
from unittest import mock

import pytest
import torch

from te_cp_attention import DotProductAttention
from te_cp_attention.adapters import transformer_engine
from tests.support.cases import (
    LAYOUTS,
    Case,
    assemble,
    assert_matches,
    attach,
    errors,
    expected,
    inputs_of,
    local_call,
    module_for,
    results_of,
)
from tests.support.features import FEATURES

# Where the two are meant to differ; docs/interface.md gives the reasons.
DELIBERATE = {
    "left padding": "TE counts the real tokens and takes them to be the first",
    "padded cross": "TE counts the real tokens and takes them to be the first",
    "post bias, padding": "TE counts the real tokens and takes them to be the first",
}


@pytest.fixture(autouse=True)
def te():
    if reason := transformer_engine.why_unavailable():
        pytest.skip(reason)
    return transformer_engine.attention_class()


def run(place, case, target, comm_type, use_te):
    module = module_for(case, target, *[transformer_engine.attention_class()] * use_te)
    where = (place.size, place.rank) if place else (1, 0)
    if place is not None and use_te:
        group = place.pair if comm_type == "a2a+p2p" else place.group
        module.set_context_parallel_group(
            group, list(range(place.size)), torch.cuda.Stream(), comm_type
        )
    elif place is not None:
        attach(module, case, place, comm_type)
    leaves, arguments, dout = local_call(case, target, *where, padding=0)
    if case.mask == "arbitrary":  # TE lets a row that sees nothing see everything.
        empty = ~expected(case, target)["out"].any(3)
        dout = (
            dout
            * ~(empty if case.layout == "bshd" else empty.transpose(0, 1))
            .repeat_interleave(case.dims[1], 2)
            .cuda()
        )
    try:
        if case.bias_shape == "111s":  # TE has no gradient for it.
            leaves.pop("bias").requires_grad_(False)
        # The peer stays the same, whichever of our backends is tested.
        with mock.patch.dict(os.environ, {"NVTE_FUSED_ATTN": "1"} if use_te else {}):
            return results_of(module, case, leaves, arguments, dout)
    except (AssertionError, ValueError) as error:
        if not use_te:
            raise
        return " ".join(str(error).split())[:120]


def assert_agree(ours, theirs, case, target):
    """They may be as far apart as their two errors, which naive attention bounds."""
    exact, naive, x = (
        expected(case, target),
        expected(case, target, target.dtype),
        inputs_of(case, target),
    )
    for name in theirs:
        if case.bias_shape == "111s" and name.startswith("d"):
            continue  # TE's backward is wrong for this shape; the oracle checks ours elsewhere.
        if name == "out" and case.mask == "arbitrary":
            theirs[name] *= exact[name].any(3, keepdim=True)
        if name in ("out", "dq", "dk", "dv"):  # TE may leave anything in padding.
            theirs[name].masked_fill_(~x["real_q" if name in ("out", "dq") else "real_k"].cpu(), 0)
        size = exact[name].square().mean().sqrt()
        bound = 3 * errors(naive[name], exact[name])[0] + 2 * torch.finfo(target.dtype).eps * size
        gap = errors(ours[name], theirs[name])[0]
        own = [errors(found[name], exact[name])[0].item() for found in (ours, theirs)]
        assert gap <= bound, f"{name}: apart by {gap}; against the oracle, ours and TE's are {own}"


@pytest.mark.parametrize("method", ["__init__", "forward", "set_context_parallel_group"])
def test_same_positional_parameters(te, method):
    def positional(cls):
        parameters = inspect.signature(getattr(cls, method)).parameters.values()
        return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]

    assert positional(DotProductAttention) == positional(te)


@pytest.mark.parametrize("softmax_type", ["vanilla", "off-by-one", "learnable"])
def test_state_dicts_load_both_ways(te, softmax_type):
    ours, theirs = (cls(4, 64, softmax_type=softmax_type) for cls in (DotProductAttention, te))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        (name, layout)
        for name, feature in FEATURES.items()
        for layout in LAYOUTS
        if layout in feature.layouts and name not in DELIBERATE and "contiguous" not in name
    ],
)
def test_feature_without_cp(target, name, layout):
    case = FEATURES[name].case(layout).on(target)
    theirs = run(None, case, target, None, use_te=True)
    if isinstance(theirs, str):
        pytest.skip(f"TE refuses: {theirs}")
    ours = run(None, case, target, None, use_te=False)
    assert_agree(assemble(case, [ours]), assemble(case, [theirs]), case, target)


def te_case(mask="causal", heads=(12, 12), dims=(128, 128), **options):
    return {"mask": mask, "heads": heads, "dims": dims, **options}


POST = {"bias": "post_scale_bias"}
# The configurations of TE's own context-parallel tests, at a shorter length.
CP_CASES = {
    "causal": te_case(),
    "causal, max logit": te_case(max_logit=True),
    "unmasked": te_case("no_mask"),
    "unmasked, max logit": te_case("no_mask", max_logit=True),
    "window": te_case(window=(128, 0)),
    "two-sided window": te_case("no_mask", window=(128, 128)),
    "GQA": te_case(heads=(32, 4)),
    "GQA unmasked": te_case("no_mask", heads=(12, 2)),
    "bias 1hss": te_case(heads=(12, 2), **POST),
    "bias 11ss": te_case(heads=(12, 2), bias_shape="11ss", **POST),
    "bias 111s": te_case(heads=(12, 2), bias_shape="111s", max_logit=True, **POST),
    "bias bhss": te_case("no_mask", bias_shape="bhss", **POST),
    "bias b1ss, 128/64": te_case("no_mask", dims=(128, 64), bias_shape="b1ss", **POST),
    "128/64": te_case(dims=(128, 64)),
    "192/128": te_case(dims=(192, 128)),
    "off-by-one": te_case(heads=(64, 8), dims=(64, 64), softmax="off-by-one"),
    "learnable": te_case(heads=(64, 8), dims=(64, 64), softmax="learnable"),
    "learnable window": te_case(
        heads=(64, 64), dims=(64, 64), softmax="learnable", window=(128, 0)
    ),
}


@pytest.mark.parametrize("comm_type", ["p2p", "all_gather", "a2a", "a2a+p2p"])
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        (n, layout)
        for n in CP_CASES
        for layout in ("sbhd", "thd")
        if layout != "thd" or "bias" not in n
    ],
)
def test_under_cp(ranks, target, name, layout, comm_type):
    target, size = target._replace(stretch=1), 4 if comm_type == "a2a+p2p" else 2
    queries = ((0, 301, 304), (0, 206, 208)) if layout == "thd" else ((0, 512, 512),) * 2
    case = Case(layout, queries=queries, **CP_CASES[name]).on(target)
    theirs = ranks.run(size, run, case, target, comm_type, True)
    if isinstance(theirs[0], str):
        pytest.skip(f"TE refuses: {theirs[0]}")
    theirs, ours = (
        assemble(case, theirs),
        assemble(case, ranks.run(size, run, case, target, comm_type, False)),
    )
    if (name, comm_type) == ("two-sided window", "all_gather"):
        # TE 2.21 puts this window in the wrong place, so the oracle decides.
        assert_matches(ours, case, target)
        return
    if "dsinks" in theirs:  # TE gives every rank the whole gradient, and we give each its share.
        theirs["dsinks"] /= size
    assert_agree(ours, theirs, case, target)
