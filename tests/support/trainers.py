"""Stock `Trainer` and `SFTTrainer` scripts on tiny models, and all that a run of one shows."""

import os
import random
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from te_cp_attention.integrations.transformers import disable, enable

VOCABULARY, BATCH = 50, 4
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
os.environ.update(QUIET)  # before the libraries read them

SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1}
TIMES = "runtime", "per_second", "preparation_time"


@dataclass(frozen=True)
class Script:
    trainer: str = "Trainer"
    collator: str = "right"  # for Trainer: a padding side, or "flatten"
    family: str = "llama"
    model: dict = field(default_factory=dict)  # changes to its config
    args: dict = field(default_factory=dict)
    fsdp: dict = field(default_factory=dict)
    collator_args: dict = field(default_factory=dict)
    lora: dict | None = None
    metrics: bool = False
    eval_examples: int = 7  # so the last batch is short
    actions: tuple = ("train", "evaluate")
    block: dict = field(default_factory=dict)  # of cp_attention
    edit: object = None  # changes the trainer's arguments in place, and may return its class

    def with_args(self, **args):
        return replace(self, args=self.args | args)


def tokenizer(side="right"):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", eos_token="w1", padding_side=side
    )


def documents(count, seed):
    """Of unlike lengths, and with prompts that have no labels."""
    from datasets import Dataset

    draw = random.Random(seed).randrange
    texts = [[draw(2, VOCABULARY - 5) for _ in range(draw(4, 30))] for _ in range(count)]
    prompts = [draw(len(text) // 2) for text in texts]
    labels = [[-100] * n + text[n:] for n, text in zip(prompts, texts, strict=True)]
    return Dataset.from_dict({"input_ids": texts, "labels": labels})


def model_of(script):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(script.family, **SIZES | script.model)
    torch.manual_seed(0)
    # Only eager attention has softcaps and sinks, and a model without attention takes no other.
    stock = "eager" if script.family in ("gemma2", "gpt_oss", "mamba") else "sdpa"
    model = AutoModelForCausalLM.from_config(
        config, attn_implementation=stock, experts_implementation="eager"
    )
    if script.lora is None:
        return model
    from peft import LoraConfig, get_peft_model

    lora = {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False} | script.lora
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=4, **lora))


def _collator(script):
    from transformers import DataCollatorForSeq2Seq, DataCollatorWithFlattening

    if script.collator == "flatten":
        return DataCollatorWithFlattening(**script.collator_args)
    return DataCollatorForSeq2Seq(tokenizer(script.collator), **script.collator_args)


def streamed_evaluation(kind, given):
    given["eval_dataset"] = given["eval_dataset"].to_iterable_dataset()


def _labelled_logits(seen, prediction):
    logits = prediction.predictions
    if isinstance(logits, tuple):  # before a router's logits or a tower's states
        logits = next(x for x in logits if getattr(x, "ndim", 0) == 3)
    assert logits.shape[:2] == prediction.label_ids.shape
    has_label = prediction.label_ids[:, 1:] != -100
    seen["logits"] = torch.from_numpy(logits[:, :-1][has_label])
    right = logits[:, :-1].argmax(-1) == prediction.label_ids[:, 1:]
    return {"accuracy": np.mean(right[has_label])}


def whole(x):
    return (x.full_tensor() if isinstance(x, DTensor) else x).detach().cpu().clone()


def _named(model):
    for name, parameter in model.named_parameters():
        yield name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", ""), parameter


