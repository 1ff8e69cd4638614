"""Hybrids through the switch, against one process whose mixers see each document alone."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.integrations.trainers.test_models import with_pictures
from tests.integrations.trainers.test_runs import ACCUMULATING, FLAT, PACKING, by_peft_config
from tests.support.hybrid_models import HYBRIDS, mixers_in, small_hybrid
from tests.support.trainers import SIZES, Script, assert_same_run, cases, run, stock_run


def _on_each_document(plain, batch, hidden_states, attention_mask=None, **_):
    if "position_ids" not in batch:
        return plain(hidden_states, attention_mask=attention_mask)
    starts = (batch["position_ids"][0] == 0).nonzero().flatten().tolist()
    return torch.cat([plain(x) for x in hidden_states.tensor_split(starts[1:], 1)], 1)


def _keeping_documents_apart(kind, model):
    """transformers' own attention parts them by their positions, but its mixers do not."""
    batch = {}
    for mixer in mixers_in(model):
        mixer.forward = partial(_on_each_document, mixer.forward, batch)

    def prepare(trainer, inputs):
        batch.clear()
        batch.update(inputs)
        return kind._prepare_inputs(trainer, inputs)

    return type("Reference", (kind,), {"_prepare_inputs": prepare})


def _with_hybrid(script, is_reference, kind, given):
    stock = "eager" if script.family == "mamba2" else "sdpa"
    given["model"] = small_hybrid(
        script.family, stock, **SIZES | HYBRIDS[script.family] | script.model
    )
    if script.edit:
        script.edit(kind, given)
    return _keeping_documents_apart(kind, given["model"]) if is_reference else kind


def _runnable(script, is_reference):
    edit = partial(_with_hybrid, script, is_reference)
    return replace(script, family="llama", model={}, edit=edit)


def with_lora(kind, given):
    from peft import LoraConfig, get_peft_model

    lora = {"target_modules": ["in_proj"], "init_lora_weights": False}
    given["model"] = get_peft_model(given["model"], LoraConfig(task_type="CAUSAL_LM", r=4, **lora))


QWEN = "qwen3_5_text"
COMPILED = {"torch_compile": True, "torch_compile_backend": "aot_eager"}
ROUTED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
SCRIPTS = {"packing": replace(PACKING, family=QWEN, args=PACKING.args | ACCUMULATING)}
LONG_SCRIPTS = {
    f"{family}, {name}": replace(script, family=family)
    for family in HYBRIDS
    for name, script in {"left": Script(collator="left"), "flattened": FLAT, "TRL": PACKING}.items()
    if (family, name) != ("lfm2", "left")  # On one process its biases read the padding.
} | {
    "padded": Script(family="kimi_linear", metrics=True),
    "flash arguments": replace(
        FLAT, family=QWEN, collator_args={"return_flash_attn_kwargs": True, "return_seq_idx": True}
    ),
    "experts": Script(family="qwen3_5_moe_text", model=ROUTED),
    "LoRA": replace(PACKING, family=QWEN, edit=by_peft_config),
    "LoRA without attention": replace(FLAT, family="mamba2", edit=with_lora, args=ACCUMULATING),
    "FSDP's checkpoints": replace(
        FLAT, family="nemotron_h", fsdp={"activation_checkpointing": True}
    ),
    "checked ranks": replace(FLAT, family="falcon_h1", block={"check_ranks": True}),
    "zigzag packs": replace(FLAT, family="kimi_linear", block={"layout": "zigzag"}),
    "compiled": replace(FLAT, family=QWEN, args=COMPILED),
}


@pytest.mark.parametrize("script", cases(SCRIPTS, LONG_SCRIPTS))
def test_a_hybrid_trains_as_its_documents_do_alone_with_and_without_cp(two, script):
    stock, ours = stock_run(_runnable(script, True)), _runnable(script, False)
    for seen in run(None, ours), *two.run(2, run, ours):
        assert_same_run(seen, stock)


@pytest.mark.long
@pytest.mark.parametrize("trainer", ["Trainer", "SFTTrainer"])
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_a_hybrid_with_pictures_trains_as_on_one_process(two, trainer, family):
    script = Script(trainer, edit=partial(with_pictures, family), metrics=True)
    script = script.with_args(remove_unused_columns=False, learning_rate=1e-3)
    stock = stock_run(script)
    for seen in two.run(2, run, script):
        assert_same_run(seen, stock)
