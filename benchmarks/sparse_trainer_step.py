"""Steps of a stock `Trainer` on GLM-5's layers at 128k tokens: one replayed rank of CP=16.

python -m benchmarks.sparse_trainer_step [--rank 8]     (needs transformers 5.27.1 and accelerate)

The layers, their indexers and the vocabulary have their full width. Every MLP is GLM-5's dense one,
in place of its experts. A step is all that `Trainer` does for one batch, with FSDP2, recompute and
AdamW. The other ranks' data is made up, so the loss means nothing. `--cpu` runs a tiny one.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from accelerate import ParallelismConfig
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from te_cp_attention.integrations.transformers import enable
from te_cp_attention.tools.bench.link import replayed_rank
from te_cp_attention.tools.workload import K, Workload

CP_SIZE, LINK_GB_PER_S, LAYERS, TOKENS = 16, 45, 4, 128 * K
STEPS = ["warm-up"] + ["one document"] * 3 + ["web pack"] * 4
TINY = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 64, "q_lora_rank": 16}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2, "kv_lora_rank": 16, "index_topk": 16}


def packs(tokens: int, vocabulary: int) -> list[dict[str, torch.Tensor]]:
    """Each example is a whole row, and each pack is new."""
    examples = []
    for seed, name in enumerate(STEPS):
        web = Workload(name, tokens, cp_size=CP_SIZE, web=True)
        lengths = web.documents(seed) if name == "web pack" else [tokens]
        ids = torch.randint(vocabulary, (tokens,), generator=torch.Generator().manual_seed(seed))
        positions = torch.cat([torch.arange(length) for length in lengths])
        labels = ids.masked_fill(positions == 0, -100)
        examples.append({"input_ids": ids, "position_ids": positions, "labels": labels})
    return examples


class Report(TrainerCallback):
    """From the end of one step to the end of the next, so that nothing between them is left out."""

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        peak = ""
        if not args.use_cpu:
            torch.cuda.synchronize()
            peak = f"{torch.cuda.max_memory_allocated() / 2**30:6.1f} GiB at the peak"
            torch.cuda.reset_peak_memory_stats()
        ms = 1e3 * (time.perf_counter() - self.start)
        print(f"  {STEPS[state.global_step - 1]:13} {ms:8.0f} ms {peak}", flush=True)
        self.start = time.perf_counter()


@contextmanager
def one_rank(rank: int, on_cpu: bool) -> Iterator[None]:
    size = str(CP_SIZE)
    os.environ.update(RANK=str(rank), WORLD_SIZE=size, LOCAL_RANK="0", LOCAL_WORLD_SIZE=size)
    if on_cpu:
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=CP_SIZE)
        yield
    else:
        with replayed_rank(CP_SIZE, rank, LINK_GB_PER_S):
            yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rank", type=int, default=CP_SIZE // 2, choices=range(CP_SIZE))
    parser.add_argument("--cpu", action="store_true")
    given = parser.parse_args()
    sizes, tokens = (TINY, 512) if given.cpu else ({}, TOKENS)
    layers = {"num_hidden_layers": LAYERS, "mlp_layer_types": ["dense"] * LAYERS}
    config = AutoConfig.for_model("glm_moe_dsa", **layers, **sizes, max_position_embeddings=tokens)
    with torch.device("cpu" if given.cpu else "cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    print(
        f"{'CPU' if given.cpu else torch.cuda.get_device_name()}: {LAYERS} layers of GLM-5 with "
        f"dense MLPs, {tokens} tokens, rank {given.rank} of {CP_SIZE} at {LINK_GB_PER_S} GB/s"
    )
    enable({"link_gb_per_s": LINK_GB_PER_S})
    with one_rank(given.rank, given.cpu), tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder,
            parallelism_config=ParallelismConfig(cp_size=CP_SIZE),
            fsdp=True,
            use_cpu=given.cpu,
            bf16=True,
            activation_checkpointing=True,
            per_device_train_batch_size=1,
            train_sampling_strategy="sequential",
            max_steps=len(STEPS),
            save_strategy="no",
            disable_tqdm=True,
            report_to="none",
        )
        examples = packs(tokens, config.vocab_size)
        trainer = Trainer(model, args, train_dataset=examples, callbacks=[Report()])
        trainer.remove_callback(PrinterCallback)
        trainer.train()


if __name__ == "__main__":
    main()
