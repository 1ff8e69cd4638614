"""The forms that a call of a Hugging Face model takes: collated, narrowed, and compiled."""

from itertools import product
from pathlib import Path

import pytest
import torch

from te_cp_attention import shard
from te_cp_attention.integrations.transformers import set_context_parallel_group, shift_labels
from tests.integrations.test_transformers_pictures import models
from tests.support.hugging_face import refused, small_model
from tests.support.model_checks import (
    Call,
    difference,
    each_alone,
    picture_calls,
    results_of,
    sharded,
    text_calls,
    wrong_results,
)
from tests.support.model_inputs import counting, packed, texts
from tests.support.tiny_models import VOCABULARY

pytestmark = pytest.mark.cpu


def pair(family, **changes):
    sizes = {"vocab_size": VOCABULARY, **changes}
    return [small_model(family, each, **sizes).eval() for each in ("te_cp", "eager")]


def collated_packs_match(place, family, start):
    from transformers import DataCollatorWithFlattening

    model, eager = pair(family, is_decoder=True)
    documents = texts([1, 7, 1, 1, 9, 5])
    alone = each_alone(eager, [x | {"position_ids": start + counting(x)} for x in documents])
    for positions, offsets, numbers in list(product([False, True], repeat=3))[1:]:
        collate = DataCollatorWithFlattening(
            return_position_ids=positions,
            return_flash_attn_kwargs=offsets,
            return_seq_idx=numbers,
            position_ids_start=start,
        )
        inputs = collate([{"input_ids": x["input_ids"][0]} for x in documents])
        labels = inputs.pop("labels")
        batch = packed(documents)._replace(inputs=inputs)
        whole, shards = Call(batch, alone), Call(batch, alone, is_sharded=True)
        if positions:
            assert not wrong_results(model, place.group, whole)
            assert not wrong_results(model, place.group, shards)
            targets = shift_labels(inputs["input_ids"], inputs["position_ids"])
            assert torch.equal(targets[:, :-1], labels[:, 1:])
            continue
        with refused("position_ids is required"):
            results_of(model, place.group, shards)
        if family == "roberta":
            with refused("does not count documents from 0"):
                results_of(model, place.group, whole)
        else:
            assert not wrong_results(model, place.group, whole)


@pytest.mark.parametrize(("family", "start"), [("gpt2", 0), ("roberta", 2)])
def test_every_option_of_the_flattening_collator_parts_documents(ranks, family, start):
    ranks.run(2, collated_packs_match, family, start)


def keeps_the_right_logits(place, family):
    model, eager = pair("llama") if family == "llama" else models(family)[:2]
    (whole,) = (x | {"position_ids": counting(x)} for x in texts([16]))
    expected = eager(**whole).logits
    found = model(**whole, logits_to_keep=6).logits
    torch.testing.assert_close(found, expected[:, -6:], atol=5e-4, rtol=1e-4)
    set_context_parallel_group(model, place.group)
    own, _ = sharded(whole, place.group)
    expected = shard(expected, 2, place.rank, seq_dim=1)
    for kept in torch.tensor([5, 6, 7]), torch.tensor([1, 4]):
        found = model(**own, logits_to_keep=kept).logits
        torch.testing.assert_close(found, expected[:, kept], atol=5e-4, rtol=1e-4)
    with refused("logits_to_keep=6 would keep the last tokens of each shard"):
        model(**own, logits_to_keep=6)


@pytest.mark.parametrize("family", ["llama", "gemma4"])
def test_logits_to_keep_indexes_a_shard_but_does_not_count_its_last_tokens(ranks, family):
    ranks.run(2, keeps_the_right_logits, family)


def compiles_whole(place, family, name):
    """The second batch has other documents in the same shapes, and so must reuse the graph."""
    model, eager = pair(family)
    call = text_calls(eager)[name]
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert not difference(results_of(model, place.group, call, compiled), call.expected)
    if name.endswith("packed"):
        documents = [x | {"position_ids": counting(x)} for x in texts([2, 3, 4, 15])]
        call = call._replace(batch=packed(documents), expected=each_alone(eager, documents))
        with torch.compiler.set_stance("fail_on_recompile"):
            assert not difference(results_of(model, place.group, call, compiled), call.expected)


CALLS = "dense", "dense, padded", "packed", "packed, by offsets", "CP, padded", "CP, balanced"


@pytest.mark.fullgraph
@pytest.mark.parametrize(
    ("family", "name"),
    [("gemma2", "CP, packed"), *(pytest.param("llama", x, marks=pytest.mark.long) for x in CALLS)],
)
def test_a_compiled_model_is_one_graph_for_any_documents(ranks, family, name):
    ranks.run(2, compiles_whole, family, name)


def breaks_in(model, run):
    """Each break of the graph, as the file of the line that caused it."""
    from torch._dynamo.utils import graph_break_reasons

    torch.compiler.reset()
    graph_break_reasons.clear()
    result = run(torch.compile(model, backend="eager"))
    return result, [x.user_stack[-1].filename for x in graph_break_reasons if x.graph_break]


def adds_no_break(place, family, name):
    model, eager, documents = models(family)
    call = (text_calls(eager) | picture_calls(eager, documents))[name]
    found, files = breaks_in(model, lambda run: results_of(model, place.group, call, run))
    return difference(found, call.expected), {Path(x).name for x in files if "te_cp_attention" in x}


@pytest.mark.long
@pytest.mark.fullgraph
@pytest.mark.parametrize("name", ["CP, packed", "pictures", "CP pictures, packed"])
@pytest.mark.parametrize("family", ["gemma3", "gemma4", "paligemma", "llama4", "qwen3_vl"])
def test_a_compiled_vision_language_model_has_no_break_of_ours(ranks, family, name):
    """Except to cut Qwen3-VL's DeepStack features, of which a shard's count depends on the data."""
    ours = {"pictures.py"} if (family, name) == ("qwen3_vl", "CP pictures, packed") else set()
    assert ranks.run(2, adds_no_break, family, name) == [("", ours)] * 2
