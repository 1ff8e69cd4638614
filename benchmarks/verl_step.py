"""verl's actor step on groups of rollouts, with and without `share_prefixes`.

python -m benchmarks.verl_step       (needs verl, megatron-core 0.19 or older, and on a GPU, TE)

A step is the worker's `update_actor`: microbatches, the PPO loss and Adam. The model is an eighth
of Llama 3 8B, in layers and in vocabulary. Each step has new rollouts, scattered as the trainer's
balancing may leave them, and all contenders get the same ones.
"""

import argparse
import gc
import os
import tempfile
import time
from collections import defaultdict
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")

import numpy as np
import torch
import torch.distributed as dist

from examples.verl_job import ACTOR, actor_of, import_verl, job_config, rollouts, write_model

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STOCK, PLAIN, SHARED = "verl with TE's attention", "without the key", "share_prefixes"
BLOCKS = {STOCK: {"enabled": False}, PLAIN: {"layout": "balanced"}, SHARED: {SHARED: True}}
ROLLOUTS, WARM_UP = 8, 3


def job_for(options: Any, folder: Path) -> Any:
    heads = options.hidden // 128
    model = write_model(
        folder,
        hidden_size=options.hidden,
        intermediate_size=options.hidden * 7 // 2,
        num_attention_heads=heads,
        num_key_value_heads=max(heads // 4, 1),
        num_hidden_layers=options.layers,
        vocab_size=options.vocabulary,
        dtype="bfloat16" if DEVICE == "cuda" else "float32",
    )
    # It holds two rows, or one group as a tree.
    room = options.room or (options.prompt + ROLLOUTS * options.answer) * 5 // 4
    return job_config(model, [f"{ACTOR}.ppo_max_token_len_per_gpu={room}", "+cp_attention=null"])


def actors_for(job: Any, *names: str) -> dict[str, Any]:
    from omegaconf import OmegaConf

    with redirect_stdout(None):
        return {x: actor_of(OmegaConf.merge(job, {"cp_attention": BLOCKS[x]})) for x in names}


def batch_for(options: Any, groups: int, answers: int, seed: int) -> Any:
    from verl.utils import tensordict_utils as tu

    rng = np.random.default_rng(seed)
    lengths = rng.uniform(0.5, 1.5, (groups, answers)) * options.answer
    shapes = [(options.prompt, row.astype(int).tolist()) for row in lengths]
    batch = rollouts(shapes, options.vocabulary, seed)
    batch = tu.index_select_tensor_dict(batch, rng.permutation(len(batch)).tolist())
    return tu.assign_non_tensor(batch, mini_batch_size=len(batch), calculate_entropy=False)


def timed(actor: Any, batch: Any) -> tuple[float, float]:
    """Seconds, and the rows' tokens for each computed one."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    metrics = actor.update_actor(batch.copy())["metrics"]
    torch.cuda.synchronize()
    return time.perf_counter() - start, metrics.get("prefix_sharing", [1])[0]


def steps_of(actors: dict[str, Any], options: Any, groups: int, answers: int) -> dict[str, Any]:
    """The actors alternate. The first steps build and compile kernels, and are not counted."""
    results = defaultdict(list)
    for step in range(WARM_UP + options.steps):
        batch = batch_for(options, groups, answers, seed=answers * 1000 + step)
        for name, actor in actors.items():
            results[name].append(timed(actor, batch))
    return {name: np.array(each[WARM_UP:]).T for name, each in results.items()}


def report(title: str, results: dict[str, Any]) -> None:
    ours, sharing = results.pop(SHARED)
    print(f"{title}\n  {SHARED:25} {1e3 * ours.mean():7.0f} ms; tokens allow {sharing.mean():.2f}x")
    for name, (theirs, _) in results.items():
        steps = ", ".join(f"{x:.3f}" for x in theirs / ours)
        ratio = f"the key gives {theirs.sum() / ours.sum():.3f}x ({steps})"
        print(f"  {name:25} {1e3 * theirs.mean():7.0f} ms; {ratio}", flush=True)


def compare(job: Any, options: Any) -> None:
    stock = {}
    # Stock runs before the switch is on, and only with TE: Megatron's own attention takes no packs.
    if DEVICE == "cuda":
        stock = steps_of(actors_for(job, STOCK), options, options.groups, ROLLOUTS)
        gc.collect()
    actors = actors_for(job, PLAIN, SHARED)
    title = f"{options.groups} groups of {ROLLOUTS} answers of about {options.answer} tokens"
    report(title, stock | steps_of(actors, options, options.groups, ROLLOUTS))
    report("4 rows with nothing to share", steps_of(actors, options, 4, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"layers": 4, "hidden": 4096, "vocabulary": 16_000, "prompt": 8192, "answer": 1024}
    for name, default in (sizes | {"groups": 2, "steps": 6}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--room", type=int, help="verl's ppo_max_token_len_per_gpu")
    options = parser.parse_args()
    import_verl(DEVICE)
    import te_cp_attention.integrations.verl.plugin  # noqa: F401  A checkout has no entry point.

    name = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    print(f"{name}: {options.layers} layers, prompts of {options.prompt} tokens")
    with tempfile.TemporaryDirectory() as folder:
        backend = "cpu:gloo,cuda:nccl" if DEVICE == "cuda" else "gloo"
        dist.init_process_group(backend, f"file://{folder}/store", world_size=1, rank=0)
        compare(job_for(options, Path(folder)), options)
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
