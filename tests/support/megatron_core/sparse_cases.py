"""One rank of `test_megatron_sparse.py`. On a CPU it takes Megatron's local layers."""

import contextlib
import functools
import warnings
from unittest import mock

import torch

from te_cp_attention.mixers.kernels import selection
from tests.support.megatron_core import packs, sparse
from tests.support.megatron_core.gpu_launches import timed

PATTERN, CP_SIZE = "gpt:DD", 4
# A document that must be spread over all ranks, among short ones; and ones near the top k.
PACKS, TOTAL = ([37, 401, 5, 59], [83, 161, 121, 145]), 512
# The only shape in bf16, since each compiles kernels of its own.
WIDE = {"hidden_size": 256, "ffn_hidden_size": 256, "num_attention_heads": 64}
WIDE |= {"num_query_groups": 64, "q_lora_rank": 128, "kv_lora_rank": 512, "v_head_dim": 32}
WIDE |= {"qk_head_dim": 32, "qk_pos_emb_head_dim": 64, "dsa_indexer_topk_freq": 2}
WIDE |= {"dsa_indexer_n_heads": 32, "dsa_indexer_head_dim": 128, "dsa_indexer_topk": 128}
WIDE |= {"dsa_indexer_weights_proj_output_dtype": "bf16"}
BF16 = {"bf16": True, "params_dtype": torch.bfloat16, "pipeline_dtype": torch.bfloat16}
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform"}
RECOMPUTE |= {"recompute_num_layers": 1}

_kernels = {}


def _microbatches(lengths, device):
    return [packs.documents_of(each, device) for each in lengths]


def _step(chunks, microbatches, layout):
    total = TOTAL if layout == "balanced" else TOTAL + 32  # Zigzag pads each document.
    return sparse.step(chunks, microbatches, lambda x, _: packs.cut_by_us(x, total, layout))


def _in_fp32(device, layout, **fields):
    """With Megatron's local layers, since TE's would round to TF32."""
    microbatches, how = _microbatches(packs.PACKS[:2], device), {"has_te": False, **fields}
    expected = sparse.on_each_document(PATTERN, microbatches, device, **how)
    chunks = sparse.model_for(PATTERN, layout, device, cp=CP_SIZE, **how)
    found = sparse.step(chunks, microbatches, lambda x, _: packs.cut_by_us(x, 112, layout))
    return packs.errors(found, expected, device)


@functools.cache
def _stock(device):
    """Its step in fp32, and its own errors in bf16."""
    microbatches = _microbatches(PACKS, device)
    exact = sparse.on_each_document(PATTERN, microbatches, device, **WIDE)
    rounded = sparse.on_each_document(PATTERN, microbatches, device, **WIDE | BF16)
    return exact, {name: float((rounded[name] - x).norm() / x.norm()) for name, x in exact.items()}


def _in_bf16(device, layout, fault=contextlib.nullcontext, **fields):
    """Under each name, our error and stock's."""
    exact, stocks = _stock(device)
    chunks = sparse.model_for(PATTERN, layout, device, cp=CP_SIZE, **WIDE | BF16 | fields)
    with fault():
        errors = packs.errors(_step(chunks, _microbatches(PACKS, device), layout), exact, device)
    return {name: (error, stocks[name]) for name, error in errors.items()}


def _waits(device, layout):
    """Where the host waited for the GPU in an attention layer, in either pass, on a new pack."""
    chunks = sparse.model_for(PATTERN, layout, device, cp=CP_SIZE, **WIDE | BF16)
    _step(chunks, _microbatches(PACKS[:1], device), layout)

    def watch(mode, *_):
        if device == "cuda":
            torch.cuda.set_sync_debug_mode(mode)

    def entering(_, inputs):
        inputs[0].register_hook(functools.partial(watch, "default"))
        watch("warn")

    def leaving(_, __, outputs):
        outputs[0].register_hook(functools.partial(watch, "warn"))
        watch("default")

    for layer in chunks[0].decoder.layers:
        layer.self_attention.register_forward_pre_hook(entering)
        layer.self_attention.register_forward_hook(leaving)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        _step(chunks, _microbatches([[67, 379, 21, 43]], device), layout)
    waits = [x for x in caught if "called a synchronizing" in str(x.message)]
    return [f"{x.filename}:{x.lineno}" for x in waits]


def _noting_kernels():
    choose = selection._chosen

    def noting(function, kind, *rest):
        choice = choose(function, kind, *rest)
        _kernels[function, kind.dtype] = choice.kernel.name, choice.detail
        return choice

    return mock.patch.object(selection, "_chosen", noting)


CASES = {
    "fp32, balanced": functools.partial(_in_fp32, layout="balanced"),
    "fp32, zigzag, dense loss": functools.partial(
        _in_fp32, layout="zigzag", dsa_indexer_use_sparse_loss=False
    ),
    "bf16, balanced": functools.partial(_in_bf16, layout="balanced"),
    "bf16, zigzag, recompute": functools.partial(_in_bf16, layout="zigzag", **RECOMPUTE),
    "wrong positions": functools.partial(_in_bf16, layout="balanced", fault=packs.wrong_positions),
    "waits, balanced": functools.partial(_waits, layout="balanced"),
    "waits, zigzag": functools.partial(_waits, layout="zigzag"),
    "kernels": lambda _: {key[0]: x for key, x in _kernels.items() if key[1] == torch.bfloat16},
}


def outcomes(device):
    with _noting_kernels():
        yield from timed(CASES, lambda name: CASES[name](device))
