"""One training step of a whole model, the same way on every release from 0.12 on."""

import contextlib
import inspect
import logging
import re
import zlib
from unittest import TestCase

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.pipeline_parallel import get_forward_backward_func

from te_cp_attention import shard
from te_cp_attention.integrations.megatron import CoreAttention
from tests.support.megatron_core.layers import TOKENS, draw, make_config, use_layout

VOCABULARY_SIZE, MICROBATCHES = 64, 2
SMALL = {
    "num_layers": 4,
    "hidden_size": 32,
    "ffn_hidden_size": 48,
    "num_attention_heads": 4,
    "num_query_groups": 2,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "add_bias_linear": False,
    "use_cpu_initialization": True,
    "calculate_per_token_loss": True,
    "pipeline_dtype": torch.float32,
}
SMALL_LLAMA = SMALL | {
    "normalization": "RMSNorm",
    "activation_func": torch.nn.functional.silu,
    "gated_linear_unit": True,
    "position_embedding_type": "rope",
    "share_embeddings_and_output_weights": False,
    "seq_length": TOKENS,
    "vocab_size": VOCABULARY_SIZE,
    # These three need CUDA.
    "gradient_accumulation_fusion": False,
    "masked_softmax_fusion": False,
    "cross_entropy_loss_fusion": False,
}


def small_config(cp=1, pp=1, **fields):
    """Also forms the groups."""
    use_layout(cp=cp, pp=pp)
    sizes = {"context_parallel_size": cp, "pipeline_model_parallel_size": pp}
    return make_config(**SMALL | sizes | fields)


def ends():
    return {
        "pre_process": parallel_state.is_pipeline_first_stage(ignore_virtual=True),
        "post_process": parallel_state.is_pipeline_last_stage(ignore_virtual=True),
    }


def gpt(config, spec=None, **arguments):
    spec = spec or get_gpt_layer_local_spec()
    arguments = {"position_embedding_type": "rope"} | ends() | arguments
    return GPTModel(config, spec, VOCABULARY_SIZE, TOKENS, **arguments)


def chunks_of(config, build):
    """Form the groups that `config` asks for, and call `build` for each chunk of this rank."""
    count = config.virtual_pipeline_model_parallel_size
    sizes = config.tensor_model_parallel_size, config.context_parallel_size
    use_layout(*sizes, config.pipeline_model_parallel_size, count)
    chunks = []
    for index in range(count or 1):
        arguments = ends()
        arguments["pre_process"] &= index == 0
        arguments["post_process"] &= index == (count or 1) - 1
        if count and "vp_stage" in inspect.signature(build).parameters:
            arguments["vp_stage"] = index
        elif count:
            parallel_state.set_virtual_pipeline_model_parallel_rank(index)
        chunks.append(build(**arguments))
    return chunks


def slots(*chunks):
    modules = (module for chunk in chunks for module in chunk.modules())
    return [module.core_attention for module in modules if hasattr(module, "core_attention")]


def all_ours(*chunks):
    return {type(slot) for slot in slots(*chunks)} == {CoreAttention}


def parameters(chunks):
    """Under names that do not depend on how the pipeline is cut."""
    found = {}
    for chunk in chunks:
        for name, parameter in chunk.named_parameters():
            if match := re.match(r"decoder\.layers\.(\d+)(.*)", name):
                name = f"layer{chunk.decoder.layers[int(match[1])].layer_number}{match[2]}"
            found[name] = parameter
    return found


def step(*chunks, reseed=True):
    """The summed loss of a fixed batch, and this stage's gradients summed over the CP group."""
    size = chunks[0].config.context_parallel_size
    rank = parallel_state.get_context_parallel_rank()
    for name, parameter in parameters(chunks).items():
        parameter.grad = None
        if reseed and parameter.dim() > 1:  # large enough for attention to be far from uniform
            parameter.data.copy_(0.2 * draw(*parameter.shape, seed=zlib.crc32(name.encode())))

    def forward(batches, chunk):
        text = (draw(2, TOKENS + 1, seed=next(batches)).abs() * 99).long() % VOCABULARY_SIZE
        whole = text[:, :-1], text[:, 1:], torch.arange(TOKENS).expand(2, -1)
        tokens, labels, positions = (shard(x, size, rank, seq_dim=1).contiguous() for x in whole)
        output = chunk(tokens, positions, None, labels=labels)
        return output, lambda x: (x.sum(), torch.tensor(x.numel()), x.detach().sum())

    losses = get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=[iter(range(MICROBATCHES)) for _ in chunks],
        model=list(chunks),
        num_microbatches=MICROBATCHES,
        seq_length=TOKENS,
        micro_batch_size=2,
        forward_only=False,
    )
    loss = sum(losses, torch.zeros(()))
    dist.all_reduce(loss)
    gradients = {name: parameter.grad for name, parameter in parameters(chunks).items()}
    for gradient in gradients.values():
        dist.all_reduce(gradient, group=parallel_state.get_context_parallel_group())
    return loss / parallel_state.get_data_parallel_world_size(), gradients


def assert_same_step(actual, expected):
    torch.testing.assert_close(actual[0], expected[0], atol=0, rtol=1e-5)
    for name, gradient in actual[1].items():
        wanted = expected[1][name]
        assert (gradient - wanted).abs().max() <= 1e-4 * wanted.abs().max(), name


@contextlib.contextmanager
def announcements():
    """Afterwards, the list holds this rank's lines about the switch."""
    lines = []
    with TestCase().assertLogs("te_cp_attention", logging.INFO) as logs:
        logging.getLogger("te_cp_attention").info("assertLogs needs one line")
        yield lines
    lines += [line.split(": ", 1)[1] for line in logs.output if "te-cp-attention: " in line]
