"""Delegation to TransformerEngine (TE), and the swap inside its layers."""

from unittest.mock import patch

import pytest
import torch

from te_cp_attention import DotProductAttention
from te_cp_attention.backends.selection import record_kernels
from te_cp_attention.integrations.transformer_engine import swap_attention
from tests.support.te_stand_in import (
    StandInAttention,
    StandInFp8State,
    StandInFp8Tensor,
    StandInLayout,
    installed_as_te,
    stand_in_autocast,
)

X = torch.randn(8, 1, 2, 8, generator=torch.Generator().manual_seed(0))
TE_ONLY = {
    "inference_params": object(),
    "score_mod": print,
    "fp8_output": True,
    "bf16_backward": True,
}


@pytest.fixture
def stand_in():
    with installed_as_te():
        yield


def delegated(module, x=X, **arguments):
    """TE's module, after it has taken a call."""
    with record_kernels() as kernels, stand_in_autocast(fp8_dpa=True):
        module(x, x, x, **arguments)
    assert not kernels
    return module._delegate.module


@pytest.mark.parametrize("name", TE_ONLY)
def test_without_te_the_argument_is_refused_by_name(name):
    with installed_as_te(False), pytest.raises(NotImplementedError, match=f"{name}.*Install"):
        DotProductAttention(2, 8)(X, X, X, **{name: TE_ONLY[name]})


@pytest.mark.parametrize("name", TE_ONLY)
def test_te_gets_the_given_arguments_and_one_line_is_logged(stand_in, caplog, name):
    module, given = DotProductAttention(2, 8), {name: TE_ONLY[name], "num_splits": 2}
    for _ in range(2):
        assert torch.equal(module(X, X, X, **given), X.flatten(2))
    layers = dict.fromkeys(("query_layer", "key_layer", "value_layer"), X)
    assert module._delegate.module.calls == [layers | given] * 2
    assert len(caplog.messages) == 1 and name in caplog.messages[0]


@pytest.mark.parametrize(
    ("flags", "kind", "is_ours"),
    [
        ({}, torch.Tensor, True),
        ({"fp8_dpa": True}, torch.Tensor, False),
        ({"fp8_mha": True}, torch.Tensor, False),
        ({}, StandInFp8Tensor, False),
    ],
)
def test_only_fp8_attention_leaves_our_kernels(stand_in, flags, kind, is_ours):
    module = DotProductAttention(2, 8)
    with stand_in_autocast(**flags), record_kernels() as kernels:
        module(X, X, X.as_subclass(kind))
    assert bool(kernels) == (module._delegate.module is None) == is_ours


@pytest.mark.parametrize("kind", ["self", "cross"])
def test_te_gets_padding_only_on_the_right(stand_in, kind):
    module = DotProductAttention(2, 8, attn_mask_type="padding", attention_type=kind)
    right = (torch.arange(8) >= 5).view(1, 1, 1, 8)
    good, bad = (x if kind == "self" else (right, x) for x in (right, right.flip(-1)))
    assert delegated(module, attention_mask=good).calls[0]["attention_mask"] is good
    with pytest.raises(ValueError, match="padding before a real token"):
        delegated(module, attention_mask=bad)


def test_te_follows_the_owners_settings(stand_in):
    options = {"attention_dropout": 0.25, "window_size": (3, 0), "softcap": 9.0, "layer_number": 7}
    module = DotProductAttention(2, 8, deterministic=True, **options)
    theirs = delegated(module)
    assert {name: getattr(theirs, name) for name in options} == options
    assert theirs.training and theirs.deterministic
    module.eval().softmax_scale, module.output_quantizer_role = 0.5, "current scaling"
    theirs = delegated(module)
    assert not theirs.training and theirs.unfused_attention.softmax_scale == 0.5
    assert module.get_qkv_quantization_capabilities() == (True, False)


def test_fp8_history_crosses_checkpoints_under_the_same_keys(stand_in):
    module = DotProductAttention(2, 8, softmax_type="learnable")
    history = torch.arange(5, dtype=torch.uint8)
    module.load_state_dict({"softmax_offset": torch.ones(2), "_extra_state": history})
    assert module.state_dict()["_extra_state"] is history
    theirs = delegated(module)
    assert theirs.fp8_state is history
    theirs.fp8_state = history + 1
    assert list(module.state_dict()) == ["softmax_offset", "_extra_state"]
    assert module.state_dict()["_extra_state"] is theirs.fp8_state
    module.load_state_dict({"softmax_offset": torch.ones(2), "_extra_state": history})
    assert theirs.fp8_state is history and not list(theirs.parameters())


