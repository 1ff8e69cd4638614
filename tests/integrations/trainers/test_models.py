"""Vision-language models and mixtures of experts, whose heads each make their loss in their way."""

from functools import partial

import pytest

from te_cp_attention.adapters.transformers import CACHES
from tests.support.model_inputs import illustrated, padded
from tests.support.sweeps import long
from tests.support.tiny_models import tiny_configs, tiny_model
from tests.support.trainers import Script, assert_same_run, run, stock_run

FAMILIES = "gemma3", "gemma4", "paligemma", "llama4", "llava", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"
SHORT = "Trainer", "qwen2_vl"
ROUTED = (
    *("qwen2_moe", "qwen3_moe", "qwen3_vl_moe", "olmoe", "gpt_oss", "ernie4_5_moe"),
    *("glm4v_moe", "minimax_m2", "flex_olmo"),
)


def _tiny(family):
    import transformers

    config = transformers.CONFIG_MAPPING[family]
    kind = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(config, None)
    kind = kind or transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config]
    return kind, next(tiny_configs(kind, family))


def _collated(documents, model, examples):
    inputs = padded([documents[each["number"] % 2] for each in examples]).inputs
    is_text = inputs["attention_mask"].bool() & (inputs["input_ids"] != model.config.image_token_id)
    return inputs | {"labels": inputs["input_ids"].masked_fill(~is_text, -100)}


def with_pictures(family, kind, given):
    given["model"] = model = tiny_model(*_tiny(family), "eager")
    # Trainer fails to gather these for the metrics, on one process too.
    model.config.keys_to_ignore_at_inference = [*CACHES, "image_outputs"]
    given["data_collator"] = partial(_collated, illustrated(model), model)
    for name in "train_dataset", "eval_dataset":
        given[name] = given[name].add_column("number", range(len(given[name])))


def with_routers(family, kind, given):
    kind, config = _tiny(family)
    config.get_text_config().output_router_logits = True
    given["model"] = tiny_model(kind, config, "eager")


@pytest.mark.parametrize(
    ("trainer", "family"),
    [
        (pytest.param if (trainer, family) == SHORT else long)(trainer, family)
        for trainer in ("Trainer", "SFTTrainer")
        for family in FAMILIES
        if (trainer, family) != ("SFTTrainer", "llama4")  # TRL 1.20 fails on it by itself.
    ],
)
def test_pictures_that_cross_shards_train_as_on_one_process(two, trainer, family):
    script = Script(trainer, edit=partial(with_pictures, family), metrics=True)
    # Larger steps amplify Gemma 4's rounding, until even sdpa's logits are 6e-3 from eager's.
    script = script.with_args(remove_unused_columns=False, learning_rate=1e-3)
    stock = stock_run(script)
    assert any("vis" in name and x.any() for name, x in stock["gradients"][0].items())
    for seen in two.run(2, run, script):
        assert_same_run(seen, stock, atol=1e-4 if family == "gemma4" else 2e-5)


def plain(family, kind, given):
    given["model"] = tiny_model(*_tiny(family), "eager")


def asking_for_routers(family, kind, given):
    plain(family, kind, given)
    collate = given["data_collator"]
    given["data_collator"] = lambda examples: {**collate(examples), "output_router_logits": True}


@pytest.mark.parametrize("family", ["jetmoe", *map(long, ROUTED)])
def test_the_router_loss_is_the_one_that_the_head_would_add(two, family):
    """In 5.17, JetMoE's and the vision-language heads follow the batch but not their config."""
    scripts = [Script(edit=partial(x, family)) for x in (with_routers, asking_for_routers)]
    for script in scripts:
        assert_same_run(two.run(2, run, script)[0], stock := stock_run(script))
    without = stock_run(Script(edit=partial(plain, family)))
    assert stock["logs"][0]["loss"] > without["logs"][0]["loss"] + 0.1
