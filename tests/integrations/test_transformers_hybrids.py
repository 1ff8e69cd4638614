"""Models with convolutions and recurrences, against transformers' own on each document alone."""

import copy
import sys
from unittest.mock import patch

import pytest
import torch

from te_cp_attention import recur
from te_cp_attention.adapters.transformers import (
    CONVOLUTION,
    DELTA_RULES,
    MAMBA2_FUSED,
    MAMBA2_SCAN,
)
from te_cp_attention.integrations.transformers import register, set_context_parallel_group
from te_cp_attention.integrations.transformers.hybrids import functions
from tests.support.hugging_face import refused, small_model
from tests.support.hybrid_models import HYBRIDS, mixers_in, small_hybrid
from tests.support.model_checks import (
    LENGTHS,
    difference,
    each_alone,
    results_of,
    sharded,
    text_calls,
    wrong_results,
)
from tests.support.model_inputs import counting, packed, padded, texts, words
from tests.support.sweeps import long
from tests.support.tiny_models import tiny_configs, tiny_model

pytestmark = pytest.mark.cpu

QWEN, NEMOTRON = "qwen3_5_text", "nemotron_h"
IDS = words(sum(LENGTHS), 0)
PACKED = torch.cat([torch.arange(length) for length in LENGTHS])[None]


def families(*short):
    return [x if x in short else long(x) for x in HYBRIDS]


def model_and_calls(family, **changes):
    """In training mode, where Mamba2's mixer first asks for its fused kernel."""
    model, eager = (small_hybrid(family, x, **changes).train() for x in ("te_cp", "eager"))
    return model, text_calls(eager)


def source_of(model):
    return sys.modules[type(mixers_in(model)[0]).__module__]


def wrong_calls(place, family, changes):
    model, calls = model_and_calls(family, **changes)
    left = padded([x | {"position_ids": counting(x)} for x in texts(LENGTHS)], left=[0, 2])
    left.inputs["use_cache"] = False
    calls["left"] = calls["packed"]._replace(batch=left)
    calls["CP, contiguous"] = calls["CP, packed"]._replace(layout="contiguous")
    found = {name: wrong_results(model, place.group, call) for name, call in calls.items()}
    return {name: words for name, words in found.items() if words}


@pytest.mark.parametrize("family", families(QWEN, "mamba2"))
def test_padded_and_packed_batches_match_with_and_without_cp(ranks, family):
    assert ranks.run(2, wrong_calls, family, {}) == [{}, {}]


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        (QWEN, {"hidden_act": "gelu"}),
        ("mamba2", {"time_step_limit": (0.5, 0.9), "use_bias": True}),
    ],
)
def test_the_options_of_a_mixer_reach_its_functions(ranks, family, changes):
    assert ranks.run(2, wrong_calls, family, changes) == [{}, {}]


def with_a_lost_state(place, model_type):
    """The sweep's model, whose last six tokens start from a state that lacks the first six."""
    import transformers

    def forgetful(q, k, v, part, **options):
        return recur(q, k, v * (part.indices >= 6)[:, None, None], part, **options)

    def lossy(q, k, v, part, **options):
        is_late = (part.indices >= 18)[:, None, None]
        return torch.where(is_late, *(x(q, k, v, part, **options) for x in (forgetful, recur)))

    register()
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[model_type]]
    config = next(tiny_configs(kind, model_type))
    model, eager = (tiny_model(kind, config, x) for x in ("te_cp", "eager"))
    call = text_calls(eager)["CP"]
    with patch.object(functions, "recur", lossy):
        return wrong_results(model, place.group, call)


@pytest.mark.long
@pytest.mark.parametrize("model_type", [x for x in HYBRIDS if x != "lfm2"])
def test_the_sweep_sees_a_state_that_does_not_outlast_a_shard(ranks, model_type):
    assert all("differ" in words for words in ranks.run(2, with_a_lost_state, model_type))


def gradients_of_two_in_flight(model, group, batches):
    """Both forwards run before either backward, so a recompute follows another batch's forward."""
    set_context_parallel_group(model, group)
    model.zero_grad()
    own = [x.inputs if group is None else sharded(x.inputs, group)[0] for x in batches]
    for loss in [model(**x, use_cache=False).logits.square().sum() for x in own]:
        loss.backward()
    return [x.grad.clone() for x in model.parameters() if x.grad is not None]


def recomputes_its_own_batch(place, family, is_reentrant):
    model = small_hybrid(family).train()
    splits = LENGTHS, [2, 3, 19]
    batches = [packed([x | {"position_ids": counting(x)} for x in texts(each)]) for each in splits]
    for group in None, place.group:
        expected = gradients_of_two_in_flight(model, group, batches)
        checkpointed = copy.deepcopy(model)
        checkpointed.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        found = gradients_of_two_in_flight(checkpointed, group, batches)
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("is_reentrant", [False, long(True)])
@pytest.mark.parametrize("family", families(NEMOTRON))
def test_a_recompute_finds_its_own_microbatch(ranks, family, is_reentrant):
    ranks.run(2, recomputes_its_own_batch, family, is_reentrant)


