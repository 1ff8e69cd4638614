"""Fine-tune SmolLM2 on packed text with TRL. Nothing here imports te-cp-attention.

torchrun --nproc-per-node 2 -m te_cp_attention run --config configs/trl.yaml \\
    examples/finetune_trl.py --save tuned
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
from accelerate import ParallelismConfig
from datasets import Dataset
from trl import SFTConfig, SFTTrainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="a UTF-8 file; by default Python's manual")
    parser.add_argument("--tokens", type=int, default=1024, help="per pack, over all ranks")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--save", required=True, help="a folder for the result")
    options = parser.parse_args()

    text = options.text.read_text("utf-8") if options.text else "\n\n".join(topics.values())
    paragraphs = [each for each in text.split("\n\n") if each.strip()]
    ranks, has_gpu = int(os.environ.get("WORLD_SIZE", "1")), torch.cuda.is_available()
    args = SFTConfig(
        options.save,
        parallelism_config=ParallelismConfig(cp_size=ranks) if ranks > 1 else None,
        fsdp=ranks > 1,
        packing=True,
        max_length=options.tokens,
        per_device_train_batch_size=1,
        max_steps=options.steps,
        learning_rate=1e-4,
        use_cpu=not has_gpu,
        bf16=has_gpu,
        logging_steps=1,
        save_strategy="no",
    )
    trainer = SFTTrainer(options.model, args, train_dataset=Dataset.from_dict({"text": paragraphs}))
    trainer.train()
    trainer.save_model()
    trainer.save_state()
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
