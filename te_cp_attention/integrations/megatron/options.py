"""What a TransformerConfig asks of one attention layer.

Fields are read with `getattr` where some release from 0.12 on lacks them.
"""

from collections.abc import Callable
from typing import Any

from te_cp_attention.adapters import transformer_engine
from te_cp_attention.arguments import choose
from te_cp_attention.config import Config
from te_cp_attention.integrations.megatron.layouts.objections import framework_layout
from te_cp_attention.layout import CONTIGUOUS, ZIGZAG
from te_cp_attention.te.settings import STRATEGIES

_BACKEND_OF = {
    "auto": "auto",
    "flash": "flash",
    "fused": "fused",
    "unfused": "sdpa",
    "local": "sdpa",
}

_DELEGATED = "fp8_dot_product_attention", "fp8_multi_head_attention"


def refuse_unsupported(config: Any) -> None:
    reasons = {
        "batch_invariant_mode": "the kernels and their order of summation depend on the batch"
    }
    for field in _DELEGATED:
        if getattr(config, field, False) and (absent := transformer_engine.why_unavailable()):
            reasons[field] = f"FP8 attention runs on TransformerEngine's own module, and {absent}"
    for field, reason in reasons.items():
        if getattr(config, field, False):
            raise NotImplementedError(
                f"{field}=True is not supported by te-cp-attention: {reason}. "
                "Turn it off, or set cp_attention.enabled to false."
            )


def count_stages(config: Any) -> int:
    return config.pipeline_model_parallel_size * (config.virtual_pipeline_model_parallel_size or 1)


def refuse_crossed_messages(config: Any) -> None:
    """Two interleaved ranks send each other an activation and a gradient in one batch.

    Before megatron-core 0.20.1 they are received in the wrong order, and so swap places.
    """
    from megatron.core import __version__, package_info

    is_batched = config.batch_p2p_comm and not config.use_ring_exchange_p2p
    is_interleaved_pair = config.pipeline_model_parallel_size == 2 < count_stages(config)
    if is_batched and is_interleaved_pair and package_info.VERSION[:3] < (0, 20, 1):
        raise ValueError(
            f"batch_p2p_comm=True gives wrong gradients in megatron-core {__version__} with "
            "pipeline_model_parallel_size=2 and virtual stages, whatever the attention. Set "
            "batch_p2p_comm=False and overlap_p2p_comm=True."
        )


def backend(config: Any, settings: Config) -> str:
    if settings.backend is not None:
        return settings.backend
    requested = config.attention_backend or "auto"
    name = requested if isinstance(requested, str) else requested.name
    return _BACKEND_OF[choose("attention_backend", name, tuple(_BACKEND_OF))]


def deterministic(config: Any, settings: Config) -> bool | None:
    if settings.deterministic is not None:
        return settings.deterministic
    # Megatron's False is only its default, so the environment and torch keep their say.
    return True if config.deterministic_mode else None


def framework_cp_comm_type(config: Any, layer_number: int, passed: str | None) -> str | None:
    """Megatron's type for this layer; `passed` is the one that it handed to the constructor."""
    types = config.cp_comm_type
    # megatron-core 0.16.1 indexes the list from 1, and so passes the next layer's entry.
    if isinstance(types, list) and layer_number <= len(types) == config.num_layers:
        return types[layer_number - 1]
    return passed


def window_size(config: Any, layer_number: int) -> tuple[int, int] | None:
    if not config.window_size:
        return None
    skip = getattr(config, "window_attn_skip_freq", None)
    if skip is not None:
        from megatron.core.transformer.utils import is_layer_window_attention

        if not is_layer_window_attention(config.window_size, skip, layer_number):
            return None
    left, right = config.window_size
    return left, right


def load_balancing_strategy(config: Any, settings: Config) -> str:
    theirs = choose("attention_cp_layout", framework_layout(config), (ZIGZAG, CONTIGUOUS))
    return STRATEGIES[settings.layout or theirs]


def wants_max_logit(config: Any) -> bool:
    return any(getattr(config, field, False) for field in ("qk_clip", "log_max_attention_logit"))


def rng_tracker() -> Callable[[], Any] | None:
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    return get_cuda_rng_tracker if get_cuda_rng_tracker().is_initialized() else None
