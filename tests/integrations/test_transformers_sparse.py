"""Models with sparse attention, against transformers' own on each document alone."""

import copy
import sys
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch.overrides import TorchFunctionMode

from te_cp_attention import Mask, Partition
from te_cp_attention.integrations.transformers import register, set_context_parallel_group
from te_cp_attention.integrations.transformers.objections import decoder_of, sparse_layers_of
from te_cp_attention.integrations.transformers.sparse import attention
from te_cp_attention.integrations.transformers.sparse.scores import Scores, operands_of
from te_cp_attention.integrations.transformers.trainers.batches import sharded as cut_batch
from te_cp_attention.integrations.transformers.trainers.work import work_of
from te_cp_attention.mixers.sparse.functional import Prefetched
from tests.integrations.test_transformers_hybrids import IDS, PACKED, gradients_of_two_in_flight
from tests.support import trainers
from tests.support.hugging_face import refused
from tests.support.model_checks import (
    LENGTHS,
    Call,
    difference,
    each_alone,
    results_of,
    sharded,
    text_calls,
    wrong_results,
)
from tests.support.model_inputs import counting, packed, padded, texts, words
from tests.support.newest_transformers import NewestPool
from tests.support.sweeps import long
from tests.support.tiny_models import tiny_configs, tiny_model

pytestmark = pytest.mark.cpu

GLM, V4, QWEN, MISTRAL = "glm_moe_dsa", "deepseek_v4", "qwen4_moe_text", "mistral_large4"
LATENT = "deepseek_v32", GLM, "hy_v4", MISTRAL, "dots3_note_text", "axk2", "glm5_next"
GEMMA4_SHARING = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}


def families(*short):
    return [x if x in short else long(x) for x in (*LATENT, V4, QWEN)]


def built(family, implementation="te_cp", **changes):
    """The sweep's model, which has every kind of layer."""
    import transformers as hf

    register()
    config_class = hf.CONFIG_MAPPING[family]
    kind = hf.MODEL_FOR_CAUSAL_LM_MAPPING.get(config_class, None)
    kind = kind or hf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[config_class]
    config = next(tiny_configs(kind, family))
    config.get_text_config().update(changes)
    return tiny_model(kind, config, implementation)


def both(family, **changes):
    return [built(family, x, **changes) for x in ("te_cp", "eager")]


def pack_of(lengths):
    return packed([x | {"position_ids": counting(x)} for x in texts(lengths)])


def wrong_calls(place, family, changes):
    model, eager = both(family, **changes)
    calls = text_calls(eager)
    left = padded([x | {"position_ids": counting(x)} for x in texts(LENGTHS)], left=[0, 2])
    calls["left"] = calls["packed"]._replace(batch=left)
    left.inputs["use_cache"] = False
    calls["CP, contiguous"] = calls["CP, packed"]._replace(layout="contiguous")
    documents = [{"input_ids": words(12, seed)} for seed in (1, 2)]
    rows = padded(documents)
    rows.inputs.pop("attention_mask")
    rows.inputs["position_ids"] = torch.arange(12)[None]  # so that they run as a batch
    calls["CP, rows alike"] = Call(rows, each_alone(eager, documents), True)
    found = {name: wrong_results(model, place.group, call) for name, call in calls.items()}
    return {name: words for name, words in found.items() if words}


@pytest.mark.parametrize("family", families(GLM, V4))
def test_padded_and_packed_batches_match_with_and_without_cp(newest, family):
    assert newest.run(2, wrong_calls, family, {}) == [{}, {}]


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("glm5_next", {"index_kpool_always_select_tail": False, "index_kpool": 1}),
        (
            V4,
            {
                "compress_rates": {
                    "compressed_sparse_attention": 3,
                    "heavily_compressed_attention": 128,
                }
            },
        ),
        (QWEN, {"eos_token_id": int(IDS[0, 4]), "num_key_value_heads": 2, "ngram_size": 5}),
    ],
)
def test_the_options_of_a_layer_are_followed(newest, family, changes):
    assert newest.run(2, wrong_calls, family, changes) == [{}, {}]


