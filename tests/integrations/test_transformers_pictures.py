"""Vision-language models, on text alone and with pictures that cross the shards' edges."""

from functools import cache

import pytest
import torch

from te_cp_attention import gather
from te_cp_attention.integrations.transformers import register, set_context_parallel_group
from tests.support.hugging_face import refused
from tests.support.model_checks import (
    RIGHT,
    Call,
    each_alone,
    picture_calls,
    results_of,
    sharded,
    text_calls,
    verdicts,
    wrong_results,
)
from tests.support.model_inputs import illustrated, packed, words
from tests.support.snippets import run_snippet
from tests.support.tiny_models import tiny_configs, tiny_model

pytestmark = pytest.mark.cpu

FAMILIES = ["gemma3", "gemma4", "paligemma", "llama4", "llava", "qwen2_vl", "qwen3_vl"]
RELATIVES = [pytest.param(x, marks=pytest.mark.long) for x in ("qwen2_5_vl", "qwen3_vl_moe")]


@cache
def reference(family):
    """The eager model, and two documents with a picture each."""
    from transformers import CONFIG_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    kind = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[CONFIG_MAPPING[family]]
    eager = tiny_model(kind, next(tiny_configs(kind, family)), "eager")
    return eager, illustrated(eager)


def models(family):
    register()
    eager, documents = reference(family)
    return tiny_model(type(eager), eager.config, "te_cp"), eager, documents


def is_right_in_every_call(place, family):
    model, eager, documents = models(family)
    own, _ = sharded(documents[0], place.group)
    assert (own["input_ids"] == eager.config.image_token_id).any(), "It must cross the ranks."
    found = verdicts(model, place.group, text_calls(eager) | picture_calls(eager, documents))
    return {name: end for name, end in found.items() if end[0] != RIGHT}


@pytest.mark.parametrize("family", FAMILIES + RELATIVES)
def test_logits_and_gradients_match_with_and_without_cp(ranks, family):
    assert ranks.run(2, is_right_in_every_call, family) == [{}, {}]


def survives_checkpointing(place, family):
    model, eager, documents = models(family)
    model.train().gradient_checkpointing_enable()
    calls = picture_calls(eager, documents)
    return [wrong_results(model, place.group, calls[x]) for x in calls if x.endswith("packed")]


@pytest.mark.parametrize("family", ["gemma4", "qwen3_vl"])
def test_checkpointed_layers_keep_their_spans_and_shared_states(ranks, family):
    assert ranks.run(2, survives_checkpointing, family) == [[""]] * 2


def generates(place, family):
    model, eager, documents = models(family)
    options = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
    found, expected = (x.generate(**documents[place.rank], **options) for x in (model, eager))
    torch.testing.assert_close(found.logits, expected.logits, atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "paligemma", "llama4"])
def test_generation_after_a_picture_matches(ranks, family):
    ranks.run(2, generates, family)


def video_matches(place):
    model, eager, _ = models("qwen2_vl")
    vision, mark = eager.config.vision_config, eager.config.video_token_id
    ids = torch.cat([words(3, 0), torch.full((1, 12), mark), words(5, 1)], 1)
    width = 3 * vision.temporal_patch_size * vision.patch_size**2
    pixels = torch.randn(48, width, generator=torch.Generator().manual_seed(0))
    video = {"input_ids": ids, "mm_token_type_ids": 2 * (ids == mark).long()}
    video |= {"pixel_values_videos": pixels, "video_grid_thw": torch.tensor([[3, 4, 4]])}
    return wrong_results(
        model, place.group, Call(packed([video]), each_alone(eager, [video]), True)
    )


def test_a_video_matches_under_cp(ranks):
    assert ranks.run(2, video_matches) == ["", ""]


def takes_positions_on_three_axes(place):
    model, eager, documents = models("qwen2_vl")
    calls = picture_calls(eager, documents)
    one, pack = calls["CP pictures"], calls["CP pictures, packed"]
    axes = pack.batch.inputs["position_ids"][1:]
    first = axes[..., : one.batch.real.size(1)]
    one.batch.inputs["position_ids"], pack.batch.inputs["position_ids"] = first, axes
    assert not wrong_results(model, place.group, one)
    assert not wrong_results(model, place.group, pack._replace(layout="contiguous"))
    with refused("put an axis in front"):  # Zigzag has two ways to cut a pack.
        results_of(model, place.group, pack)
    one.batch.inputs["position_ids"] = first.roll(2, -1)
    with refused("position_ids have 3 axes"):
        results_of(model, place.group, one)


def test_positions_on_three_axes_are_shards_too(ranks):
    ranks.run(2, takes_positions_on_three_axes)


def misuse_is_refused(place):
    model, _, (whole, other) = models("gemma3")
    set_context_parallel_group(model, place.group)
    own, _ = sharded(whole, place.group)
    embeds = model.get_input_embeddings()(own["input_ids"])
    for match, changes in {
        "pixel_values.* differs": {"pixel_values": (whole, other)[place.rank]["pixel_values"]},
        r"token_type_ids has shape \(1, 5\)": {"token_type_ids": own["token_type_ids"][:, :5]},
        "cannot come with inputs_embeds": {"input_ids": None, "inputs_embeds": embeds},
    }.items():
        with refused(match):
            model(**own | changes)


def test_misuse_of_pictures_is_refused_on_every_rank(ranks):
    ranks.run(2, misuse_is_refused)


def towers_keep_their_attention(_):
    built, eager, _ = models("llava")
    switched = tiny_model(type(eager), eager.config, "eager")
    switched.set_attn_implementation("te_cp")
    configs = [x.config for x in (built, switched)]
    return [
        (x.text_config._attn_implementation, x.vision_config._attn_implementation) for x in configs
    ]


def test_a_vision_tower_keeps_its_own_attention(ranks):
    assert ranks.run(2, towers_keep_their_attention)[0] == [("te_cp", "sdpa"), ("te_cp", "eager")]


def snippet_matches(place):
    model, eager, (batch, _) = models("gemma3")
    names = {"model": model, "batch": batch, "cp_group": place.group}
    found = run_snippet("hugging-face-models.md", "PER_TOKEN", **names)["own_logits"]
    found = gather(found, place.group, seq_dim=1)
    torch.testing.assert_close(found, eager(**batch).logits, atol=5e-4, rtol=1e-4)


def test_the_documented_snippet_matches(ranks):
    ranks.run(2, snippet_matches)
