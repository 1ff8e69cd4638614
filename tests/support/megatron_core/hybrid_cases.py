"""One rank of `test_megatron_hybrids.py`. On a CPU it takes Megatron's local layers."""

import contextlib
import functools
import warnings

import torch
from megatron.core.transformer.enums import AttnBackend

from te_cp_attention.adapters.megatron import find_moved_kernels, is_mixer
from te_cp_attention.integrations.megatron import enable
from tests.support.megatron_core import hybrids, packs
from tests.support.megatron_core.gpu_launches import timed

# A document that must be spread over all ranks, among short ones; and short ones alone. Triton
# would compile again for a length that divides by 16.
PACKS, TOTAL, CP_SIZE = ([37, 401, 5, 59], [83, 161, 121, 45, 99]), 512, 4
MODEL = {"hidden_size": 256, "ffn_hidden_size": 256, "kv_channels": 128}
MODEL |= {"bf16": True, "params_dtype": torch.bfloat16, "pipeline_dtype": torch.bfloat16}
MODEL |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
MODEL |= {"mamba_num_heads": 16, "mamba_num_groups": 2, "mamba_head_dim": 64}
MODEL |= {"mamba_state_dim": 128}
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform"}
RECOMPUTE |= {"recompute_num_layers": 1}

# Each kind of mixer in a model, as its pattern and its heads.
MODELS = {
    "GatedDeltaNet": ("gpt:G*", {"linear_num_key_heads": 16, "linear_num_value_heads": 32}),
    "KDA": ("K*", {"linear_num_key_heads": 8, "linear_num_value_heads": 8}),
    "MambaMixer": ("M*", {}),
}


@functools.cache
def _stock_step(mixer, device):
    pattern, heads = MODELS[mixer]
    # cuDNN would build a graph for each document's length.
    config = hybrids.config_for(pattern, **MODEL | heads, attention_backend=AttnBackend.unfused)
    return hybrids.on_each_document(pattern, config, PACKS, device)


def _step_under_cp(mixer, device, layout="balanced", **fields):
    """A function from the lengths in some packs to this rank's share of their step; the model."""
    pattern, heads = MODELS[mixer]
    enable({"layout": layout, "backend": "auto"})
    config = hybrids.config_for(pattern, cp=CP_SIZE, **MODEL | heads | fields)
    (model,) = hybrids.model_for(pattern, config, device)
    assert hybrids.served([model]) == [True]
    total = TOTAL if layout == "balanced" else TOTAL + 32  # Zigzag pads each document.

    def step(lengths):
        microbatches = [packs.documents_of(each, device) for each in lengths]
        return hybrids.step([model], microbatches, lambda x, _: packs.cut_by_us(x, total, layout))

    return step, model


def _errors(mixer, device, fault=contextlib.nullcontext, **how):
    expected = _stock_step(mixer, device)
    step, _ = _step_under_cp(mixer, device, **how)
    with fault():
        return packs.errors(step(PACKS), expected, device)


def _waits(mixer, device):
    """Where the host waited for the GPU inside the mixer, in either pass, on a pack that is new."""
    step, model = _step_under_cp(mixer, device)
    step(PACKS)
    (layer,) = filter(is_mixer, model.modules())

    def watching(mode):
        return lambda *_: torch.cuda.set_sync_debug_mode(mode) if device == "cuda" else None

    layer.register_forward_pre_hook(watching("warn"))
    layer.register_forward_hook(watching("default"))
    layer.out_proj.weight.register_hook(watching("warn"))
    layer.in_proj.weight.register_hook(watching("default"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step([[67, 379, 21, 43]])
    waits = [x for x in caught if "called a synchronizing" in str(x.message)]
    return [f"{x.filename}:{x.lineno}" for x in waits]


CASES = {
    "balanced": _errors,
    "zigzag, recompute": functools.partial(_errors, layout="zigzag", **RECOMPUTE),
    "lost states": functools.partial(_errors, fault=hybrids.losing_states),
    "waits": _waits,
}


def outcomes(mixer, device):
    find_moved_kernels()
    return timed(CASES, lambda name: CASES[name](mixer, device))
