"""Check the schedule of `bench --step` against Megatron's own, on real CPU ranks.

python -m benchmarks.schedule

The model is a stand-in that sleeps for as long as a pack's work says, so a rank needs no core of
its own. Its pipeline, and the transfers between the stages, are Megatron's.
"""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from tabulate import tabulate

from examples.megatron_on_cpu import import_megatron
from te_cp_attention import deal_packs
from te_cp_attention.plan.schedule import FORWARD_SHARE
from te_cp_attention.tools.bench.step.contenders import LLAMA
from te_cp_attention.tools.bench.step.packs import packs_of
from te_cp_attention.tools.bench.step.playing import Turn, step_ms
from te_cp_attention.tools.ranks import Job, local_ranks, messages_of

RANKS, TURNS, MEAN_MS = 4, 8, 600
LAYERS = 2  # of each stage


class Layer(torch.autograd.Function):
    """Replicas meet in it if it is given their group."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, seconds: float, group: Any) -> torch.Tensor:
        ctx.rest = (1 - FORWARD_SHARE) * seconds, group
        return worked(x, FORWARD_SHARE * seconds, group)

    @staticmethod
    def backward(ctx: Any, dout: torch.Tensor) -> tuple[Any, ...]:
        return worked(dout, *ctx.rest), None, None


def worked(x: torch.Tensor, seconds: float, group: Any) -> torch.Tensor:
    time.sleep(seconds)
    if group is not None:
        dist.barrier(group)
    return x.clone()


class Stage(torch.nn.Module):
    def __init__(self, config: Any, model_type: Any) -> None:
        super().__init__()
        self.config, self.model_type, self.given = config, model_type, None

    def set_input_tensor(self, tensors: list[Any]) -> None:
        self.given = tensors[0]

    def forward(self, seconds: float, group: Any) -> torch.Tensor:
        x = torch.ones(1, 1, 8, requires_grad=True) if self.given is None else self.given
        for _ in range(LAYERS):
            x = Layer.apply(x, seconds / LAYERS, group)
        return x


def measured_ms(ms: np.ndarray, stages: int, is_in_lockstep: bool) -> float:
    from megatron.core import parallel_state
    from megatron.core.enums import ModelType
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.transformer import TransformerConfig

    parallel_state.initialize_model_parallel(pipeline_model_parallel_size=stages)
    sizes = {"num_layers": stages, "hidden_size": 8, "num_attention_heads": 1}
    config = TransformerConfig(
        **sizes, pipeline_model_parallel_size=stages, pipeline_dtype=torch.float32
    )
    group = parallel_state.get_data_parallel_group()

    def forward_step(data: Iterator[float], stage: Stage) -> tuple[torch.Tensor, Any]:
        return stage(next(data), group if is_in_lockstep else None), lambda x: (x.sum(), {})

    dist.barrier()
    start = time.perf_counter()
    get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=iter(ms[:, group.rank()] / stages / 1e3),
        model=Stage(config, ModelType.encoder_or_decoder),
        num_microbatches=len(ms),
        seq_length=1,
        micro_batch_size=1,
        forward_only=False,
    )
    dist.barrier()
    elapsed = time.perf_counter() - start
    parallel_state.destroy_model_parallel()
    return 1e3 * elapsed


def rows() -> Iterator[list[Any]]:
    import_megatron("cpu")
    measured_ms(np.zeros((2, RANKS // 2)), 2, False)  # which imports what a step needs
    for stages in 1, 2, 4:
        packs = packs_of("web", TURNS * RANKS // stages, seed=1)
        work = np.array([LLAMA.of_pack(pack) for pack in packs]).reshape(TURNS, -1)
        given = MEAN_MS * work / work.mean()
        for order, ms in ("given", given), ("dealt", given.ravel()[deal_packs(work, stages)]):
            for is_in_lockstep in (False, True)[: 1 + (stages < RANKS)]:
                turns = [Turn(np.ones(len(row), int), row) for row in ms]
                played = step_ms([x.in_lockstep if is_in_lockstep else x for x in turns], stages)
                measured = measured_ms(ms, stages, is_in_lockstep)
                shape = f"{RANKS // stages} x {stages}"
                yield [shape, order, is_in_lockstep, played, measured, measured / played]


def main() -> None:
    with local_ranks([Job("the schedule", RANKS, rows, ())], "cpu", 120) as ranks:
        found = [row for rank, row in messages_of(ranks) if rank.number == 0]
    names = "DP x PP", "Order", "In lockstep", "Played, ms", "Measured, ms", "Ratio"
    print(tabulate(found, names, "github", floatfmt=("", "", "", ".0f", ".0f", ".3f")))


if __name__ == "__main__":
    main()
