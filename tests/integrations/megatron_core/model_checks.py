"""A whole GPT gives stock Megatron's loss and gradients under each parallel layout."""

import torch
import torch.distributed as dist

from examples import training
from examples.recipe import Recipe
from examples.text import draw_microbatches
from te_cp_attention import load_config
from te_cp_attention.integrations.megatron import CoreAttention
from tests.support.megatron_core.layers import forget_layout

TEXT = b"\n\n".join(bytes(range(60 + n, 61 + n + n % 11)) for n in range(40))
MODEL = {
    "num_layers": 4,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_query_groups": 2,
    "init_method_std": 0.15,  # large enough for attention to be far from uniform
    "add_bias_linear": False,
}


def _step(recipe, microbatches):
    forget_layout()
    model = training.build_model(recipe, "cpu", torch.float32)
    batches = training.local_batches(microbatches, recipe, "cpu")
    totals = torch.tensor(training.forward_backward(model, batches, recipe), dtype=torch.float64)
    dist.all_reduce(totals)
    chunks = [wrapper.module for wrapper in model]
    for layer in (layer for chunk in chunks for layer in chunk.decoder.layers):
        is_ours = isinstance(layer.self_attention.core_attention, CoreAttention)
        assert is_ours == recipe.attention.enabled
    parameters = dict(pair for chunk in chunks for pair in training.global_parameters(chunk))
    return totals[0] / totals[1], parameters, chunks[0].config


def _assert_matches_stock(settings, packed=False, **model):
    recipe = Recipe(load_config(settings), MODEL | model, 1, 32, microbatches=2, packed=packed)
    microbatches = draw_microbatches(TEXT, recipe, step=0)
    has_gaps = any((len(document) - 1) % 4 for pack in microbatches for document in pack[:-1])
    assert has_gaps == packed
    stock_loss, stock_parameters, _ = _step(recipe.stock(), microbatches)
    loss, parameters, config = _step(recipe, microbatches)
    torch.testing.assert_close(loss, stock_loss, atol=1e-5, rtol=0)
    for name, parameter in parameters.items():
        whole = stock_parameters[name].main_grad
        expected = training.tensor_parallel_part(whole, name, parameter, config)
        assert (parameter.main_grad - expected).abs().max() < 1e-4 * whole.abs().max(), name


def check_a_packed_llama_with_an_interleaved_pipeline_and_recompute():
    _assert_matches_stock(
        {"cp_comm_type": ["p2p", "all_gather", "a2a", "auto"]},
        packed=True,
        normalization="RMSNorm",
        activation_func="silu",
        gated_linear_unit=True,
        context_parallel_size=2,
        pipeline_model_parallel_size=2,
        virtual_pipeline_model_parallel_size=2,
        recompute_granularity="full",
        recompute_method="uniform",
        recompute_num_layers=1,
    )


def check_windows_and_sinks_with_tensor_parallelism_and_selective_recompute():
    _assert_matches_stock(
        {},
        num_layers=2,
        window_size=(5, 0),
        window_attn_skip_freq=2,
        softmax_type="learnable",
        context_parallel_size=2,
        tensor_model_parallel_size=2,
        recompute_granularity="selective",
    )


def check_the_balanced_layout_with_tensor_parallelism():
    sizes = {"context_parallel_size": 2, "tensor_model_parallel_size": 2}
    _assert_matches_stock({"layout": "balanced"}, packed=True, num_layers=1, **sizes)


def check_fewer_kv_heads_than_tensor_parallel_ranks():
    sizes = {"context_parallel_size": 2, "tensor_model_parallel_size": 2}
    _assert_matches_stock({}, num_layers=1, num_query_groups=1, **sizes)


def check_megatrons_own_hierarchical_groups():
    _assert_matches_stock(
        {},
        num_layers=1,
        context_parallel_size=4,
        cp_comm_type="a2a+p2p",
        hierarchical_context_parallel_sizes=[2, 2],
    )
