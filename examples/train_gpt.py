"""Train a small Megatron GPT under context parallelism, beside stock Megatron without it.

Exit status: 0 if the losses agree, 1 if they differ, 2 for bad input or a failed rank.
"""

import argparse
import dataclasses
import importlib.metadata
import logging
import logging.handlers
import os
import queue
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from examples.megatron_on_cpu import import_megatron
from examples.recipe import Recipe, read_recipe
from examples.text import draw_microbatches, read_text
from te_cp_attention.adapters.megatron import RELEASE
from te_cp_attention.choices import BACKENDS, CP_COMM_TYPES
from te_cp_attention.tools.ranks import Job, RankFailedError, local_ranks, messages_of

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
# The most that any step's mean loss may differ by, in nats per token.
LOSS_BOUNDS = {"fp32": 1e-4, "bf16": 5e-3}
TIMEOUT_SECONDS = 180


@dataclass(frozen=True)
class StepResult:
    """One rank's share of a step. Only the last pipeline stage has tokens."""

    step: int
    summed_loss: float
    tokens: int


def train(
    recipe: Recipe, stock: bool, text_file: Path | None, device: str, dtype: str
) -> Iterator[StepResult | str]:
    """Run on every rank. Yields its results, and what the attention logged."""
    import_megatron(device)
    from examples import training  # imports Megatron, which a CPU rank has to patch first

    records: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
    logger = logging.getLogger("te_cp_attention")
    logger.addHandler(logging.handlers.QueueHandler(records))
    logger.setLevel(logging.INFO)
    logger.propagate = False

    text = read_text(text_file, recipe.seq_length)
    own_recipe = recipe.stock() if stock else recipe
    model = training.build_model(own_recipe, device, DTYPES[dtype])
    optimizer_step = training.adam(model, recipe.learning_rate)
    for step in range(1, recipe.steps + 1):
        batches = training.local_batches(draw_microbatches(text, recipe, step), own_recipe, device)
        summed_loss, tokens = training.forward_backward(model, batches, own_recipe)
        optimizer_step()
        while not records.empty():
            yield records.get().getMessage()
        yield StepResult(step, summed_loss, tokens)


def report(messages: Iterable[tuple[Job, Any]], jobs: list[Job], steps: int, bound: float) -> bool:
    """Print each step once every rank of both jobs has finished it. True if all steps agree."""
    started = time.monotonic()
    results: dict[tuple[str, int], list[StepResult]] = defaultdict(list)
    log_lines, differences = set(), []
    for job, message in messages:
        if isinstance(message, str):
            log_lines.add(message)
            continue
        results[job.name, message.step].append(message)
        shares = [results[each.name, message.step] for each in jobs]
        if [len(share) for share in shares] != [each.world_size for each in jobs]:
            continue
        ours, stock = (
            sum(part.summed_loss for part in share) / sum(part.tokens for part in share)
            for share in shares
        )
        differences.append(abs(ours - stock))
        print(
            f"step {message.step:3}/{steps}  loss {ours:.6f}  stock Megatron {stock:.6f}  "
            f"difference {differences[-1]:.1e}  {time.monotonic() - started:3.0f} s",
            flush=True,
        )
    print("\nWhat ran:", *sorted(log_lines), sep="\n  ")
    passed = len(differences) == steps and all(gap <= bound for gap in differences)
    largest = float(torch.tensor(differences).max())  # unlike max(), this keeps a NaN
    print(
        f"\n{'PASS' if passed else 'FAIL'}: losses differ by {largest:.1e}; the bound is {bound:g}"
    )
    return passed


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m examples.train_gpt", description=__doc__)
    default_config = Path(__file__).parents[1] / "configs" / "gpt.yaml"
    parser.add_argument("--config", type=Path, default=default_config, metavar="FILE")
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's pydoc_data")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], help="default: the GPU if there is one"
    )
    parser.add_argument("--dtype", choices=list(DTYPES), help="default: bf16 on a GPU, else fp32")
    parser.add_argument("--steps", type=int, help="overrides the config")
    parser.add_argument("--backend", choices=BACKENDS, help="overrides the config")
    parser.add_argument("--cp-comm-type", choices=CP_COMM_TYPES, help="overrides the config")
    arguments = parser.parse_args()
    if arguments.steps is not None and arguments.steps < 1:
        parser.error(f"--steps {arguments.steps}: give at least 1")
    if arguments.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch finds no GPU; use --device cpu")
    arguments.device = "cuda" if torch.cuda.is_available() else "cpu"
    arguments.dtype = arguments.dtype or ("bf16" if arguments.device == "cuda" else "fp32")
    return arguments


def recipe_for(arguments: argparse.Namespace) -> Recipe:
    recipe = read_recipe(arguments.config)
    attention = dataclasses.replace(
        recipe.attention,
        backend=arguments.backend or recipe.attention.backend,
        cp_comm_type=arguments.cp_comm_type or recipe.attention.cp_comm_type,
    )
    if not attention.enabled and (recipe.cp_size > 1 or recipe.packed):
        raise ValueError(
            f"{arguments.config}: cp_attention.enabled is false, and Megatron's local attention "
            "runs neither context parallelism nor packed text. Enable it, or turn those off."
        )
    if recipe.is_hybrid:
        release = importlib.metadata.version("megatron-core")
        if not release.startswith(f"{RELEASE}."):
            raise ValueError(
                f"{arguments.config}: gated-delta layers need megatron-core {RELEASE}, not "
                f"{release}. `make demo` fetches it."
            )
    return dataclasses.replace(recipe, attention=attention, steps=arguments.steps or recipe.steps)


def main() -> int:
    arguments = parse_arguments()
    try:
        recipe = recipe_for(arguments)
        text = read_text(arguments.text, recipe.seq_length)
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    device, dtype, model = arguments.device, arguments.dtype, recipe.model
    print(
        f"Starting {recipe.world_size} ranks on {device} in {dtype}: CP={recipe.cp_size} "
        f"x pipeline={model.get('pipeline_model_parallel_size', 1)} "
        f"x interleaved={model.get('virtual_pipeline_model_parallel_size') or 1}, "
        f"recompute {model.get('recompute_granularity') or 'off'}, "
        f"{'packed' if recipe.packed else 'dense'} text of {len(text):,} bytes.\n"
        "One more process trains stock Megatron without CP from the same weights.\n",
        flush=True,
    )
    common = (arguments.text, device, dtype)
    jobs = [
        Job("the parallel run", recipe.world_size, train, (recipe, False, *common)),
        Job("the stock run", 1, train, (recipe, True, *common)),
    ]
    forks = device == "cpu" and sys.platform == "linux"
    if forks:
        import_megatron(device)  # once for all ranks
    try:
        with local_ranks(jobs, device, TIMEOUT_SECONDS, "fork" if forks else "spawn") as ranks:
            messages = ((rank.job, message) for rank, message in messages_of(ranks))
            return 0 if report(messages, jobs, recipe.steps, LOSS_BOUNDS[dtype]) else 1
    except RankFailedError as error:
        print(error.__cause__ or "", end="", file=sys.stderr)
        print(f"error: {error}\n\nAll other ranks were stopped.", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