def _recorder(seen):
    from transformers import TrainerCallback

    class Recorder(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            gradients = {n: whole(p.grad) for n, p in _named(model) if p.grad is not None}
            seen.setdefault("gradients", []).append(gradients)

    return Recorder()


def build(script, folder, seen, cp_size=1, dp_size=1, device="cpu"):
    """The replicas share the batch that one process would have."""
    import transformers
    from accelerate import ParallelismConfig

    args = {"output_dir": folder, "use_cpu": device == "cpu", "bf16": False, "report_to": "none"}
    args |= {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 1.0, "max_steps": 2}
    args |= {"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    args |= {"per_device_train_batch_size": BATCH // dp_size, "gradient_checkpointing": False}
    args |= {"include_num_input_tokens_seen": "non_padding", "dataloader_pin_memory": False}
    # SFTTrainer averages over each device's batch, and Trainer over those of all devices.
    args["per_device_eval_batch_size"] = BATCH // (2 if script.trainer == "SFTTrainer" else dp_size)
    if cp_size > 1:
        parallelism = ParallelismConfig(cp_size=cp_size, dp_shard_size=dp_size)
        args |= {"parallelism_config": parallelism, "fsdp": True, "fsdp_config": dict(script.fsdp)}
    given = {
        "model": model_of(script),
        "train_dataset": documents(48, seed=1),
        "eval_dataset": documents(script.eval_examples, seed=2),
        "compute_metrics": partial(_labelled_logits, seen) if script.metrics else None,
        "callbacks": [_recorder(seen)],
    }
    if script.trainer == "Trainer":
        kind, given["data_collator"] = transformers.Trainer, _collator(script)
        given["args"] = transformers.TrainingArguments(**args | script.args)
    else:
        import trl

        kind, given["processing_class"] = getattr(trl, script.trainer), tokenizer()
        given["args"] = getattr(trl, script.trainer.replace("Trainer", "Config"))(
            **args | {"max_length": 45, "pad_to_multiple_of": None} | script.args
        )
    kind = (script.edit and script.edit(kind, given)) or kind
    if device == "cuda":
        given["args"]._n_gpu = 1  # One process would otherwise spread over all GPUs.
    trainer = kind(**given)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


@contextmanager
def process_for(script, switched, device="cpu"):
    """As under torchrun if there is a process group, and with nothing left of an earlier run."""
    from accelerate.state import AcceleratorState, GradientState

    variables = {}
    if dist.is_initialized():
        rank, size = str(dist.get_rank()), str(dist.get_world_size())
        variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        if device == "cuda":  # Ranks may share a GPU.
            variables["LOCAL_RANK"] = str(torch.cuda.current_device())
    with mock.patch.dict(os.environ, variables, OMP_NUM_THREADS="1"):
        try:
            enable(script.block | {"enabled": switched})
            with tempfile.TemporaryDirectory() as folder:
                yield folder
        finally:
            disable()
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()


def run(place, script, dp_size=1, switched=True, resume=None, device="cpu"):
    """`place` is None for one process."""
    seen, cp_size = {}, place.size // dp_size if place else 1
    with process_for(script, switched, device) as folder:
        trainer = build(script, folder, seen, cp_size, dp_size, device)
        actions = {
            "train": partial(trainer.train, resume_from_checkpoint=resume),
            "evaluate": trainer.evaluate,
            "predict": lambda: _labelled_logits(seen, trainer.predict(trainer.eval_dataset)),
        }
        for action in script.actions:
            actions[action]()
        seen["weights"] = {name: whole(x) for name, x in _named(trainer.model)}
        if "output_dir" in script.args:
            trainer.save_model()
    seen["logs"] = [
        {key: float(x) for key, x in line.items() if not key.endswith(TIMES)}
        for line in trainer.state.log_history
    ]
    return seen


def stock_run(script, device="cpu"):
    return run(None, script, switched=False, device=device)


def cases(short, long):
    """Parameters by name, of which the second lot run only with `--long`."""
    return [
        pytest.param(each, id=name, marks=[pytest.mark.long] * (name in long))
        for name, each in (short | long).items()
    ]


def failure_of(place, script, dp_size=1):
    """The error's text. A rank that raised alone would leave the others hanging."""
    try:
        run(place, script, dp_size)
    except (RuntimeError, ValueError) as error:
        return f"{type(error).__name__}: {error}"
    return "it ran"


def assert_same_run(ours, stock, without=(), atol=2e-5):
    """`without` names log entries that count padding, which depends on how batches are made up."""

    def kept(seen):
        logs = [{k: x for k, x in line.items() if k not in without} for line in seen["logs"]]
        return seen | {"logs": logs}

    assert any("eval_loss" in line for line in stock["logs"])
    assert all(stock.get("gradients", ()))
    torch.testing.assert_close(kept(ours), kept(stock), rtol=1e-4, atol=atol)