def compiles_whole(place, family, name, is_checkpointed):
    """The second batch has other documents in the same shapes, and so must reuse the graph."""
    model, calls = model_and_calls(family, use_cache=not is_checkpointed)
    if is_checkpointed:
        model.gradient_checkpointing_enable()
    torch.compiler.reset()
    compiled, call = torch.compile(model, fullgraph=True, backend="aot_eager"), calls[name]
    assert not difference(results_of(model, place.group, call, compiled), call.expected)
    documents = [x | {"position_ids": counting(x)} for x in texts([2, 3, 4, 15])]
    alone = each_alone(small_hybrid(family, "eager"), documents)
    call = call._replace(batch=packed(documents), expected=alone)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert not difference(results_of(model, place.group, call, compiled), call.expected)


@pytest.mark.long
@pytest.mark.fullgraph
@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("name", ["packed", "CP, packed"])
@pytest.mark.parametrize("family", [QWEN, "mamba2"])
def test_a_compiled_hybrid_is_one_graph_for_any_documents(ranks, family, name, is_checkpointed):
    ranks.run(2, compiles_whole, family, name, is_checkpointed)


def compiles_in_parts(place, how):
    model, calls = model_and_calls(NEMOTRON, use_cache=False)
    torch.compiler.reset()
    if how == "each layer":
        for layer in model.model.layers:
            layer.compile(backend="aot_eager", fullgraph=True)
    else:
        mixers_in(model)[0].in_proj.register_forward_pre_hook(
            torch.compiler.disable(lambda *_: None)
        )
        model.compile(backend="aot_eager")
    for name in "packed", "CP, balanced":  # Each compiles three kinds of layers; eight are allowed.
        assert not wrong_results(model, place.group, calls[name]), name


@pytest.mark.long
@pytest.mark.fullgraph
@pytest.mark.parametrize("how", ["each layer", "a break inside a mixer"])
def test_a_hybrid_that_is_compiled_in_parts_keeps_its_batch(ranks, how):
    ranks.run(2, compiles_in_parts, how)


@pytest.mark.parametrize("family", [QWEN, "mamba2"])
def test_a_forward_that_is_called_directly_keeps_documents_apart(family):
    """PEFT calls a head's so, and in 5.17 Mamba2's then hands its decoder no marker."""
    model, eager = (small_hybrid(family, x) for x in ("te_cp", "eager"))
    numbers = (PACKED == 0).cumsum(1)
    for ours, stock in (model, eager), (model.base_model, eager.base_model):
        alone = torch.cat([stock(ids)[0] for ids in IDS.split(LENGTHS, 1)], 1)
        for marker in {"position_ids": PACKED}, {"attention_mask": numbers}, {"seq_idx": numbers}:
            found = ours.forward(IDS, **marker)[0]
            torch.testing.assert_close(found, alone, atol=2e-4, rtol=1e-4)


