"""One rank of a Megatron-Core GPT. Only the mixing of tokens and their sharding are ours."""

import dataclasses
import difflib
import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core import distributed, parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from examples.recipe import Recipe
from examples.text import VOCABULARY_SIZE
from te_cp_attention import shard
from te_cp_attention.integrations.megatron import enable, layer_spec, shard_packed_batch

Batch = tuple[dict[str, Any], Any]  # tokens, labels and loss_mask; PackedSeqParams or None


def transformer_config(recipe: Recipe, dtype: torch.dtype) -> Any:
    known = [field.name for field in dataclasses.fields(TransformerConfig)]
    for key in recipe.model.keys() - known:
        nearest = difflib.get_close_matches(str(key), known, n=1, cutoff=0)[0]
        raise ValueError(f"model.{key} is no field of TransformerConfig. Did you mean {nearest}?")
    interleaved = recipe.model.get("virtual_pipeline_model_parallel_size") is not None
    fields = {
        # Dropout would draw differently with and without CP, and hide a real difference.
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "bf16": dtype == torch.bfloat16,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "use_cpu_initialization": True,
        "transformer_impl": "local",
        # CP ranks hold unequal numbers of real tokens, so a mean of their means would be wrong.
        "calculate_per_token_loss": True,
        "finalize_model_grads_func": distributed.finalize_model_grads,
        # With two interleaved stages, batched sends mix up activations and gradients.
        "overlap_p2p_comm": interleaved,
        "batch_p2p_comm": not interleaved,
        **recipe.model,
        "activation_func": getattr(
            torch.nn.functional, recipe.model.get("activation_func", "gelu")
        ),
    }
    return TransformerConfig(**fields)