def with_one_more_key(place, family):
    eager = built(family, "eager")
    name = "indexer_budget" if family == QWEN else "index_topk"
    model = built(family, **{name: getattr(eager.config.get_text_config(), name) + 2})
    return wrong_results(model, place.group, text_calls(eager)["CP, packed"])


@pytest.mark.long
@pytest.mark.parametrize("family", families())
def test_the_sweep_sees_another_choice_of_keys(newest, family):
    assert all("differ" in words for words in newest.run(2, with_one_more_key, family))


class Sizes(TorchFunctionMode):
    """The shape of each tensor that transformers' own code makes."""

    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        is_models = sys._getframe(1).f_globals["__name__"].startswith("transformers.")
        if is_models and isinstance(result, torch.Tensor):
            self.shapes.add(tuple(result.shape))
        return result


def makes_no_square(place, family):
    tokens, found = 46, {}  # No width of the model is 46, or the 23 of its pooled keys.
    for name, model in zip(("ours", "stock"), both(family), strict=True):
        expanded = []
        for layer in sparse_layers_of(decoder_of(model)):
            if hasattr(layer, "kv_b_proj"):
                layer.kv_b_proj.register_forward_hook(
                    lambda _, x, __, seen=expanded: seen.append(tokens in x[0].shape)
                )
        with (
            Sizes() as sizes,
            patch.object(attention, "attend_selected", wraps=attention.attend_selected) as calls,
        ):
            model(words(tokens, 0), use_cache=False)
        squares = [x for x in sizes.shapes if tokens in x and x.count(tokens) + x.count(23) > 1]
        is_prefetched = any(isinstance(x.args[1], Prefetched) for x in calls.call_args_list)
        found[name] = bool(squares), any(expanded), is_prefetched
    assert found["ours"] == (False, False, family != QWEN)
    assert found["stock"] == (True, family in LATENT, False)


@pytest.mark.parametrize("family", families(GLM))
def test_no_square_is_built_and_the_latents_are_prefetched_and_never_expanded(newest, family):
    newest.run(2, makes_no_square, family)


def recomputes_its_own_batch(place, family, is_reentrant, changes):
    model, batches = built(family, **changes).train(), [pack_of(LENGTHS), pack_of([2, 3, 19])]
    for group in None, place.group:
        checkpointed = copy.deepcopy(model)
        checkpointed.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        found, expected = (
            gradients_of_two_in_flight(x, group, batches) for x in (checkpointed, model)
        )
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("is_reentrant", [False, long(True)])
@pytest.mark.parametrize("family", families(GLM))
def test_a_recompute_finds_its_own_microbatch(newest, family, is_reentrant):
    if is_reentrant and family == MISTRAL:
        pytest.skip("its shared latents are refused, as the next tests show")
    newest.run(2, recomputes_its_own_batch, family, is_reentrant, {})


def test_a_recompute_reads_the_latents_of_its_own_source_layer(newest):
    two_sources = {"kv_source_layers": [0, 0, 2, 2], "no_rope_layers": [1] * 4}
    newest.run(2, recomputes_its_own_batch, MISTRAL, False, two_sources)


def refuses_to_lose_shared_gradients(place, family, changes):
    model = built(family, **changes).train()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    inputs = pack_of(LENGTHS).inputs | {"use_cache": False}
    with refused("use_reentrant=True"):
        model(**inputs)
    with torch.no_grad():  # Nothing is lost here.
        assert model(**inputs).logits.isfinite().all()
    set_context_parallel_group(model, place.group)
    with refused("use_reentrant=True"):
        model(**sharded(inputs, place.group)[0])


@pytest.mark.parametrize(
    ("family", "changes"),
    [(MISTRAL, {}), ("gemma3n_text", {}), ("gemma4_text", GEMMA4_SHARING)],
)
def test_layers_that_share_keys_refuse_a_reentrant_recompute(newest, family, changes):
    newest.run(2, refuses_to_lose_shared_gradients, family, changes)


def under_autocast(place, family):
    """Every key is chosen, since rounding would change a choice."""
    model, eager = both(family, **{"indexer_budget" if family == QWEN else "index_topk": 24})
    with torch.autocast("cpu", torch.bfloat16):
        found = results_of(model, place.group, Call(pack_of(LENGTHS), None, True))
    expected = each_alone(eager, texts(LENGTHS)).logits
    assert all(x.isfinite().all() for x in found.gradients.values())
    return float((found.logits - expected).norm(dim=1).median() / expected.norm(dim=1).median())


