"""An ordinary Megatron-Core script, which knows nothing of te-cp-attention. Start it with torchrun.

It takes TransformerEngine's layers on a GPU, and Megatron's local ones otherwise. The local
attention refuses CP, so there `--cp 2` works only through `te-cp-attention run`.
"""

import argparse
import importlib.util
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from examples import megatron_on_cpu

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    megatron_on_cpu.install()

from megatron.core import parallel_state, tensor_parallel  # noqa: E402
from megatron.core.models.gpt import GPTModel, gpt_layer_specs  # noqa: E402
from megatron.core.packed_seq_params import PackedSeqParams  # noqa: E402
from megatron.core.pipeline_parallel import get_forward_backward_func  # noqa: E402
from megatron.core.transformer import TransformerConfig  # noqa: E402

DEVICE = "cuda" if ON_GPU else "cpu"
VOCABULARY_SIZE, TOKENS, MICROBATCHES = 128, 512, 2
DOCUMENT_STARTS = (0, 64, 352, TOKENS)


def start_ranks(cp_size: int, pipeline_size: int) -> None:
    if ON_GPU:
        gpus = torch.cuda.device_count()
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
        if gpus < int(os.environ["LOCAL_WORLD_SIZE"]):
            # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
            host = f"rank{os.environ['RANK']}"
            os.environ.update(NCCL_HOSTID=host, NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    dist.init_process_group("nccl" if ON_GPU else "gloo")
    parallel_state.initialize_model_parallel(
        1, pipeline_size, context_parallel_size=cp_size, create_gloo_process_groups=False
    )


def build_model(dtype: torch.dtype, **fields: Any) -> Any:
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    torch.manual_seed(parallel_state.get_pipeline_model_parallel_rank())
    config = TransformerConfig(
        num_layers=2,
        hidden_size=128,
        num_attention_heads=4,
        num_query_groups=2,
        kv_channels=128,
        init_method_std=0.1,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        add_bias_linear=False,
        bf16=dtype == torch.bfloat16,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        use_cpu_initialization=True,
        calculate_per_token_loss=True,
        context_parallel_size=parallel_state.get_context_parallel_world_size(),
        pipeline_model_parallel_size=parallel_state.get_pipeline_model_parallel_world_size(),
        **fields,
    )
    if ON_GPU and importlib.util.find_spec("transformer_engine"):
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec()
    else:
        spec = gpt_layer_specs.get_gpt_layer_local_spec()
    model = GPTModel(
        config,
        spec,
        VOCABULARY_SIZE,
        TOKENS,
        position_embedding_type="rope",
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
    )
    return model.to(device=DEVICE, dtype=dtype)


def batches(step: int, packed: bool) -> Iterator[tuple[Tensor, Tensor, Any]]:
    """This CP rank's tokens and labels. The text counts upwards in ones and twos."""
    size = parallel_state.get_context_parallel_world_size()
    rank = parallel_state.get_context_parallel_rank()
    starts = DOCUMENT_STARTS if packed else (0, TOKENS)
    chunks = [torch.arange(*span).chunk(2 * size) for span in itertools.pairwise(starts)]
    mine = torch.cat([document[index] for document in chunks for index in (rank, -1 - rank)])
    offsets = torch.tensor(starts, dtype=torch.int32, device=DEVICE)
    longest = int(offsets.diff().max())
    params = PackedSeqParams("thd", offsets, offsets, offsets, offsets, longest, longest)
    generator = torch.Generator().manual_seed(step)
    for _ in range(MICROBATCHES):
        text = torch.randint(1, 3, (1, TOKENS + 1), generator=generator).cumsum(1) % VOCABULARY_SIZE
        yield text[:, mine].to(DEVICE), text[:, mine + 1].to(DEVICE), params if packed else None


def forward_step(data: Iterator[Any], model: Any) -> tuple[Tensor, Callable[..., Any]]:
    tokens, labels, params = next(data)

    def summed(losses: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        count = torch.tensor(losses.numel(), dtype=torch.int, device=DEVICE)
        return losses.float().sum(), count, losses.detach().float().sum()

    return model(tokens, None, None, labels=labels, packed_seq_params=params), summed


def forward_backward(model: Any, step: int, packed: bool) -> float:
    """The mean loss, on every rank. Leaves each gradient summed over the CP group."""
    model.zero_grad()
    losses = get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=batches(step, packed),
        model=model,
        num_microbatches=MICROBATCHES,
        seq_length=TOKENS,
        micro_batch_size=1,
        forward_only=False,
    )
    gradients = [parameter.grad for parameter in model.parameters()]
    flat = torch.cat([gradient.float().flatten() for gradient in gradients])
    dist.all_reduce(flat, group=parallel_state.get_context_parallel_group())
    for gradient, total in zip(gradients, flat.split([g.numel() for g in gradients]), strict=True):
        gradient.copy_(total.view_as(gradient))
    loss = sum(losses, torch.zeros((), device=DEVICE))
    dist.all_reduce(loss)
    return float(loss) / (TOKENS * MICROBATCHES * parallel_state.get_data_parallel_world_size())


def train(model: Any, steps: int, packed: bool) -> Iterator[float]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3 / (TOKENS * MICROBATCHES))
    for step in range(steps):
        loss = forward_backward(model, step, packed)
        optimizer.step()
        yield loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cp", type=int, choices=[1, 2, 4, 8], default=1)
    parser.add_argument("--pipeline", type=int, choices=[1, 2], default=1)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--packed", action="store_true")
    arguments = parser.parse_args()
    start_ranks(arguments.cp, arguments.pipeline)
    model = build_model(torch.bfloat16 if ON_GPU else torch.float32)
    for step, loss in enumerate(train(model, arguments.steps, arguments.packed), 1):
        if dist.get_rank() == 0:
            print(f"step {step} loss {loss:.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
