"""A stock `Trainer` script, which knows nothing of te-cp-attention. It needs no download.

python stock_trainer.py DEVICE FOLDER PRECISION...
"""

import os
import sys

import torch
from accelerate import ParallelismConfig
from torch.distributed.tensor import DTensor
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoModelForCausalLM,
    DataCollatorWithFlattening,
    LlamaConfig,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

STEPS, VOCABULARY, LONGEST = 8, 50, 157
SIZES = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.05}


def counting(count):
    """Text that can be learnt in a few steps, in documents that span several shards."""
    lengths = [LONGEST - 37 * number % 150 for number in range(count)]
    return [{"input_ids": [(n + at) % VOCABULARY for at in range(n)]} for n in lengths]


def padded(examples):
    """All batches have one width, so that few kernels are built."""
    rows = [torch.tensor(example["input_ids"]) for example in examples]
    labels = pad_sequence([*rows, torch.zeros(LONGEST)], True, padding_value=-100)[:-1]
    return {"input_ids": labels.relu(), "labels": labels, "attention_mask": (labels >= 0).long()}


class FirstGradients(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        if state.global_step == 0:
            self.by_name = {
                name: (x.grad.full_tensor() if isinstance(x, DTensor) else x.grad).cpu().clone()
                for name, x in model.named_parameters()
            }


def train(device, folder, precision, collator):
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    args = TrainingArguments(
        folder,
        parallelism_config=ParallelismConfig(cp_size=ranks) if ranks > 1 else None,
        fsdp=ranks > 1,
        use_cpu=device == "cpu",
        bf16=precision == "bf16",
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        max_steps=STEPS,
        learning_rate=2e-3,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=VOCABULARY, **SIZES))
    gradients = FirstGradients()
    trainer = Trainer(
        model, args, collator, counting(4 * STEPS), counting(7), callbacks=[gradients]
    )
    trainer.train()
    trainer.evaluate()
    losses = [line.get("loss", line.get("eval_loss")) for line in trainer.state.log_history]
    return torch.tensor([loss for loss in losses if loss is not None]), gradients.by_name


def main(device, folder, *precisions):
    collators = {"padded": padded, "flattened": DataCollatorWithFlattening()}
    results = {
        (precision, name): train(device, folder, precision, collator)
        for precision in precisions
        for name, collator in collators.items()
    }
    torch.save(results, f"{folder}/{os.environ.get('RANK', 'alone')}.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