@pytest.mark.long
@pytest.mark.parametrize("family", [GLM, V4, QWEN])
def test_autocast_only_rounds(newest, family):
    assert all(error < 0.05 for error in newest.run(2, under_autocast, family))


def with_lora(model, **options):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(1)
    targets = ["kv_b_proj", "q_b_proj", "o_proj", "wq_b"]
    config = LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **options)
    return get_peft_model(model, config).train()


def adapts_the_projection(place, options):
    model, eager = (with_lora(x, **options) for x in both(GLM))
    expected = each_alone(eager, texts(LENGTHS))
    assert all(x.any() for name, x in expected.gradients.items() if "kv_b_proj.lora" in name)
    for is_sharded in False, True:
        assert not wrong_results(model, place.group, Call(pack_of(LENGTHS), expected, is_sharded))


@pytest.mark.parametrize("options", [{}, long({"use_dora": True})])
def test_lora_on_kv_b_proj_is_folded_with_it(newest, options):
    newest.run(2, adapts_the_projection, options)


def refuses_what_is_not_linear(place):
    class StandInForAQuantizedLayer(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x.round())

    model = with_lora(built(GLM), lora_dropout=0.1)
    with refused("kv_b_proj has a dropout of 0.1"):
        model(IDS)
    model.eval()(IDS)
    with refused("kv_b_proj has a bias"):
        with_lora(built(GLM), lora_bias=True)(IDS)
    with refused("attention_dropout=0.1"):
        built(GLM, attention_dropout=0.1).train()(IDS)
    model = built(GLM)
    projection = model.model.layers[1].self_attn.kv_b_proj
    projection.weight.data = projection.weight.data.to(torch.float8_e4m3fn)
    with refused("kv_b_proj is quantized"):
        model(IDS)
    projection.__class__ = StandInForAQuantizedLayer
    with refused("kv_b_proj runs .*StandInForAQuantizedLayer"):
        model(IDS)


def test_what_cannot_be_folded_is_refused(newest):
    newest.run(2, refuses_what_is_not_linear)


def generates(place, family):
    model, eager = both(family)
    prompts = padded(texts([11, 4]), left=[1]).inputs
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    found, expected = (x.generate(**prompts, **options).logits for x in (model, eager))
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)
    for has_gradients, marks in (True, {}), (False, {"position_ids": PACKED}):
        with torch.set_grad_enabled(has_gradients), refused("row of its own"):
            model(IDS[:, :1], cache=model(IDS, **marks, use_cache=True).cache)


@pytest.mark.parametrize("family", families(V4))
def test_generation_is_transformers_own_and_an_unfilled_cache_is_refused(newest, family):
    newest.run(2, generates, family)


def called_directly(place, family):
    model, eager = both(family)
    numbers = (PACKED == 0).cumsum(1)
    for ours, stock in (model, eager), (decoder_of(model), decoder_of(eager)):
        alone = torch.cat([stock(ids)[0] for ids in IDS.split(LENGTHS, 1)], 1)
        for marker in {"position_ids": PACKED}, {"attention_mask": numbers}, {"seq_idx": numbers}:
            torch.testing.assert_close(ours.forward(IDS, **marker)[0], alone, atol=2e-4, rtol=1e-4)
    set_context_parallel_group(model, place.group)
    own, _ = sharded({"input_ids": IDS, "position_ids": PACKED}, place.group)
    with refused("positions were never gathered"):
        decoder_of(model).forward(own["input_ids"], use_cache=False)


@pytest.mark.parametrize("family", [GLM, long(V4), long(QWEN)])
def test_a_forward_that_is_called_directly_keeps_documents_apart(newest, family):
    newest.run(2, called_directly, family)


def compiles(place, family):
    model, eager = both(family, use_cache=False)
    calls = text_calls(eager)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager")
    for call in calls["dense"], calls["packed"], calls["CP, packed"]:
        assert not difference(results_of(model, place.group, call, compiled), call.expected)


