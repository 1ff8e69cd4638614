"""The parts of TransformerEngine that this package reaches for."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib import import_module
from typing import Any
from unittest import mock

from torch import Tensor


@cache
def why_unavailable() -> str | None:
    try:
        import_module("transformer_engine.pytorch")
    except Exception as error:  # A broken install raises anything.
        return f"TransformerEngine cannot be loaded ({type(error).__name__}: {error})"
    return None


def attention_class() -> Any:
    return import_module("transformer_engine.pytorch").DotProductAttention


def ring_step_replaced(step: Callable[[Tensor, Tensor], Any]) -> AbstractContextManager[Any]:
    """While active, TransformerEngine's ring calls `step(sent, received)` to pass keys on."""
    if why_unavailable():
        return nullcontext()

    def communicate(rank: int, sent: Tensor, destination: int, received: Tensor, *_: Any) -> Any:
        return step(sent, received)

    ring = import_module(
        "transformer_engine.pytorch.attention.dot_product_attention.context_parallel"
    )
    return mock.patch.object(ring, "flash_attn_p2p_communicate", communicate)


def _fp8_state() -> Any:
    """None until somebody else imports TransformerEngine, since only then can FP8 be on."""
    module = sys.modules.get("transformer_engine.pytorch.quantization")
    if module is None:
        module = sys.modules.get("transformer_engine.pytorch.fp8")  # its name in older releases
    return None if module is None else module.FP8GlobalStateManager


def wants_fp8_attention(tensors: Sequence[Any]) -> bool:
    """Whether the active autocast recipe, or the type of a tensor, asks for FP8 attention."""
    state = _fp8_state()
    if state is None:
        return False
    if state.is_fp8_enabled():
        recipe = state.get_fp8_recipe()
        if (recipe.fp8_dpa or recipe.fp8_mha) and os.getenv("NVTE_DPA_FP8_RECIPE") != "F16":
            return True
    # Such a tensor reports the 16-bit dtype that it stands for.
    return any(type(x) is not Tensor and hasattr(x, "_fp8_dtype") for x in tensors)


def is_capturing_fp8_graph() -> bool:
    state = _fp8_state()
    return state is not None and state.is_fp8_enabled() and state.fp8_graph_capturing()


def bind_cp_group(module: Any, *group: Any, contiguous: bool) -> None:
    """`group` is the first four arguments of `set_context_parallel_group`."""
    if not contiguous:
        module.set_context_parallel_group(*group)
        return
    constants = import_module("transformer_engine.pytorch.constants")
    if not hasattr(constants, "CPLoadBalancingStrategy"):
        raise NotImplementedError(
            "load_balancing_strategy='no_load_balance' is unknown to this TransformerEngine, which "
            "has to run this call. Use the zigzag layout, or TransformerEngine 2.21."
        )
    module.set_context_parallel_group(*group, constants.CPLoadBalancingStrategy.NO_LOAD_BALANCE)


def set_deterministic(module: Any) -> None:
    """It has no such argument: it and its backends each keep what the environment said."""
    for each in module.modules():
        if hasattr(each, "deterministic"):
            each.deterministic = True


def arguments_of(module: Any) -> dict[str, Any]:
    """The constructor arguments of one of its `DotProductAttention` modules, apart from CP's."""
    always = (
        *("num_attention_heads", "num_gqa_groups", "attention_dropout", "qkv_format"),
        *("attn_mask_type", "window_size", "tp_size", "tp_group", "get_rng_state_tracker"),
        *("layer_number", "attention_type"),
    )
    newer = "bottom_right_diagonal", "softcap", "softmax_type", "return_max_logit", "name"
    names = *always, *(name for name in newer if hasattr(module, name))
    return {
        **{name: getattr(module, name) for name in names},
        "kv_channels": (
            module.hidden_size_per_attention_head_k,
            module.hidden_size_per_attention_head_v,
        ),
        # Not every release keeps these two on the module itself.
        "softmax_scale": module.unfused_attention.softmax_scale,
        "sequence_parallel": module.rng_states_tracker is None,
    }


def cp_group_of(module: Any) -> tuple[Any, ...]:
    """The arguments of its last `set_context_parallel_group`."""
    layout = getattr(module, "load_balancing_strategy", "dual_chunk_swap")
    return module.cp_group, module.cp_global_ranks, module.cp_stream, module.cp_comm_type, layout
