"""A Hugging Face Llama's forward and backward: replayed ranks of CP=8, ours and accelerate's.

python -m benchmarks.trainer_step       (needs transformers and accelerate)

Both start from a collator's whole batch, and cut it as they do inside `Trainer.training_step`.
FSDP and the optimizer are left out, since they are the same for both.
"""

import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from accelerate import Accelerator, ParallelismConfig, PartialState
from accelerate.utils import TorchContextParallelConfig
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.experimental._context_parallel import _attention as torch_cp
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer

from te_cp_attention.integrations.transformers import register
from te_cp_attention.integrations.transformers.trainers.calls import WholeBatchModel
from te_cp_attention.runtime.plans import forget_plans
from te_cp_attention.tools.bench.link import replayed_rank
from te_cp_attention.tools.bench.steps import PACKS
from te_cp_attention.tools.bench.timing import milliseconds, peak_mib
from te_cp_attention.tools.workload import K, Workload

DEVICE, CP_SIZE, LINK_GB_PER_S, ROUNDS = "cuda", 8, 350, 3
WORKLOADS = (
    Workload("causal 32k", 32 * K),
    Workload("causal 64k", 64 * K),
    Workload("web packs 64k", 64 * K, web=True),
)
LLAMA_8B_LAYERS = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
SIZES = LLAMA_8B_LAYERS | {"num_attention_heads": 32, "num_hidden_layers": 4, "vocab_size": 32_000}
OURS = "ours"
STRATEGIES = "allgather", "alltoall"  # of accelerate, whose default comes first

Batch = dict[str, Tensor]


def batch_of(workload: Workload, seed: int) -> Batch:
    """As `DataCollatorWithFlattening` gives a pack, and a padding collator one full row."""
    draw = torch.Generator().manual_seed(seed)
    ids = torch.randint(SIZES["vocab_size"], (1, workload.tokens), generator=draw)
    lengths = workload.documents(seed) if workload.is_packed else [workload.tokens]
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    batch = {"input_ids": ids, "labels": ids.masked_fill(positions == 0, -100)}
    batch |= {"position_ids": positions} if workload.is_packed else {"attention_mask": ids >= 0}
    batch["num_items_in_batch"] = (positions > 0).sum()
    return {name: x.to(DEVICE) for name, x in batch.items()}


def model_with(attention: str) -> Any:
    config = LlamaConfig(**SIZES, max_position_embeddings=64 * K, use_cache=False)
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(
            config, attn_implementation=attention, dtype=torch.bfloat16
        ).train()


def our_step(model: Any, group: dist.ProcessGroup, batch: Batch) -> None:
    whole = WholeBatchModel(model, group, layout=None, wants_logits=False)
    try:
        whole(**batch).loss.backward()
    finally:
        whole.release()
    model.zero_grad()


def accelerates_step(
    model: Any, group: dist.ProcessGroup, strategy: str
) -> Callable[[Batch], None]:
    """The libraries' own methods, on owners that hold only what those read."""
    handler = TorchContextParallelConfig(cp_comm_strategy=strategy)
    accelerator: Any = SimpleNamespace(
        parallelism_config=ParallelismConfig(cp_size=CP_SIZE, cp_handler=handler),
        torch_device_mesh={"cp": DeviceMesh.from_group(group, DEVICE, mesh_dim_names=("cp",))},
    )
    accelerator.maybe_context_parallel = partial(Accelerator.maybe_context_parallel, accelerator)
    trainer: Any = SimpleNamespace(accelerator=accelerator)
    Accelerator._prepare_cp(accelerator, model)

    def step(batch: Batch) -> None:
        torch_cp.set_rotate_method(strategy)  # It is global, and the strategies take turns.
        inputs = {name: x.clone() for name, x in batch.items()}  # They are cut in place.
        context, inputs = Trainer._prepare_context_parallel_inputs(trainer, model, inputs)
        with context():
            model(**inputs).loss.backward()
        model.zero_grad()

    return step


class _InFlight(NamedTuple):
    result: Tensor
    transfer: Any


