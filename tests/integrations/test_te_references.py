"""After `swap_attention`, each way to the old module reaches ours, or fails by name.

TransformerEngine (TE) is a stand-in here.
"""

import copy
import pickle
from functools import partial

import pytest
import torch

from te_cp_attention import DotProductAttention
from te_cp_attention.integrations.transformer_engine import swap_attention
from tests.integrations.test_te_models import X, delegated, stand_in_model
from tests.support.other_library import wrapped
from tests.support.te_stand_in import StandInAttention, StandInLayout, installed_as_te

LAYERS = dict.fromkeys(("query_layer", "key_layer", "value_layer"), X)


@pytest.fixture
def model():
    with installed_as_te():
        yield stand_in_model()
    torch.compiler.reset()


def compiled_in_place(module):
    module.compile(backend="eager")
    return module


REFERENCES = {
    "the module": lambda module: module,
    "__call__": lambda module: module.__call__,
    "a partial": lambda module: partial(module, qkv_format="sbhd"),
    "a closure": lambda module: lambda **layers: module.forward(**layers),
    "a compiled wrapper": lambda module: torch.compile(module, backend="eager"),
    "a compiled caller": lambda module: torch.compile(lambda **x: module(**x), backend="eager"),
    "its own compile": compiled_in_place,
}


@pytest.mark.parametrize("kind", REFERENCES)
def test_a_reference_from_before_the_swap_reaches_our_attention(model, kind):
    call = REFERENCES[kind](model[0].core_attention)
    assert torch.equal(call(**LAYERS), X.flatten(2))
    swap_attention(model)
    torch.testing.assert_close(call(**LAYERS), DotProductAttention(2, 8)(X, X, X))


def test_a_swapped_module_compiles_into_one_graph(model):
    swap_attention(model)
    whole = torch.compile(model[0].core_attention, backend="eager", fullgraph=True)
    torch.testing.assert_close(whole(X, X, X), DotProductAttention(2, 8)(X, X, X))


def test_a_shared_module_stays_one_module_and_an_instance_of_both_classes(model):
    shared = model[1].core_attention = model[0].core_attention
    assert swap_attention(model) == ["0.core_attention", "1.core_attention"]
    assert model[0].core_attention is model[1].core_attention is shared
    for each in shared, copy.deepcopy(model)[0].core_attention:
        assert isinstance(each, DotProductAttention) and isinstance(each, StandInAttention)
        torch.testing.assert_close(each(X, X, X), DotProductAttention(2, 8)(X, X, X))


def test_hooks_fire_once_for_each_call_and_can_be_removed(model):
    module, outputs = model[0].core_attention, []
    hook = module.register_forward_hook(lambda _, __, out: outputs.append(out))
    swap_attention(model)
    ours = module(X, X, X)
    delegated(module)
    hook.remove()
    module(X, X, X)
    assert len(outputs) == 2 and outputs[0] is ours


def assert_refused(model, words):
    before = [(type(each), dict(vars(each)), dict(each._modules)) for each in model.modules()]
    with pytest.raises(ValueError, match=words):
        swap_attention(model)
    assert [(type(x), dict(vars(x)), dict(x._modules)) for x in model.modules()] == before


HOLDERS = {
    "a variable": lambda method: method,
    "a partial": partial,
    "a closure": lambda method: lambda: method(),
    "a compiled method": partial(torch.compile, backend="eager"),
    "a container": lambda method: {"methods": [(method,)]},
}


@pytest.mark.parametrize(
    ("method", "holder"),
    [*(("forward", holder) for holder in HOLDERS), ("set_context_parallel_group", "a variable")],
)
def test_a_bound_method_of_tes_is_refused_until_it_is_let_go(model, method, holder):
    held = [HOLDERS[holder](getattr(model[1].core_attention, method))]
    assert_refused(model, rf"bound method 1\.core_attention\.{method},")
    held.clear()
    assert len(swap_attention(model)) == 2


def test_tes_own_function_fails_by_name_on_a_swapped_module(model):
    call = partial(StandInAttention.forward, model[1].core_attention)
    swap_attention(model)
    with pytest.raises(RuntimeError, match=r"own forward was called on '1\.core_attention'"):
        call(**LAYERS)


@pytest.mark.parametrize("where", ["class", "module", "backend"])
def test_another_librarys_patch_is_refused(model, monkeypatch, where):
    module = model[1].core_attention
    owner = {"class": StandInAttention, "module": module, "backend": module.unfused_attention}
    monkeypatch.setattr(owner[where], "forward", wrapped(owner[where].forward))
    assert_refused(model, r"forward is patched with other_library\.ulysses")


def test_a_layer_that_replays_a_cuda_graph_is_refused(model):
    def make_graphed_forward():  # As torch's and TE's make_graphed_callables name theirs.
        return lambda: None

    model[1].forward = make_graphed_forward()
    assert_refused(model, "1 replays a CUDA graph")


def runs_a_subclass_only_in_the_same_layout(place):
    with installed_as_te():
        model = stand_in_model()
        swap_attention(model)
    ours, kept = model[0].core_attention, model[2].core_attention
    group = place.group, [0, 1], None, "p2p"
    ours.set_context_parallel_group(*group, "balanced")
    with pytest.raises(ValueError, match=r"balanced layout, but 2\.core_attention \(OwnAtt"):
        kept(**LAYERS)
    ours.set_context_parallel_group(*group, "no_load_balance")
    kept.set_context_parallel_group(*group)
    with pytest.raises(ValueError, match="contiguous layout"):
        kept(**LAYERS)
    kept.set_context_parallel_group(*group, StandInLayout.NO_LOAD_BALANCE)
    return kept(**LAYERS).shape == X.flatten(2).shape


def test_a_subclass_that_was_left_alone_must_share_the_layout(ranks):
    assert ranks.run(2, runs_a_subclass_only_in_the_same_layout) == [True] * 2


def test_a_swapped_module_can_be_pickled():
    with installed_as_te():
        model = torch.nn.Sequential(StandInAttention(X.size(-2), X.size(-1)))
        swap_attention(model)
        twin = pickle.loads(pickle.dumps(model))[0]
        assert type(twin) is type(model[0])
        torch.testing.assert_close(twin(**LAYERS), model[0](**LAYERS))
