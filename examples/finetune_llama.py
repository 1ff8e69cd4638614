"""Fine-tune a Llama-style Hugging Face model on long text, with each sequence split over the ranks.

torchrun --nproc-per-node 2 examples/finetune_llama.py --text book.txt --tokens 8192 --save tuned
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from te_cp_attention import shard
from te_cp_attention.integrations.transformers import (
    register,
    set_context_parallel_group,
    shift_labels,
)


def train_step(
    model: Any, optimizer: torch.optim.Optimizer, input_ids: Tensor, group: dist.ProcessGroup
) -> float:
    """Every rank passes the same whole `[batch, tokens]`, and gets the loss of all of it."""
    positions = torch.arange(input_ids.size(1), device=input_ids.device)[None]
    targets = shift_labels(input_ids)
    ids, positions, own_targets = (
        shard(x, group.size(), group.rank(), seq_dim=1) for x in (input_ids, positions, targets)
    )
    with torch.autocast(ids.device.type, torch.bfloat16, enabled=ids.is_cuda):
        loss = model(
            input_ids=ids,
            position_ids=positions,
            labels=own_targets,
            shift_labels=own_targets,
            num_items_in_batch=(targets != -100).sum(),
        ).loss
    loss.backward()
    # Each rank has its share of the loss and of the gradients, so they are summed, not averaged.
    total = loss.detach()
    for share in (total, *(p.grad for p in model.parameters() if p.grad is not None)):
        dist.all_reduce(share, group=group)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return total.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, required=True, help="a UTF-8 file")
    parser.add_argument("--tokens", type=int, default=8192, help="per sequence, over all ranks")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--save", type=Path, help="a folder for the result")
    options = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start it with torchrun --nproc-per-node N")
    multiple = 2 * int(os.environ["WORLD_SIZE"])
    if options.tokens < 1 or options.tokens % multiple:
        parser.error(f"--tokens {options.tokens} must be a positive multiple of {multiple}")
    if not options.text.is_file():
        parser.error(f"--text {options.text} is not a file")

    tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
    text = torch.tensor(tokenizer(options.text.read_text("utf-8"), verbose=False).input_ids)
    if len(text) < options.tokens:
        parser.error(f"--text has {len(text)} tokens. Give a longer file, or lower --tokens")
    sequences = text.unfold(0, options.tokens, options.tokens)

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    group = dist.group.WORLD
    assert group is not None

    register()
    model = AutoModelForCausalLM.from_pretrained(
        options.model, attn_implementation="te_cp", dtype=torch.float32
    )
    set_context_parallel_group(model, group)
    model.to(device).train().gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), options.learning_rate)

    for step in range(options.steps):
        input_ids = sequences[step % len(sequences), None].to(device)
        loss = train_step(model, optimizer, input_ids, group)
        if group.rank() == 0:
            print(f"step {step + 1}: loss {loss:.4f}", flush=True)
    if options.save is not None and group.rank() == 0:
        model.save_pretrained(options.save)
        tokenizer.save_pretrained(options.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
