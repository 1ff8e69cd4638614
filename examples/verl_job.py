"""A verl job's config, its actor and a batch of rollouts, without a checkpoint or a rollout server.

verl's own config, worker, engine, losses and optimizer run. Megatron's layers with random weights
stand in for the model that Megatron-Bridge would load. This is for benchmarks and tests only.
"""

import functools
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from examples.megatron_on_cpu import CPU, import_megatron

ACTOR = "actor_rollout_ref.actor"


@functools.cache
def import_verl(device: str) -> None:
    """For a short run on `device`. This patches verl for the rest of the process."""
    import_megatron(device)
    if device == "cpu":
        _add_a_cpu_platform()
    from verl.workers.engine.megatron import MegatronEngine

    MegatronEngine._build_tf_config = _build_config
    MegatronEngine._build_megatron_module = _build_model


def _add_a_cpu_platform() -> None:
    from verl.plugin.platform import platform_cuda, set_platform

    class Cpu(platform_cuda.PlatformCUDA):
        device_name = "cpu"
        device_module = mock.Mock(
            **{f"{x}.return_value": 0 for x in ("max_memory_allocated", "max_memory_reserved")},
            **{f"{x}.return_value": 0 for x in ("memory_allocated", "memory_reserved")},
            **{"device_count.return_value": 0, "mem_get_info.return_value": (0, 0)},
            **{"is_available.return_value": False, "get_device_name.return_value": "CPU"},
        )

        def current_device(self) -> torch.device:
            return CPU

    set_platform(Cpu())
    os.environ["VERL_ENGINE_DEVICE"] = "cuda"  # Engines are registered for that name only.
    from verl.workers.engine.megatron import MegatronEngine

    MegatronEngine.to = lambda *_, **__: None  # There is nowhere to offload to.
    # verl sums this view of a batch in place, once it has moved it to the device.
    count = MegatronEngine._routed_num_tokens
    MegatronEngine._routed_num_tokens = lambda engine, data: count(engine, data).clone()


def _build_config(engine: Any) -> None:
    """With the settings that verl gives Megatron-Bridge."""
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.enums import AttnBackend

    model, options = engine.model_config.hf_config, engine.engine_config
    dtype, sizes = model.dtype, [name for name in options if name.endswith("_parallel_size")]
    fields = {name: options[name] for name in [*sizes, "sequence_parallel"]}
    fields |= {
        "num_layers": model.num_hidden_layers,
        "hidden_size": model.hidden_size,
        "ffn_hidden_size": model.intermediate_size,
        "num_attention_heads": model.num_attention_heads,
        "num_query_groups": model.num_key_value_heads,
        "normalization": "RMSNorm",
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "use_cpu_initialization": not torch.cuda.is_available(),
        "apply_rope_fusion": torch.cuda.is_available(),
        "batch_p2p_comm": False,
        "overlap_p2p_comm": options.virtual_pipeline_model_parallel_size is not None,
        "moe_token_dispatcher_type": "alltoall" if torch.cuda.is_available() else "allgather",
        "moe_router_load_balancing_type": "none",
    }
    fields |= options.override_transformer_config
    fields["attention_backend"] = AttnBackend[fields["attention_backend"]]
    engine.tf_config, engine.param_dtype = TransformerConfig(**fields), dtype
    engine.tf_config.variable_seq_lengths = True  # The constructor refuses it beside "allgather".
    engine.is_value_model = engine.model_config.model_type == "value_model"
    engine.share_embeddings_and_output_weights = False
    engine.bridge = engine.provider = engine.peft_cls = None


class _ValueHead(torch.nn.Linear):
    def forward(self, x: Tensor, **_: Any) -> Any:  # type: ignore[override]
        return super().forward(x), None


def _build_model(engine: Any) -> list[Any]:
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.transformer.module import Float16Module

    config, model, options = engine.tf_config, engine.model_config.hf_config, engine.engine_config
    tensor_parallel.model_parallel_cuda_manual_seed(options.seed)
    stages, chunks = config.virtual_pipeline_model_parallel_size, []
    for stage in range(stages) if stages else [None]:
        spec = gpt_layer_specs.get_gpt_decoder_block_spec(
            config, torch.cuda.is_available(), "RMSNorm", vp_stage=stage
        )
        chunk = GPTModel(
            config,
            spec,
            model.vocab_size,
            model.max_position_embeddings,
            pre_process=parallel_state.is_pipeline_first_stage(False, stage),
            post_process=parallel_state.is_pipeline_last_stage(False, stage),
            position_embedding_type="rope",
            vp_stage=stage,
        )
        if engine.is_value_model and chunk.post_process:
            chunk.output_layer = _ValueHead(config.hidden_size, 1, bias=False)
        _draw_weights(chunk.to(torch.cuda.current_device()))
        chunk = Float16Module(config, chunk) if config.bf16 else chunk
        if not options.forward_only:
            reduction = DistributedDataParallelConfig(
                grad_reduce_in_fp32=True,
                use_distributed_optimizer=options.use_distributed_optimizer,
            )
            chunk = DistributedDataParallel(config, reduction, chunk)
        chunks.append(chunk)
    return chunks


