"""One model of each kind that `make sweep` has found, and what its tiny text inputs leave out."""

from unittest.mock import patch

import pytest
import torch

from te_cp_attention.integrations.transformers import register
from te_cp_attention.integrations.transformers.documents import counted
from tests.support.hugging_face import refused, small_model
from tests.support.model_checks import LENGTHS, text_calls, wrong_results
from tests.support.model_inputs import words
from tests.support.tiny_models import VOCABULARY, tiny_model

pytestmark = pytest.mark.cpu

IDS = words(sum(LENGTHS), 0)
PACKED = torch.cat([torch.arange(length) for length in LENGTHS])[None]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4}
ONE_EXPERT = {"num_local_experts": 1, "num_experts_per_tok": 1, "intermediate_size_mlp": 8}
LLAMA4 = {"attention_chunk_size": 5, "floor_scale": 3, "attn_scale": 1.0, "no_rope_layers": [1, 0]}
KEEP_THEIR_POSITIONS = {
    "llama4_text": ONE_EXPERT | LLAMA4,  # scales queries by their index
    "ministral3": {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.5}},  # scales queries
    "gpt_bigcode": {},  # learned positions
    "stablelm": {"head_dim": 8},  # Its layers hand on no keyword arguments.
}
UNFIT = {
    "minimax": ("linear_attention", ONE_EXPERT),
    "recurrent_gemma": ("convolutions", {"lru_width": 32, "num_hidden_layers": 3}),
    "bart": ("takes no position_ids", {"decoder_layers": 1, "decoder_attention_heads": 4}),
    "pegasus": ("position", {"decoder_layers": 1, "decoder_attention_heads": 4}),
    "mamba": ("convolutions", {}),  # Its head drops position_ids.
}


def model_and_calls(family, **changes):
    model, eager = (
        small_model(family, each, vocab_size=VOCABULARY, **changes).eval()
        for each in ("te_cp", "eager")
    )
    return model, text_calls(eager)


def right_in_every_call(place, family, changes):
    model, calls = model_and_calls(family, **changes)
    for name, call in calls.items():
        assert not wrong_results(model, place.group, call), name


def refused_in_packs_and_shards(place, family, match, changes):
    model, calls = model_and_calls(family, **changes)
    for name, call in calls.items():
        if name.startswith("dense"):
            assert not wrong_results(model, place.group, call), name
        else:
            with refused(match):
                wrong_results(model, place.group, call)


@pytest.mark.parametrize("family", KEEP_THEIR_POSITIONS)
def test_positions_that_never_reach_attention_still_part_documents(ranks, family):
    ranks.run(2, right_in_every_call, family, KEEP_THEIR_POSITIONS[family])


@pytest.mark.parametrize("family", UNFIT)
def test_a_model_that_mixes_or_counts_tokens_itself_is_refused(ranks, family):
    ranks.run(2, refused_in_packs_and_shards, family, *UNFIT[family])


def test_a_decoder_that_is_shallower_than_its_encoder_runs_packs():
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 4}
    model, calls = model_and_calls("whisper", **sizes)
    assert not wrong_results(model, None, calls["packed"])


def test_a_recurrent_model_still_runs_padded_rows():
    model = small_model("minimax", vocab_size=VOCABULARY, **ONE_EXPERT)
    positions, mask = torch.tensor([[[0, 0, 0, 1], [0, 1, 0, 0]], [[0, 0, 1, 1], [1, 1, 0, 0]]])
    assert model(IDS[:, :4].expand(2, 4), mask, positions).logits.isfinite().all()