def build_model(recipe: Recipe, device: str, dtype: torch.dtype) -> list[Any]:
    """Form Megatron's groups, and return this rank's pipeline chunks, each wrapped for DDP."""
    # Only the switch can change Megatron's RoPE for another layout, or its recurrent layers.
    needs_switch = recipe.layout != "zigzag" or recipe.is_hybrid
    if needs_switch:
        enable(recipe.attention)
    config = transformer_config(recipe, dtype)
    chunk_count = config.virtual_pipeline_model_parallel_size
    parallel_state.initialize_model_parallel(
        config.tensor_model_parallel_size,
        config.pipeline_model_parallel_size,
        chunk_count,
        context_parallel_size=config.context_parallel_size,
        hierarchical_context_parallel_sizes=config.hierarchical_context_parallel_sizes,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    chunks = []
    for vp_stage in range(chunk_count) if chunk_count else (None,):
        stock_spec = _block_spec(recipe, config, vp_stage)
        stage = {"ignore_virtual": vp_stage is None, "vp_stage": vp_stage}
        chunk = GPTModel(
            config,
            stock_spec if needs_switch else layer_spec(stock_spec, recipe.attention),
            VOCABULARY_SIZE,
            recipe.seq_length,
            position_embedding_type="rope",
            pre_process=parallel_state.is_pipeline_first_stage(**stage),
            post_process=parallel_state.is_pipeline_last_stage(**stage),
            vp_stage=vp_stage,
            pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
        )
        _draw_weights(chunk)
        ddp_config = distributed.DistributedDataParallelConfig(grad_reduce_in_fp32=True)
        chunk = chunk.to(device=device, dtype=dtype)
        chunks.append(distributed.DistributedDataParallel(config, ddp_config, chunk))
    return chunks


def _block_spec(recipe: Recipe, config: Any, vp_stage: int | None) -> Any:
    if recipe.is_hybrid:
        from examples.gated_delta import hybrid_block_spec

        return hybrid_block_spec(config, vp_stage)
    return get_gpt_decoder_block_spec(
        config, use_transformer_engine=False, normalization=config.normalization, vp_stage=vp_stage
    )


def global_parameters(chunk: Any) -> Iterator[tuple[str, Any]]:
    """Parameters under names that do not depend on how the pipeline is cut."""
    for name, parameter in chunk.named_parameters():
        if name.startswith("decoder.layers."):
            index, rest = name.removeprefix("decoder.layers.").split(".", 1)
            name = f"layer{chunk.decoder.layers[int(index)].layer_number}.{rest}"
        yield name, parameter


def tensor_parallel_part(whole: Tensor, name: str, parameter: Any, config: Any) -> Tensor:
    if not getattr(parameter, "tensor_model_parallel", False):
        return whole
    size = config.tensor_model_parallel_size
    halves = 2 if config.gated_linear_unit and "linear_fc1" in name else 1
    parts = whole.chunk(size * halves, parameter.partition_dim)
    rank = parallel_state.get_tensor_model_parallel_rank()
    return torch.cat(parts[rank::size], parameter.partition_dim)


def _draw_weights(chunk: Any) -> None:
    """Seed each matrix by its name, so that every parallel layout starts from the same model."""
    for name, parameter in global_parameters(chunk):
        if name.endswith("softmax_offset"):  # Megatron draws these, while TE and we start at zero
            parameter.data.zero_()
        elif name.endswith("A_log"):  # Megatron's states would fade too fast to show a lost one.
            parameter.data.copy_(torch.linspace(-6, -4, len(parameter)))
        elif parameter.dim() > 1:
            shape = list(parameter.shape)
            if getattr(parameter, "tensor_model_parallel", False):
                shape[parameter.partition_dim] *= chunk.config.tensor_model_parallel_size
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            whole = torch.randn(shape, generator=generator) * chunk.config.init_method_std
            parameter.data.copy_(tensor_parallel_part(whole, name, parameter, chunk.config))


def local_batches(microbatches: list[list[bytes]], recipe: Recipe, device: str) -> list[Batch]:
    """This rank's share of one step."""
    size, rank = recipe.cp_size, parallel_state.get_context_parallel_rank()
    if recipe.packed and not recipe.attention.enabled:
        # Megatron's local attention takes no packs, so it sees each document alone.
        microbatches = [[document] for pack in microbatches for document in pack]
    batches: list[Batch] = []
    for rows in microbatches:
        tokens, labels = [list(row[:-1]) for row in rows], [list(row[1:]) for row in rows]
        if recipe.packed and recipe.attention.enabled:
            cu_seqlens = [0, *itertools.accumulate(map(len, tokens))]
            pack = _tensors([[*itertools.chain(*tokens)]], [[*itertools.chain(*labels)]], device)
            how: dict[str, Any] = {"pad_to": recipe.seq_length, "layout": recipe.layout}
            batches.append(shard_packed_batch(pack, cu_seqlens, size, rank, **how))
        else:
            batch = _tensors(tokens, labels, device)
            if size > 1:
                batch = {name: shard(x, size, rank, seq_dim=1) for name, x in batch.items()}
            batches.append((batch, None))
    return batches


def _tensors(tokens: list[list[int]], labels: list[list[int]], device: str) -> dict[str, Tensor]:
    return {
        "tokens": torch.tensor(tokens, device=device),
        "labels": torch.tensor(labels, device=device),
        "loss_mask": torch.ones(len(tokens), len(tokens[0]), device=device),
    }


def forward_backward(model: list[Any], batches: list[Batch], recipe: Recipe) -> tuple[float, int]:
    """Fill every `main_grad`. Returns this rank's summed loss and its number of tokens."""
    for chunk in model:
        chunk.zero_grad_buffer()
    results = get_forward_backward_func()(
        forward_step_func=_forward_step,
        data_iterator=[iter(batches) for _ in model],
        model=model,
        num_microbatches=len(batches),
        seq_length=recipe.seq_length,
        micro_batch_size=recipe.micro_batch_size,
        forward_only=False,
    )
    return sum(float(loss) for loss, _ in results), sum(int(count) for _, count in results)


def _forward_step(batches: Iterator[Batch], chunk: Any) -> tuple[Tensor, Callable[..., Any]]:
    batch, params = next(batches)

    def summed_loss(token_losses: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor]]:
        loss, count = (token_losses * batch["loss_mask"]).sum(), batch["loss_mask"].sum().int()
        return loss, count, (loss.detach().clone(), count.clone())

    output = chunk(batch["tokens"], None, None, labels=batch["labels"], packed_seq_params=params)
    return output, summed_loss


def adam(model: list[Any], learning_rate: float) -> Callable[[], None]:
    """An optimizer step on fp32 master weights. Megatron's bf16 optimizer needs a GPU."""
    parameters = [parameter for chunk in model for parameter in chunk.parameters()]
    masters = [parameter.detach().float().clone() for parameter in parameters]
    # A smaller eps would blow gradients that are only rounding noise up to full steps.
    optimizer = torch.optim.Adam(masters, learning_rate, betas=(0.9, 0.95), eps=1e-5)

    def step() -> None:
        for master, parameter in zip(masters, parameters, strict=True):
            master.grad = parameter.main_grad
        optimizer.step()
        for master, parameter in zip(masters, parameters, strict=True):
            parameter.data.copy_(master)

    return step
