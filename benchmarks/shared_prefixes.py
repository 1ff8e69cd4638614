"""A step of TRL's `DPOTrainer` on one device, with and without `share_prefixes`.

python -m benchmarks.shared_prefixes       (needs trl; `--tiny` runs on a CPU)

A step is all that the trainer does between two batches: both models' forward, the recompute, the
backward, clipping and AdamW. Both runs have our attention in both models, and the same pairs, each
of which is new and has lengths of its own. Every other step has a pair without a common prompt.
"""

import argparse
import gc
import os
import random
import statistics
import tempfile
import time
from typing import Any, NamedTuple

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    LlamaConfig,
    PreTrainedTokenizerFast,
    PrinterCallback,
    TrainerCallback,
)
from trl import DPOConfig, DPOTrainer

from te_cp_attention.integrations.transformers import disable, enable
from te_cp_attention.runtime.plans import forget_plans

WORDS, WARM_UP = 1000, 4


class Job(NamedTuple):
    sizes: dict[str, int]
    prompt: int  # tokens, on average
    answer: int
    device: str


LLAMA_8B_LAYERS = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128_256}
LLAMA_8B_LAYERS |= {"num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": 12}
TINY_LAYERS = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": WORDS}
TINY_LAYERS |= {"num_attention_heads": 2, "num_hidden_layers": 2}


def pairs_for(job: Job, count: int) -> Dataset:
    draw = random.Random(0)

    def text(mean: float, spread: float) -> str:
        length = round(mean * draw.uniform(1 - spread, 1 + spread))
        return "".join(f"w{word} " for word in draw.choices(range(2, WORDS), k=length))

    def pair(prompt: int, answer: int) -> dict[str, str]:
        answers = {name: text(answer, 0.25) for name in ("chosen", "rejected")}
        return {"prompt": text(prompt, 0.1), **answers}

    kinds = (job.prompt, job.answer), (1, 4 * job.answer)
    return Dataset.from_list([pair(*kinds[number % 2]) for number in range(count)])


def tokenizer() -> Any:
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(WORDS)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")


def model_for(job: Job) -> Any:
    torch.manual_seed(0)
    config = LlamaConfig(**job.sizes, max_position_embeddings=2 * job.prompt)
    dtype = torch.bfloat16 if job.device == "cuda" else torch.float32
    with torch.device(job.device):
        return AutoModelForCausalLM.from_config(config, attn_implementation="te_cp", dtype=dtype)


class Stopwatch(TrainerCallback):
    def __init__(self, device: str) -> None:
        self.wait = torch.cuda.synchronize if device == "cuda" else lambda: None
        self.milliseconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.wait()
        self.start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.wait()
        self.milliseconds.append(1000 * (time.perf_counter() - self.start))


def train(job: Job, pairs: Dataset, shares: bool, folder: str) -> tuple[list[float], list[float]]:
    """Each step's milliseconds, and its log-probability of the chosen answer."""
    enable({"share_prefixes": shares})
    args = DPOConfig(
        folder,
        max_length=None,
        per_device_train_batch_size=1,
        max_steps=len(pairs),
        train_sampling_strategy="sequential",
        use_cpu=job.device == "cpu",
        bf16=job.device == "cuda",
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        report_to="none",
    )
    watch, given = Stopwatch(job.device), {"train_dataset": pairs, "processing_class": tokenizer()}
    trainer = DPOTrainer(model_for(job), model_for(job), args, callbacks=[watch], **given)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    disable()
    trainer.accelerator.free_memory()
    return watch.milliseconds, [line["logps/chosen"] for line in trainer.state.log_history[:-1]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a toy model, on the CPU")
    parser.add_argument("--steps", type=int, default=4, help="that are timed, of each kind")
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    job = (
        Job(TINY_LAYERS, 64, 8, "cpu") if options.tiny else Job(LLAMA_8B_LAYERS, 8192, 1024, "cuda")
    )
    pairs, runs = pairs_for(job, WARM_UP + 2 * options.steps), []
    # The first run is not counted. It builds the kernels for rows that share nothing, for both.
    for shares in False, True, False:
        with tempfile.TemporaryDirectory() as folder:
            runs.append(train(job, pairs, shares, folder))
        gc.collect()
        forget_plans()
    _, (shared, found), (plain, wanted) = runs
    print("| Pairs | Without the key, ms | With it, ms | Speed-up: median, least, most |")
    print("|---|---|---|---|")
    names = f"prompts of {job.prompt}, answers of {job.answer}", "nothing to share"
    for first, name in enumerate(names, WARM_UP):
        times = plain[first::2], shared[first::2]
        ratios = [one / other for one, other in zip(*times, strict=True)]
        spread = ", ".join(f"{pick(ratios):.3f}" for pick in (statistics.median, min, max))
        medians = " | ".join(f"{statistics.median(each):.1f}" for each in times)
        print(f"| {name} | {medians} | {spread} |")
    drift = max(abs(one / other - 1) for one, other in zip(found, wanted, strict=True))
    print(f"The chosen answers' log-probabilities differ by at most {drift:.1e} of their value.")


if __name__ == "__main__":
    main()