def test_an_undeclared_mixer_or_a_head_that_drops_positions_is_refused_in_packs():
    model = small_model("llama", vocab_size=VOCABULARY)
    with (
        patch.object(model, "forward", lambda input_ids, **_: model.model(input_ids)),
        refused("does not hand them on"),
    ):
        model(IDS, position_ids=PACKED)
    model.model.layers[1].self_attn.forward = lambda hidden_states, **_: (hidden_states, None)
    model(IDS)
    with refused("only 1 of its 2 layers"):
        model(IDS, position_ids=PACKED)


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_rope_that_follows_the_length_is_refused_only_where_it_would_differ(kind):
    def build(limit, implementation="te_cp"):
        rope = {"rope_type": kind, "factor": 2.0}
        if kind == "longrope":
            rope |= {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
            rope |= {"original_max_position_embeddings": limit}
        sizes = {"vocab_size": VOCABULARY, "max_position_embeddings": limit}
        return small_model("llama", implementation, rope_parameters=rope, **sizes)

    alone = [build(12, "eager")(ids).logits for ids in IDS.split(LENGTHS, 1)]
    found = build(12)(IDS, position_ids=PACKED).logits
    torch.testing.assert_close(found, torch.cat(alone, 1), atol=5e-4, rtol=1e-4)
    with refused(f"{kind} RoPE"):
        build(11)(IDS, position_ids=PACKED)


def test_a_cache_cannot_continue_or_begin_a_pack():
    model = small_model("llama", vocab_size=VOCABULARY)
    for first, second in (PACKED, [5]), (None, [0, 1]):
        cache = model(IDS, position_ids=first).past_key_values
        with refused("a cache does not keep documents apart"):
            model(IDS[:, : len(second)], position_ids=torch.tensor([second]), past_key_values=cache)


def test_keys_that_the_mask_does_not_cover_are_refused():
    """DeepSeek V4 appends compressed keys, and extends the mask only if that is a tensor."""
    from transformers import DynamicCache

    def update(self, *tensors, **_):
        return [x.repeat(1, 1, 2, 1) for x in tensors[:2]]

    with patch.object(DynamicCache, "update", update), refused("8 keys for a mask of 4"):
        small_model("llama")(torch.ones(1, 4, dtype=torch.long))


@pytest.mark.parametrize("counting_axis", [False, True])
def test_packed_pictures_with_positions_on_several_axes_match(counting_axis):
    from transformers import Qwen2VLConfig, Qwen2VLForConditionalGeneration

    register()
    text = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 32}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    text |= {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 1}
    config = Qwen2VLConfig(text_config=text, vision_config=vision, image_token_id=1)
    model, eager = (
        tiny_model(Qwen2VLForConditionalGeneration, config, each)
        for each in ({"text_config": "te_cp", "vision_config": "eager"}, "eager")
    )
    ids, grid = torch.tensor([[5, 6, 1, 1, 1, 1, 7, 8]]), torch.tensor([[1, 4, 4]])
    one = {"pixel_values": torch.randn(16, 6), "image_grid_thw": grid}
    one |= {"input_ids": ids, "mm_token_type_ids": (ids == 1).long()}
    axes = eager.model.get_rope_index(ids, one["mm_token_type_ids"], grid)[0]
    axes = torch.cat([torch.arange(8).view(1, 1, 8), axes]) if counting_axis else axes
    twice = {name: torch.cat([x, x], int(name.endswith("ids"))) for name, x in one.items()}
    found = model(**twice, position_ids=axes.repeat(1, 1, 2)).logits
    torch.testing.assert_close(found, eager(**one).logits.repeat(1, 2, 1), atol=1e-4, rtol=1e-4)
    found, expected = (each.generate(**one, max_new_tokens=3) for each in (model, eager))
    assert torch.equal(found, expected)


def test_a_picture_that_counts_from_zero_starts_no_document():
    """HunYuan-VL's axes are column, row and picture."""
    axes = torch.tensor([[0, 1, 0, 1, 0, 1, 6], [0, 1, 0, 0, 1, 1, 6], [0, 1, 0, 0, 0, 0, 6]])
    assert counted(axes[:, None].repeat(1, 1, 2)).tolist() == [[*range(7)] * 2]
