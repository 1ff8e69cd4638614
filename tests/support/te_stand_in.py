"""A stand-in for TransformerEngine (TE) on the CPU. It records calls, and does no real FP8."""

import enum
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch

from te_cp_attention.adapters import transformer_engine
from te_cp_attention.te import delegation


class StandInLayout(enum.Enum):
    DUAL_CHUNK_SWAP = "dual_chunk_swap"
    NO_LOAD_BALANCE = "no_load_balance"


class StandInFp8Tensor(torch.Tensor):
    _fp8_dtype = "e4m3"


class StandInFp8State:
    recipe, capturing = None, False
    is_fp8_enabled = classmethod(lambda cls: cls.recipe is not None)
    get_fp8_recipe = classmethod(lambda cls: cls.recipe)
    fp8_graph_capturing = classmethod(lambda cls: cls.capturing)


def stand_in_autocast(**flags):
    recipe = SimpleNamespace(**{"fp8_dpa": False, "fp8_mha": False, **flags})
    return patch.object(StandInFp8State, "recipe", recipe)


class StandInAttention(torch.nn.Module):
    """Has the attributes of TE's module. Its output is V plus the sum of the sinks."""

    def __init__(self, num_attention_heads, kv_channels, softmax_scale=None, **options):
        super().__init__()
        sizes = kv_channels if isinstance(kv_channels, tuple) else (kv_channels, kv_channels)
        self.hidden_size_per_attention_head_k, self.hidden_size_per_attention_head_v = sizes
        self.unfused_attention = torch.nn.Identity()
        self.unfused_attention.softmax_scale = softmax_scale or sizes[0] ** -0.5
        self.num_attention_heads = self.num_gqa_groups = num_attention_heads
        self.attention_dropout, self.qkv_format, self.attn_mask_type = 0.0, "sbhd", "causal"
        self.window_size, self.attention_type, self.softmax_type = (-1, 0), "self", "vanilla"
        self.tp_size, self.tp_group, self.layer_number, self.deterministic = 1, None, 1, False
        self.get_rng_state_tracker = self.rng_states_tracker = None
        vars(self).update(options)
        learnable = self.softmax_type == "learnable"
        sinks = torch.arange(float(num_attention_heads))
        self.softmax_offset = torch.nn.Parameter(sinks) if learnable else None
        self.set_context_parallel_group(None, None, None)
        self.calls, self.fp8_state = [], torch.empty(0, dtype=torch.uint8)

    def set_context_parallel_group(
        self, group, ranks, stream, cp_comm_type="p2p", layout=StandInLayout.DUAL_CHUNK_SWAP
    ):
        assert cp_comm_type in ("p2p", "all_gather", "a2a", "a2a+p2p")
        assert isinstance(layout, StandInLayout)
        self.cp_group, self.cp_global_ranks, self.cp_stream = group, ranks, stream
        self.cp_comm_type, self.load_balancing_strategy = cp_comm_type, layout

    def set_tensor_parallel_group(self, tp_group):
        self.tp_group = tp_group

    def get_extra_state(self):
        return self.fp8_state

    def set_extra_state(self, state):
        if state is not None:
            self.fp8_state = state

    def get_qkv_quantization_capabilities(self):
        return self.output_quantizer_role == "current scaling", False

    def forward(self, **arguments):
        self.calls.append(arguments)
        sinks = 0 if self.softmax_offset is None else self.softmax_offset.sum()
        return self.unfused_attention(arguments["value_layer"]).flatten(-2) + sinks


@contextmanager
def installed_as_te(present=True):
    """With `present=False`, TE cannot be imported, whether or not it is installed."""
    modules = {
        "transformer_engine": SimpleNamespace(),
        "transformer_engine.pytorch": SimpleNamespace(DotProductAttention=StandInAttention),
        "transformer_engine.pytorch.constants": SimpleNamespace(
            CPLoadBalancingStrategy=StandInLayout
        ),
        "transformer_engine.pytorch.quantization": SimpleNamespace(
            FP8GlobalStateManager=StandInFp8State
        ),
    }
    before = {name: sys.modules[name] for name in modules if name in sys.modules}
    sys.modules.update(modules if present else dict.fromkeys(modules))
    transformer_engine.why_unavailable.cache_clear()
    delegation._announce.cache_clear()
    try:
        yield
    finally:
        for name in modules:
            del sys.modules[name]
        sys.modules.update(before)
        transformer_engine.why_unavailable.cache_clear()