def test_fp8_attention_is_refused_in_tes_graph_capture(stand_in):
    capturing = patch.object(StandInFp8State, "capturing", True)
    with capturing, pytest.raises(NotImplementedError, match="make_graphed_callables"):
        delegated(DotProductAttention(2, 8))


def test_a_compiled_module_delegates_and_otherwise_stays_one_graph(stand_in):
    module = DotProductAttention(2, 8)
    with stand_in_autocast():
        whole = torch.compile(module, backend="eager", fullgraph=True)(X, X, X)
    torch.testing.assert_close(whole, module(X, X, X))
    theirs = delegated(torch.compile(module, backend="eager"), max_seqlen_q=8)
    assert theirs.calls[0]["max_seqlen_q"] == 8
    torch.compiler.reset()


def delegates_under_cp(place):
    def bound(group, layout="dual_chunk_swap", **options):
        module = DotProductAttention(2, 8, **options)
        module.set_context_parallel_group(group, load_balancing_strategy=layout)
        theirs = delegated(module)
        assert theirs.cp_group == group and theirs.cp_global_ranks == [0, 1, 2, 3]
        assert theirs.load_balancing_strategy is StandInLayout(layout)
        return theirs.cp_comm_type

    with installed_as_te():
        assert bound(place.group) == "p2p"
        assert bound(place.group, window_size=(3, 0)) == "a2a"
        assert bound(place.group, "no_load_balance") == "all_gather"
        assert bound(place.pair) == "a2a+p2p"
        module = DotProductAttention(2, 8, softmax_type="learnable", cp_group=place.group).cpu()
        module(X, X, X, fp8_output=True).sum().backward()
        module.set_context_parallel_group(None)
        assert delegated(module).cp_group is None
    return module.softmax_offset.grad


def test_te_gets_a_concrete_cp_type_and_each_rank_a_share_of_the_sinks_gradient(ranks):
    assert sum(ranks.run(4, delegates_under_cp)).tolist() == [X.numel()] * 2


class OwnAttention(StandInAttention):
    pass


def stand_in_model(**options):
    layers = [StandInAttention(2, 8, **options), StandInAttention(2, 8), OwnAttention(2, 8)]
    return torch.nn.ModuleList(torch.nn.ModuleDict({"core_attention": each}) for each in layers)


def test_swap_keeps_settings_parameters_and_keys_and_names_subclasses(stand_in, caplog):
    options = {"softmax_type": "learnable", "window_size": (2, 0), "softmax_scale": 0.7}
    model = stand_in_model(**options).eval()
    original, state, sinks = model[0].core_attention, model.state_dict(), next(model.parameters())
    assert swap_attention(model) == ["0.core_attention", "1.core_attention"]
    assert "2.core_attention (OwnAttention)" in caplog.text
    assert list(model.state_dict()) == list(state) and next(model.parameters()) is sinks
    ours, expected = model[0].core_attention, DotProductAttention(2, 8, **options)
    expected.load_state_dict(ours.state_dict())
    assert torch.equal(ours(X, X, X), expected(X, X, X)) and not ours.training
    assert ours is original and type(delegated(ours)) is StandInAttention
    with pytest.raises(ValueError, match="holds no DotProductAttention"):
        swap_attention(model)


def test_swap_follows_the_config(stand_in):
    model = stand_in_model()
    assert swap_attention(model, {"enabled": False}) == []
    assert type(model[0].core_attention) is StandInAttention
    swap_attention(model, {"backend": "sdpa", "cp_comm_type": ["a2a", "all_gather"]})
    model[1].core_attention.set_context_parallel_group(None, None, None, "p2p")
    found = [
        (layer.core_attention.backend, layer.core_attention.cp_comm_type) for layer in model[:2]
    ]
    assert found == [("sdpa", "a2a"), ("sdpa", "all_gather")]


def swap_keeps_group(place):
    with installed_as_te():
        model = stand_in_model()
        model[0].core_attention.set_context_parallel_group(place.group, [0, 1], None, "p2p")
        swap_attention(model)
    return model[0].core_attention.cp_group is place.group, model[0].core_attention.cp_comm_type


def test_swap_keeps_the_cp_group_and_reads_p2p_as_auto(ranks):
    assert ranks.run(2, swap_keeps_group) == [(True, "auto")] * 2