@contextmanager
def torchs_ring_on_the_link(rank: int) -> Iterator[None]:
    """Its functional collectives bypass the functions that `replayed_rank` replaces."""

    def all_gather(x: Tensor, gather_dim: int, group: Any) -> _InFlight:
        result = x.new_empty(CP_SIZE * len(x), *x.shape[1:])
        return _InFlight(result, dist.all_gather_into_tensor(result, x, async_op=True))

    def permute(x: Tensor, targets: list[int], group: Any) -> _InFlight:
        result, sizes = torch.empty_like(x), [len(x) * (r == targets[rank]) for r in range(CP_SIZE)]
        return _InFlight(result, dist.all_to_all_single(result, x, sizes, sizes, async_op=True))

    def arrived(x: Any) -> Tensor:
        if not isinstance(x, _InFlight):
            return x
        x.transfer.wait()
        return x.result

    # torch 2.11 and 2.13 name the gather differently.
    gathers = dict.fromkeys(("all_gather_tensor", "all_gather_single"), all_gather)
    collectives = SimpleNamespace(permute_tensor=permute, **gathers)
    with mock.patch.multiple(torch_cp, ft_c=collectives, _maybe_wait=arrived):
        yield


class _Overheard(Exception):
    pass


@contextmanager
def peers_saying(answer: Callable[[list[Tensor], Tensor], None]) -> Iterator[None]:
    """For the few integers that ranks gather once a step. Their latency is not replayed."""

    def all_gather(parts: list[Tensor], x: Tensor, group: Any = None) -> None:
        if x.is_floating_point():  # the loss
            torch._foreach_copy_(parts, [x] * len(parts))
        else:
            answer(parts, x)

    def all_gather_object(parts: list[Any], x: Any, group: Any = None) -> None:
        parts[:] = [x] * len(parts)

    with mock.patch.multiple(dist, all_gather=all_gather, all_gather_object=all_gather_object):
        yield


def messages_about(batches: list[Batch], model: Any) -> list[list[Tensor]]:
    """What each rank says of each batch. Our model reads the documents from these positions."""
    heard: list[Tensor] = []

    def overhear(_: list[Tensor], x: Tensor) -> None:
        heard.append(x)
        raise _Overheard

    for rank in range(CP_SIZE):
        with replayed_rank(CP_SIZE, rank, LINK_GB_PER_S) as group, peers_saying(overhear):
            for batch in batches:
                with suppress(_Overheard):
                    our_step(model, group, batch)
    return [heard[number :: len(batches)] for number in range(len(batches))]


def measure(workload: Workload, ours: Any, stock: Any, rank: int) -> dict[str, tuple[float, float]]:
    """Milliseconds per step, and peak MiB beyond the weights. Planning each new pack counts."""
    batches = [batch_of(workload, seed) for seed in range(PACKS if workload.is_packed else 1)]
    messages = messages_about(batches, ours)
    with ExitStack() as stack:
        group = stack.enter_context(replayed_rank(CP_SIZE, rank, LINK_GB_PER_S))
        stack.enter_context(torchs_ring_on_the_link(rank))

        def run_ours() -> None:
            for batch, said in zip(batches, messages, strict=True):
                with peers_saying(lambda parts, _, said=said: torch._foreach_copy_(parts, said)):
                    our_step(ours, group, batch)

        runs: dict[str, Callable[[], object]] = {OURS: run_ours}
        # accelerate's CP drops the mask, so in a pack it would attend across documents.
        for strategy in () if workload.is_packed else STRATEGIES:
            step = accelerates_step(stock, group, strategy)
            runs[f"accelerate {strategy}"] = lambda step=step: list(map(step, batches))
        for run in runs.values():
            run()  # which builds its kernels
        peaks = {name: peak_mib(run) for name, run in runs.items()}
        times: dict[str, list[float]] = {name: [] for name in runs}
        for _ in range(ROUNDS):
            for name, run in runs.items():
                if workload.is_packed:
                    forget_plans()
                times[name].append(milliseconds(run, lead_in=False) / len(batches))
    return {name: (statistics.median(times[name]), peaks[name]) for name in runs}


def main() -> None:
    PartialState()  # accelerate's logging needs it.
    register({"link_gb_per_s": LINK_GB_PER_S})
    ours, stock, layers = model_with("te_cp"), model_with("sdpa"), SIZES["num_hidden_layers"]
    print(f"{torch.cuda.get_device_name()}: a replay of {layers} layers at CP={CP_SIZE}")
    for workload in WORKLOADS:
        # Zigzag gives all ranks the same work. The balanced layout does not.
        for rank in (CP_SIZE // 2, 0, CP_SIZE - 1)[: 3 if workload.is_packed else 1]:
            for name, (ms, mib) in measure(workload, ours, stock, rank).items():
                row = f"  {workload.name:14} rank {rank}  {name:27} {ms:7.1f} ms {mib:7.0f} MiB"
                print(row, flush=True)


if __name__ == "__main__":
    main()
