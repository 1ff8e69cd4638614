"""A head or a wrapper with a loss of its own: right in a trainer's step, and refused on shards."""

import pytest
import torch

from te_cp_attention.integrations.transformers import (
    register,
    set_context_parallel_group,
    shift_labels,
)
from te_cp_attention.integrations.transformers.trainers.calls import WholeBatchModel
from tests.integrations.test_transformers_markers import IDS, NUMBERS, RUN_ON, moved
from tests.support.hugging_face import refused, small_model
from tests.support.model_checks import picture_calls, sharded, wrong_results
from tests.support.model_inputs import illustrated, padded, voiced
from tests.support.sweeps import long
from tests.support.tiny_models import tiny_configs, tiny_model


def own_loop_refuses(place, device):
    from peft import LoraConfig, get_peft_model

    from tests.support.own_losses import Wrapper, subclassed, with_loss_function

    whole = {"input_ids": IDS, "position_ids": RUN_ON, "labels": IDS}
    whole = moved(whole | {"shift_labels": shift_labels(IDS)}, device)
    own, _ = sharded(whole, place.group, names=list(whole))
    targets = own.pop("shift_labels")
    shifted = own | {"labels": targets, "shift_labels": targets, "num_items_in_batch": 30}

    def on_shards(change):
        model = change(small_model("llama")).to(device)
        set_context_parallel_group(model, place.group)
        return model

    for change in Wrapper, subclassed:
        with refused("shifted inside each shard"):
            on_shards(change)(**own)
        with refused("computes a loss of its own"):
            on_shards(change)(**shifted)
    with refused("Subclass computes a loss of its own"):
        on_shards(subclassed)(**own | {"labels": None})
    with refused("loss_function without the parameter shift_labels"):
        on_shards(with_loss_function)(**shifted)
    with refused("shifted inside each shard"):  # The wrapper was never shown to us.
        Wrapper(on_shards(lambda model: model)).to(device)(**own)
    with refused("alora_invocation_tokens"):
        lora = LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[3])
        on_shards(lambda model: get_peft_model(model, lora))
    wrapper = on_shards(Wrapper)
    set_context_parallel_group(wrapper, None)
    assert "forward" not in vars(wrapper)


def test_a_loss_of_ones_own_is_refused_on_shards(ranks, target):
    ranks.run(2, own_loop_refuses, target.device)


def keeps_markers(place, device):
    from tests.support.own_losses import subclassed

    model = subclassed(small_model("llama")).to(device)
    for name in "seq_idx", "attention_mask":
        inputs = moved({"input_ids": IDS[:, :15], name: NUMBERS[:, :15]}, device)
        expected, whole = model(**inputs).loss, WholeBatchModel(model, place.group, None, False)
        torch.testing.assert_close(whole(**inputs).loss, expected)
        whole.release()
        assert not torch.allclose(model(inputs["input_ids"]).loss, expected)


def test_documents_hold_under_a_head_that_drops_their_markers(ranks, target):
    ranks.run(2, keeps_markers, target.device)


def tiny_pair(model_type, class_name, **changes):
    import transformers

    register()
    kind = getattr(transformers, class_name)
    config = next(tiny_configs(kind, model_type))
    config.update(changes)
    return [tiny_model(kind, config, each) for each in ("te_cp", "eager")]


def sounds_match(place, model_type, class_name):
    model, eager = tiny_pair(model_type, class_name)
    for name, call in picture_calls(eager, voiced(eager), "sounds").items():
        assert not wrong_results(model, place.group, call), name
    assert name == "trainer sounds"


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("model_type", "class_name"),
    [
        ("qwen2_audio", "Qwen2AudioForConditionalGeneration"),
        long("granite_speech", "GraniteSpeechForConditionalGeneration"),
        long("voxtral", "VoxtralForConditionalGeneration"),
    ],
)
def test_sounds_match_also_under_a_head_that_shifts_by_hand(ranks, model_type, class_name):
    ranks.run(2, sounds_match, model_type, class_name)


def pads_beside_pictures(place):
    model, eager = tiny_pair("llava", "LlavaForConditionalGeneration", image_token_index=0)
    inputs = padded(illustrated(eager)[:1]).inputs
    inputs |= {name: inputs[name][:, :-1] for name in ("input_ids", "attention_mask")}
    found = WholeBatchModel(model, place.group, None, wants_logits=True)(**inputs).logits
    torch.testing.assert_close(found, eager(**inputs).logits, atol=5e-4, rtol=1e-4)


@pytest.mark.cpu
def test_added_padding_is_never_the_token_of_a_picture(ranks):
    ranks.run(2, pads_beside_pictures)