def parameters_of(chunk: Any) -> dict[str, Any]:
    """By the names that they have without a pipeline."""
    names = {}
    for name, parameter in chunk.named_parameters():
        if name.startswith("decoder.layers."):
            _, _, number, rest = name.split(".", 3)
            name = f"layer {chunk.decoder.layers[int(number)].layer_number} {rest}"
        names[name] = parameter
    return names


def _draw_weights(chunk: Any) -> None:
    """The same on any pipeline stage, and large enough for attention to be far from uniform."""
    for name, x in parameters_of(chunk).items():
        if x.dim() > 1:
            shard = chunk.pg_collection.tp.rank() * getattr(x, "tensor_model_parallel", False)
            generator = torch.Generator(x.device).manual_seed(zlib.crc32(name.encode()) + shard)
            x.data.normal_(std=chunk.config.hidden_size**-0.5, generator=generator)


def write_model(folder: Path, **fields: Any) -> Path:
    """A Llama's config with these fields, and a tokenizer that verl asks only for its padding."""
    from tokenizers import Tokenizer, models
    from transformers import LlamaConfig, PreTrainedTokenizerFast

    LlamaConfig(architectures=["LlamaForCausalLM"], **fields).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({"<pad>": 0}, "<pad>"))
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>").save_pretrained(folder)
    return folder


def job_config(model: Path, overrides: Sequence[str]) -> Any:
    """What `python -m verl.trainer.main_ppo` makes of these overrides."""
    from hydra import compose, initialize_config_module

    usual = [
        "model_engine=megatron",
        "algorithm.adv_estimator=grpo",
        "actor_rollout_ref.rollout.name=vllm",
        f"actor_rollout_ref.model.path={model}",
        f"critic.model.path={model}",
        f"{ACTOR}.use_dynamic_bsz=True",
        f"{ACTOR}.megatron.use_dist_checkpointing=True",  # Other formats need Megatron-Bridge.
        f"{ACTOR}.optim.total_training_steps=100",
        f"{ACTOR}.megatron.override_transformer_config.attention_backend=auto",
    ]
    if not torch.cuda.is_available():  # Both insist on tensors that are on a GPU.
        usual += [f"{ACTOR}.optim.clip_grad=0", f"{ACTOR}.megatron.use_distributed_optimizer=False"]
    with initialize_config_module("verl.trainer.config", version_base=None):
        return compose("ppo_trainer", [*usual, *overrides])


def export_rank() -> None:
    """The variables that Ray would give a worker."""
    place = {"RANK": dist.get_rank(), "WORLD_SIZE": dist.get_world_size()}
    unused = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}  # The group exists already.
    os.environ.update({name: str(x) for name, x in (place | unused).items()})


def actor_of(config: Any, role: str = "actor") -> Any:
    """verl's worker on this rank of a process group."""
    from verl.workers.engine_workers import ActorRolloutRefWorker

    export_rank()
    worker = ActorRolloutRefWorker(config.actor_rollout_ref, role)
    worker.init_model()
    return worker


def rollouts(groups: Sequence[tuple[int, Sequence[int]]], vocabulary: int, seed: int) -> Any:
    """A batch as verl's trainer sends it. Each group has its prompt's length, and its answers'."""
    from verl.utils.tensordict_utils import get_tensordict

    generator, rows = torch.Generator().manual_seed(seed), []
    draw = functools.partial(torch.randint, 1, vocabulary, generator=generator)
    for length, answers in groups:
        prompt = draw((length,))
        for answer in (draw((n,)) for n in answers):
            noise, ones = torch.randn(2, len(answer), generator=generator), torch.ones_like(answer)
            row = {"prompts": prompt, "responses": answer, "input_ids": torch.cat([prompt, answer])}
            row |= {"position_ids": torch.arange(length + len(answer))}
            row |= {"response_mask": ones, "loss_mask": ones}
            row |= {"advantages": noise[0, :1].expand_as(answer)}
            rows.append(row | {"old_log_probs": noise[1] / 4 - torch.tensor(vocabulary).log()})
    columns = {
        key: torch.nested.as_nested_tensor([row[key] for row in rows], layout=torch.jagged)
        for key in rows[0]
    }
    settings = {"temperature": 0.9, "calculate_entropy": True, "global_batch_size": len(rows)}
    return get_tensordict(columns, settings)
