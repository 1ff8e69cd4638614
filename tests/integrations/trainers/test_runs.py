"""Stock scripts through the switch, against the same script on one process without it."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from te_cp_attention.integrations.transformers import shift_labels
from tests.support import trainers
from tests.support.trainers import Script, assert_same_run, cases, run, stock_run

SFT = Script("SFTTrainer")
PACKING = SFT.with_args(packing=True)
FLAT = Script(collator="flatten")
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
ROUTED = EXPERTS | {"output_router_logits": True}
NO_DROPOUT = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
ACCUMULATING = {"gradient_checkpointing": True, "gradient_accumulation_steps": 2}


def own_loss(kind, given):
    def loss(outputs, labels, num_items_in_batch):
        logits = outputs.logits[:, :-1].flatten(0, 1)
        total = torch.nn.functional.cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum")
        return total / num_items_in_batch

    given["compute_loss_func"] = loss


def by_model_init(kind, given):
    del given["model"]
    given["model_init"] = lambda: trainers.model_of(Script())


def streamed(kind, given):
    given["train_dataset"] = given["train_dataset"].to_iterable_dataset()


def with_long_prompts(kind, given):
    """In contiguous shards, the first rank then has no target."""
    last_only = given["train_dataset"].filter(lambda x: len(x["labels"]) > 22)
    given["train_dataset"] = last_only.map(
        lambda x: {"labels": [-100] * (len(x["labels"]) - 2) + x["labels"][-2:]}
    )


def by_peft_config(kind, given):
    from peft import LoraConfig

    given["peft_config"] = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)


def with_token_types(kind, given):
    for name in "train_dataset", "eval_dataset":
        given[name] = given[name].map(lambda x: {"token_type_ids": x["input_ids"][::-1]})


def with_shifted_labels_alone(kind, given):
    from transformers import DataCollatorForSeq2Seq

    def collate(examples):
        batch = dict(DataCollatorForSeq2Seq(trainers.tokenizer())(examples))
        batch["shift_labels"] = shift_labels(batch.pop("labels"))
        return batch

    given["data_collator"] = collate


def with_metrics_by_batch(kind, given):
    counts = []

    def compute(prediction, compute_result):
        counts.append((prediction.predictions[:, :-1] < prediction.label_ids[:, 1:]).sum())
        return {"below": sum(counts)} if compute_result else None

    given["compute_metrics"] = compute
    given["preprocess_logits_for_metrics"] = lambda logits, labels: logits.argmax(-1)


def with_replicated_weights(kind, given):
    from accelerate import ParallelismConfig

    if given["args"].parallelism_config is not None:
        given["args"].parallelism_config = ParallelismConfig(
            cp_size=2, dp_shard_size=2, dp_replicate_size=2
        )


def harmless_subclass(kind, given):
    return type("Logging", (kind,), {"log": lambda self, *args: kind.log(self, *args)})


SCRIPTS = {
    "padded": Script(metrics=True),
    "flattened": replace(FLAT, metrics=True, args=ACCUMULATING),
    "packing": replace(PACKING, metrics=True),
    "padding_free, LoRA": replace(SFT.with_args(padding_free=True, **ACCUMULATING), lora={}),
    "window": replace(PACKING, family="mistral", model={"sliding_window": 5}),
    "experts": Script(family="mixtral", model=ROUTED),
    "LoRA with a trained head": replace(PACKING, lora={"modules_to_save": ["lm_head"]}),
    "experts in TRL": replace(PACKING, family="mixtral", model=EXPERTS),
}
LONG_SCRIPTS = {
    "left padding": Script(collator="left", metrics=True),
    "padded in TRL": replace(SFT, metrics=True),
    "TRL's own padding": PACKING.with_args(pad_to_multiple_of=16),
    "packing, padding_free": PACKING.with_args(padding_free=True),
    "wrapped packing": PACKING.with_args(packing_strategy="wrapped"),
    "dft": PACKING.with_args(loss_type="dft"),
    "flash arguments": replace(
        FLAT, collator_args={"return_flash_attn_kwargs": True, "return_seq_idx": True}
    ),
    "positions from 2": replace(FLAT, collator_args={"position_ids_start": 2}),
    "an iterable dataset": Script(edit=streamed),
    "a rank without targets": replace(SFT, edit=with_long_prompts, block={"layout": "contiguous"}),
    "grouped by length": Script(args={"train_sampling_strategy": "group_by_length"}),
    "reentrant checkpoints": PACKING.with_args(
        gradient_checkpointing=True, gradient_checkpointing_kwargs={"use_reentrant": True}
    ),
    "selective checkpoints": PACKING.with_args(
        gradient_checkpointing=True, gradient_checkpointing_kwargs={"selective": True}
    ),
    "FSDP's checkpoints": replace(PACKING, fsdp={"activation_checkpointing": True}),
    "FSDP keeps its weights": replace(FLAT, fsdp={"reshard_after_forward": False}),
    "evaluation alone": Script(metrics=True, actions=("evaluate",)),
    "evaluation first": replace(PACKING, actions=("evaluate", "train", "evaluate")),
    "prediction": Script(actions=("train", "evaluate", "predict")),
    "zigzag packs": replace(PACKING, block={"layout": "zigzag"}),
    "contiguous packs": replace(FLAT, block={"layout": "contiguous"}),
    "balanced padding": Script(block={"layout": "balanced"}),
    "checked ranks": replace(PACKING, block={"check_ranks": True, "cp_comm_type": "a2a"}),
    "tied weights": replace(PACKING, model={"tie_word_embeddings": True}),
    "TRL's peft_config": replace(PACKING, edit=by_peft_config),
    "shifted labels alone": replace(SFT, edit=with_shifted_labels_alone),
    "an iterable evaluation": Script(edit=trainers.streamed_evaluation, metrics=True),
    "metrics by batch": Script(edit=with_metrics_by_batch, args={"batch_eval_metrics": True}),
    "loader workers": PACKING.with_args(dataloader_num_workers=1),
    "the best model at the end": PACKING.with_args(
        eval_strategy="steps",
        eval_steps=1,
        save_strategy="steps",
        save_steps=1,
        load_best_model_at_end=True,
        greater_is_better=True,
    ),
    "LoRA in Trainer": Script(lora={}, metrics=True),
    "a trained head, accumulating": replace(
        PACKING.with_args(**ACCUMULATING), lora={"modules_to_save": ["lm_head"]}, metrics=True
    ),
    "LoRA with experts": Script(family="mixtral", model=ROUTED, lora={}),
    "softcap": Script(family="gemma2", model={"sliding_window": 5, "attn_logit_softcapping": 0.5}),
    "sinks": replace(SFT, family="gpt_oss", model=EXPERTS | {"sliding_window": 5}),
    "learned positions": replace(PACKING, family="gpt2", model=NO_DROPOUT),
    "token types without pictures": Script(family="gpt2", model=NO_DROPOUT, edit=with_token_types),
    "router logits in metrics": Script(family="mixtral", model=ROUTED, metrics=True),
    "checkpointed experts": Script(family="mixtral", model=ROUTED, args=ACCUMULATING),
    "label smoothing": Script(args={"label_smoothing_factor": 0.1}),
    "label smoothing in TRL": PACKING.with_args(label_smoothing_factor=0.1),
    "a loss function": Script(edit=own_loss),
    "local averages": Script(args={"average_tokens_across_devices": False, **ACCUMULATING}),
    "model_init": Script(edit=by_model_init),
    "a subclass": replace(PACKING, edit=harmless_subclass),
    "gathered objects": Script(args={"eval_use_gather_object": True}),
    "evaluation between steps": FLAT.with_args(
        eval_strategy="steps", eval_steps=1, eval_on_start=True
    ),
    "a whole epoch": SFT.with_args(
        max_steps=-1, num_train_epochs=1, per_device_train_batch_size=23
    ),
    "compiled": FLAT.with_args(torch_compile=True, torch_compile_backend="aot_eager"),
    "compiled experts": Script(
        family="mixtral",
        model=ROUTED,
        args={"torch_compile": True, "torch_compile_backend": "eager"},
    ),
}


@pytest.mark.parametrize("script", cases(SCRIPTS, LONG_SCRIPTS))
def test_two_ranks_train_and_evaluate_as_one_process(two, script):
    stock = stock_run(script)
    for seen in two.run(2, run, script):
        assert_same_run(seen, stock)


@pytest.mark.parametrize("given", ["return_flash_attn_kwargs", "return_seq_idx"])
def test_a_pack_without_positions_is_parted_by_what_the_collator_gives_instead(two, given):
    """On one process only flash attention reads those, so the stock run has positions."""
    script = replace(FLAT, collator_args={"return_position_ids": False, given: True})
    assert_same_run(two.run(2, run, script)[0], stock_run(FLAT))


REPLICATED = {
    "padded": Script(metrics=True, args=ACCUMULATING),
    "packing": replace(PACKING, metrics=True),
}
LONG_REPLICATED = {
    f"{name}, {count} to evaluate": replace(script, eval_examples=count)
    for name, script in {"padded": Script(metrics=True), "flattened": FLAT, "TRL": SFT}.items()
    for count in (1, 5, 6, 8)
} | {
    "gathered objects": Script(metrics=True, args={"eval_use_gather_object": True}),
    "metrics by batch": Script(edit=with_metrics_by_batch, args={"batch_eval_metrics": True}),
    "a trained head": replace(SFT, lora={"modules_to_save": ["lm_head"]}),
    "prediction": Script(actions=("train", "evaluate", "predict"), eval_examples=5),
}


@pytest.mark.parametrize("script", cases(REPLICATED, LONG_REPLICATED))
def test_two_replicas_of_two_ranks_train_and_evaluate_as_one_process(four, script):
    stock = stock_run(script)
    # TRL's two means are taken over each step of all replicas.
    uneven = "total_flos", "eval_entropy", "eval_mean_token_accuracy"
    if script.args.get("packing"):
        uneven += "num_tokens", "eval_num_tokens"
    for seen in four.run(4, run, script, 2):
        assert_same_run(seen, stock, without=uneven)


@pytest.mark.long
def test_four_replicas_in_two_groups_train_and_evaluate_as_one_process(eight_ranks):
    script = Script(edit=with_replicated_weights, metrics=True, args=ACCUMULATING)
    stock = stock_run(script)
    for seen in eight_ranks.run(8, run, script, 4):
        assert_same_run(seen, stock, without=("total_flos",))


@pytest.mark.long
@pytest.mark.parametrize("name", SCRIPTS)
def test_four_ranks_train_and_evaluate_as_one_process(four, name):
    stock = stock_run(SCRIPTS[name])
    for seen in four.run(4, run, SCRIPTS[name]):
        assert_same_run(seen, stock)


@pytest.mark.parametrize("name", ["padded", "packing"])
def test_one_process_is_swapped_too_and_says_so(name, capsys):
    assert_same_run(run(None, SCRIPTS[name]), stock_run(SCRIPTS[name]))
    report = "rank 0 swapped 2 attention layers of LlamaForCausalLM in"
    assert capsys.readouterr().err.count(report) == 1


LOADS = """
import sys, torch
sys.modules["te_cp_attention"] = None
from transformers import AutoModelForCausalLM
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
assert model.config._attn_implementation == "sdpa"
torch.load(sys.argv[1] + "/training_args.bin", weights_only=False)
torch.testing.assert_close(model.state_dict(), torch.load(sys.argv[2]), rtol=0, atol=0)
"""


@pytest.mark.parametrize(
    "script", cases({"packing": PACKING}, {"padded": Script(), "LoRA": replace(PACKING, lora={})})
)
@pytest.mark.long
def test_a_resumed_run_ends_on_the_same_weights_which_load_without_us(two, script, tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4, "optim": "adamw_torch"}
    script = script.with_args(output_dir=str(tmp_path), learning_rate=0.01, **saving)
    script = replace(script, model={"attention_dropout": 0.2})
    unbroken = two.run(2, run, script)[0]
    resumed = two.run(2, run, script, 1, True, str(tmp_path / "checkpoint-2"))[0]
    assert len(resumed["gradients"]) == 2
    torch.testing.assert_close(resumed["weights"], unbroken["weights"], rtol=0, atol=0)
    if script.lora is None:
        torch.save(unbroken["weights"], tmp_path / "expected.pt")
        command = sys.executable, "-c", LOADS, tmp_path, tmp_path / "expected.pt"
        subprocess.run(command, check=True, cwd=tmp_path)