@pytest.mark.long
@pytest.mark.fullgraph
@pytest.mark.parametrize("family", [GLM, V4])
def test_a_compiled_model_is_right(newest, family):
    newest.run(2, compiles, family)


def refuses_the_others(place):
    from transformers.masking_utils import create_masks_for_generate

    for family, cause in ("minimax_m3_vl_text", "blocks by their best"), ("kolibri1_1", "FP4"):
        with refused(f"sparse attention of {family} models: .*{cause}"):
            built(family)
    model = built(GLM)
    masks = create_masks_for_generate(model.config, model.model.embed_tokens(IDS), None, None)
    with refused("mask was made outside"):
        model(IDS, attention_mask=masks, position_ids=PACKED, use_cache=False)


def test_other_indexers_and_masks_from_outside_are_refused(newest):
    newest.run(2, refuses_the_others)


def test_a_release_that_lacks_the_functions_is_refused():
    from transformers import masking_utils

    if hasattr(masking_utils, "create_compression_mask"):
        pytest.skip("the installed release has them")
    with refused("sparse attention of glm_moe_dsa models: transformers 5.* lacks"):
        built(GLM)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: x.sum(dim=2),
        lambda x: x.relu(),
        lambda x: (-1.0 * torch.ones(1) * x.relu()).sum(dim=2),
        lambda x: (x * -1.0).relu().sum(dim=2),
        lambda x: (x.relu() + 1).sum(dim=2),
        lambda x: (x * torch.ones(1, 5, 3, 1)).relu().sum(dim=2),
        lambda x: x.relu().sum(dim=1),
        lambda x: x.relu().amax(dim=2),
        lambda x: torch.softmax(x, -1),
    ],
)
def test_an_indexer_that_scores_otherwise_is_refused(formula):
    products = torch.matmul(
        torch.ones(1, 5, 3, 4), Scores(torch.ones(1, 5, 4)).transpose(-1, -2).unsqueeze(1)
    )
    assert operands_of(products.relu().sum(dim=2))[2].shape == (1, 5, 3)
    with refused("cannot follow this model's indexer"):
        operands_of(formula(products))


def weighs_sparse_work(place):
    model, lengths = built(GLM, index_topk=64), [640, *[32] * 12]
    _, cut = cut_batch(pack_of(lengths).inputs, model, place.group, None)
    mask = Mask.documents(torch.tensor([0, *lengths]).cumsum(0))
    sparse, dense = (Partition(mask, place.group, top_k=x).indices.tolist() for x in (64, None))
    assert cut.partition.indices.tolist() == sparse != dense
    work = [
        (x.layers, x.heads, x.qk_dim, x.v_dim, x.most_keys) for _, x in work_of(model).attention
    ]
    assert work == [(2, 4, 16 + 8, 16, 64), (1, 1, 24 * 16 // 4, 0, None)], work


def test_the_switch_weighs_chosen_keys_and_the_indexer(newest):
    newest.run(2, weighs_sparse_work)


def _with_model(family, has_lora, kind, given):
    model = built(family, "eager")
    given["model"] = with_lora(model, task_type="CAUSAL_LM") if has_lora else model
    for name in "train_dataset", "eval_dataset":  # Padding on the left would predict a first token.
        given[name] = given[name].map(lambda x: {"labels": [-100, *x["labels"][1:]]})


def trains_alone(_, script):
    return trainers.stock_run(script.with_args(ddp_find_unused_parameters=True))


@pytest.fixture(scope="module")
def alone():
    pool = NewestPool(1, timeout=240)
    yield pool
    pool.close()


@pytest.mark.long
@pytest.mark.parametrize("collator", ["left", "flatten"])
@pytest.mark.parametrize("family", [GLM, "LoRA", V4, QWEN])
def test_a_stock_trainer_under_cp_trains_as_on_one_process(newest, alone, family, collator):
    """The reference has a row for each document, since transformers lets a pack's meet."""
    edit = partial(_with_model, GLM if family == "LoRA" else family, family == "LoRA")
    script = trainers.Script(collator=collator, edit=edit).with_args(gradient_checkpointing=True)
    (stock,) = alone.run(1, trains_alone, replace(script, collator="left"))
    for seen in newest.run(2, trainers.run, script):
        trainers.assert_same_run(seen, stock, without=["total_flos"])
