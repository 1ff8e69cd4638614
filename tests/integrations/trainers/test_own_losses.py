"""Wrappers and heads with a loss of their own train under CP as they do on one process."""

from dataclasses import replace
from functools import partial

import pytest

from tests.support.trainers import Script, assert_same_run, cases, failure_of, run, stock_run


def changed(names, kind, given):
    from peft import LoraConfig, get_peft_model

    from tests.support import own_losses

    lora = LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    for name in names:
        change = getattr(own_losses, name, None) or partial(get_peft_model, peft_config=lora)
        given["model"] = change(given["model"])


def script_with(*names, **args):
    return Script(edit=partial(changed, names), model={"use_cache": False}, args=args)


SHORT = {
    "a wrapper that logs a layer": replace(script_with("Logging"), collator="flatten"),
    "a PreTrainedModel around it": replace(script_with("Holder"), collator="flatten"),
}
LONG = {
    "a wrapper, padded": replace(script_with("Wrapper"), metrics=True),
    "a wrapper, smoothed": script_with("Wrapper", label_smoothing_factor=0.1),
    "a wrapper around LoRA": script_with("lora", "Wrapper"),
    "a subclass": script_with(
        "subclassed", gradient_checkpointing=True, gradient_accumulation_steps=2
    ),
    "LoRA around a subclass": script_with("subclassed", "lora"),
    "a subclass in TRL": replace(script_with("subclassed"), trainer="SFTTrainer", metrics=True),
    "a compiled subclass": script_with(
        "subclassed", torch_compile=True, torch_compile_backend="eager"
    ),
    "a loss_function": script_with("with_loss_function"),
}


@pytest.mark.parametrize("script", cases(SHORT, LONG))
def test_a_loss_of_its_own_is_that_of_one_process(two, script):
    stock = stock_run(script)
    for seen in two.run(2, run, script):
        assert_same_run(seen, stock)


def bypassing(kind, given):
    changed(["Wrapper"], kind, given)
    model = given["model"].language_model

    def forward(input_ids, labels, **_):
        return {"loss": model.lm_head(model.model.embed_tokens(input_ids)).mean()}

    given["model"].forward = forward


@pytest.mark.long
def test_a_wrapper_that_never_calls_the_decoder_is_refused(two):
    for failure in two.run(2, failure_of, Script(edit=bypassing)):
        assert "never called its LlamaModel" in failure


REFUSED = {
    "in its forward or in a hook": script_with("hooked"),
    "reads a tensor from inside the model": script_with("Tapping"),
    "reads the logits or hidden states of padding": script_with("ReadingPadding"),
    "handed on nothing that marks them": replace(script_with("Dropping"), collator="flatten"),
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_loss_that_would_differ_is_refused(two, words):
    for failure in two.run(2, failure_of, REFUSED[words]):
        assert words in failure


def test_a_wrapper_that_drops_a_pack_is_refused_without_cp_too():
    words = "handed on nothing that marks them"
    assert words in failure_of(None, REFUSED[words])
