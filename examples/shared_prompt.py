"""One prompt shared by several answers, beside the same prompt repeated for each of them.

The model is that of configs/gpt_balanced.yaml: CP=2 x pipeline=2, interleaved, with recompute.
Exit status: 0 if the gradients agree, 1 if they differ, 2 for bad input or a failed rank.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from examples.megatron_on_cpu import import_megatron
from examples.recipe import read_recipe
from examples.text import VOCABULARY_SIZE
from te_cp_attention import Mask, tree_position_ids
from te_cp_attention.integrations.megatron import shard_masked_batch, shard_packed_batch
from te_cp_attention.tools.options import positive
from te_cp_attention.tools.ranks import Job, RankFailedError, local_ranks, messages_of

RECIPE = Path(__file__).parents[1] / "configs" / "gpt_balanced.yaml"
MICROBATCHES, TIMEOUT_SECONDS = 2, 300
BOUNDS = {"cpu": 1e-4, "cuda": 3e-2}  # fp32 and bf16

Piece = dict[str, torch.Tensor]  # tokens, labels and loss_mask


class Outcome(NamedTuple):
    tokens: tuple[int, int]  # of a microbatch: shared, and repeated
    seconds: tuple[float, float]
    error: float  # relative, over all of a rank's gradients


def pieces(prompt: torch.Tensor, answers: torch.Tensor) -> tuple[Piece, list[Piece]]:
    """The prompt's last token predicts another word in each answer, so each gets a copy of it."""
    shared = {"tokens": prompt[:-1], "labels": prompt[1:], "loss_mask": 0.0 * prompt[1:]}
    return shared, [
        {"tokens": torch.cat([prompt[-1:], x[:-1]]), "labels": x, "loss_mask": 1.0 + 0 * x}
        for x in answers
    ]


def joined(parts: list[Piece]) -> Piece:
    return {key: torch.cat([part[key] for part in parts])[None] for key in parts[0]}


def as_a_tree(prompt: Piece, answers: list[Piece], size: int, rank: int) -> tuple[Any, Any]:
    parts = [prompt, *answers]
    # Ranks hold equally many rows. The filling is a tree of its own, with no loss.
    missing = -sum(len(part["tokens"]) for part in parts) % size
    parts.append({key: x.new_zeros(missing) for key, x in prompt.items()})
    nodes = [len(part["tokens"]) for part in parts], [-1, *[0] * len(answers), -1]
    batch = joined(parts) | {"position_ids": tree_position_ids(*nodes)[None]}
    return shard_masked_batch(batch, Mask.tree(*nodes), size, rank, layout="balanced")


def as_a_pack(prompt: Piece, answers: list[Piece], size: int, rank: int) -> tuple[Any, Any]:
    batch = joined([part for answer in answers for part in (prompt, answer)])
    length = batch["tokens"].size(1) // len(answers)
    offsets = [length * n for n in range(len(answers) + 1)]
    return shard_packed_batch(batch, offsets, size, rank, layout="balanced")


def compare(options: argparse.Namespace) -> Iterator[Outcome]:
    """Run on every rank."""
    device, recipe = options.device, read_recipe(RECIPE)
    import_megatron(device)
    from megatron.core import parallel_state

    from examples import training

    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    model = training.build_model(recipe, device, dtype)
    place = recipe.cp_size, parallel_state.get_context_parallel_rank()
    generator = torch.Generator().manual_seed(0)

    def words(*shape: int) -> torch.Tensor:
        return torch.randint(VOCABULARY_SIZE, shape, generator=generator).to(device)

    samples = [
        pieces(words(options.prompt), words(options.answers, options.answer))
        for _ in range(MICROBATCHES)
    ]

    def step(arrange: Any) -> tuple[int, float, torch.Tensor]:
        start, batches = time.perf_counter(), [arrange(*sample, *place) for sample in samples]
        tokens = batches[0][0]["tokens"].size(1) * recipe.cp_size
        training.forward_backward(model, batches, replace(recipe, seq_length=tokens))
        gradients = [x.main_grad.flatten() for chunk in model for x in chunk.parameters()]
        on_host = torch.cat(gradients).cpu()
        return tokens, time.perf_counter() - start, on_host

    # The first two steps warm up.
    *_, shared, repeated = [step(arrange) for arrange in (as_a_tree, as_a_pack) * 2]
    error = float((shared[2] - repeated[2]).norm() / repeated[2].norm())
    yield Outcome((shared[0], repeated[0]), (shared[1], repeated[1]), error)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m examples.shared_prompt", description=__doc__)
    parser.add_argument("--prompt", type=positive, default=768, help="its tokens")
    parser.add_argument("--answers", type=positive, default=8, help="how many")
    parser.add_argument("--answer", type=positive, default=64, help="the tokens of each")
    parser.add_argument("--device", choices=list(BOUNDS), default="cpu")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch finds no GPU; use --device cpu")
    job = Job("the run", read_recipe(RECIPE).world_size, compare, (options,))
    forks = options.device == "cpu" and sys.platform == "linux"
    if forks:
        import_megatron("cpu")  # once for all ranks
    how = options.device, TIMEOUT_SECONDS, "fork" if forks else "spawn"
    try:
        with local_ranks([job], *how) as ranks:
            outcomes = [outcome for _, outcome in messages_of(ranks)]
    except RankFailedError as error:
        print(f"{error.__cause__ or ''}error: {error}", file=sys.stderr)
        return 2
    for at, name in enumerate(("shared", "repeated")):
        seconds = max(outcome.seconds[at] for outcome in outcomes)
        print(f"{name:9}{outcomes[0].tokens[at]:7,} tokens  {seconds:7.3f} s for a step")
    # Unlike max(), this keeps a NaN.
    worst, bound = torch.tensor([x.error for x in outcomes]).max(), BOUNDS[options.device]
    verdict = "PASS" if worst <= bound else "FAIL"
    print(f"{verdict}: gradients differ by {worst:.1e}; the bound is {bound:g}")
    return int(verdict == "FAIL")


if __name__ == "__main__":
    sys.exit(main())