@pytest.mark.long
@pytest.mark.fullgraph
def test_a_compiled_adapter_keeps_the_documents_of_a_model_without_attention_apart():
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(task_type="CAUSAL_LM", target_modules=["in_proj"], init_lora_weights=False)
    model = get_peft_model(small_hybrid("mamba2", use_cache=False), lora)
    alone = torch.cat([model(ids).logits for ids in IDS.split(LENGTHS, 1)], 1)
    torch.compiler.reset()
    found = torch.compile(model, backend="aot_eager")(IDS, position_ids=PACKED).logits
    torch.testing.assert_close(found, alone, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("family", families(QWEN, "mamba2"))
def test_generation_with_a_cache_is_transformers_own(family):
    model, eager = (small_hybrid(family, x).eval() for x in ("te_cp", "eager"))
    prompts = padded(texts([7, 4]), left=[1]).inputs
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    found, expected = (x.generate(**prompts, **options).logits for x in (model, eager))
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("family", [QWEN, "mamba2"])
def test_a_default_cache_continues_a_document_and_never_a_pack(family):
    model = small_hybrid(family).eval()

    def continued(first, second):
        output = model(IDS[:, : first.size(1)], position_ids=first)
        cache = {name: x for name, x in output.items() if name != "logits"}
        return model(IDS[:, -second.size(1) :], position_ids=second, **cache).logits

    positions = torch.arange(IDS.size(1))[None]
    found = continued(positions[:, :20], positions[:, 20:])
    torch.testing.assert_close(found, model(IDS).logits[:, 20:], atol=2e-4, rtol=1e-4)
    for first, second in (PACKED, positions[:, 5:6]), (positions, PACKED):
        with refused("row of its own"):
            continued(first, second)


def test_a_model_with_another_implementation_keeps_transformers_functions():
    model, eager = (small_hybrid(QWEN, x) for x in ("te_cp", "sdpa"))
    with patch.object(functions, "recur", wraps=recur) as ours:
        eager(IDS, use_cache=False)
        assert not ours.called
        model(IDS, use_cache=False)
        assert ours.called


def stand_in_for_a_hub_kernel(model, name):
    """transformers' own function, under the name by which the mixer would find ours."""
    source = source_of(model)
    return patch.object(source, name, getattr(source, name).__wrapped__)


def refused_where_it_matters(place, family, name, what):
    model, calls = model_and_calls(family, use_cache=False)
    with stand_in_for_a_hub_kernel(model, name):
        for call in "dense", "dense, padded":
            assert not wrong_results(model, place.group, calls[call])
        for call, rows in ("packed", "packed documents"), ("CP", "shards"), ("trainer", "shards"):
            with refused(f"cannot run on {rows}: its {what} did not pass"):
                wrong_results(model, place.group, calls[call])


@pytest.mark.parametrize(
    ("family", "name", "what"),
    [
        (NEMOTRON, MAMBA2_SCAN, "recurrence"),
        long(QWEN, DELTA_RULES[0], "recurrence"),
        long("falcon_h1", CONVOLUTION, "convolution"),
        long("lfm2", CONVOLUTION, "convolution"),
    ],
)
def test_a_mixer_that_bypasses_us_is_refused_in_packs_and_shards(ranks, family, name, what):
    ranks.run(2, refused_where_it_matters, family, name, what)


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_fused_kernel_or_a_replaced_forward_is_refused_in_packs(is_compiled):
    def stand_in(hidden_states, *_, **__):
        return hidden_states[..., :32].cumsum(1)

    model = small_hybrid(NEMOTRON, use_cache=False).train()
    run = torch.compile(model, backend="aot_eager") if is_compiled else model
    for owner, name in (source_of(model), MAMBA2_FUSED), (mixers_in(model)[0], "forward"):
        torch.compiler.reset()
        with patch.object(owner, name, stand_in), refused("convolution and its recurrence"):
            run(IDS, position_ids=PACKED)


def test_a_pack_whose_masks_were_made_outside_the_model_is_refused():
    from transformers.masking_utils import create_masks_for_generate

    model = small_hybrid(QWEN)
    masks = create_masks_for_generate(model.config, model.model.embed_tokens(IDS), None, None)
    with refused("mask was made outside"):
        model(IDS, attention_mask=masks, position_ids=PACKED, use_cache=False)


def test_a_layer_with_two_halves_must_run_both_through_us():
    model = small_hybrid("falcon_h1")
    model.model.layers[1].self_attn.forward = lambda hidden_states, **_: (hidden_states, None)
    with refused("only 3 of its 4 layers"):
        model(IDS, position_ids=PACKED)


@pytest.mark.parametrize(
    ("family", "name", "option"),
    [
        (NEMOTRON, MAMBA2_SCAN, {"z": torch.ones(1)}),
        (NEMOTRON, MAMBA2_SCAN, {"return_final_states": True}),
        (QWEN, DELTA_RULES[0], {"initial_state": torch.ones(1)}),
        (QWEN, DELTA_RULES[0], {"scale": 0.5}),
        (QWEN, CONVOLUTION, {"seq_idx": torch.ones(1)}),
    ],
)
def test_an_argument_that_would_be_ignored_is_refused(family, name, option):
    model = small_hybrid(family, use_cache=False)
    source, (word,) = source_of(model), option
    ours = getattr(source, name)
    with (
        patch.object(source, name, lambda *args, **kwargs: ours(*args, **kwargs | option)),
        refused(f"the argument {word} of"),
    ):
        model(IDS)


def misuse_is_refused(place):
    from transformers import DynamicCache

    model = small_hybrid("mamba2")
    (name,) = model(IDS, use_cache=True).keys() - {"logits"}
    set_context_parallel_group(model, place.group)
    own, _ = sharded({"input_ids": IDS, "position_ids": PACKED}, place.group)
    with refused("cache .*cannot be used under context"):
        model(**own, **{name: DynamicCache(config=model.config)})
    with refused("position_ids is required"):
        model(own["input_ids"])
    with refused("positions were never gathered"):
        model.backbone.forward(own["input_ids"], use_cache=False)
    jamba = small_model("jamba", attn_layer_period=2, attn_layer_offset=1, num_experts=1)
    with refused("convolutions along the sequence"):
        set_context_parallel_group(jamba, place.group)


def test_caches_unknown_places_and_other_scans_are_refused_on_shards(ranks):
    ranks.run(2, misuse_is_refused)
