"""Objections that several kernels share."""

import torch

from .protocol import Request, Traits

_FEATURES = {
    "dropout": "dropout",
    "softcap": "softcap",
    "pre_scale_bias": "a pre-scale bias",
    "post_scale_bias": "a post-scale bias",
    "alibi": "ALiBi",
    "mask": "an explicit mask",
    "max_logit": "return_max_logit",
    "seed_on_device": "dropout under CUDA graph capture",
    "varlen": "packed or padded sequences",
    "windowed": "sliding windows",
    "offset": "a causal mask with more keys than queries",
}


def lacking(request: Request, *has: str) -> list[str]:
    """An objection for each feature of the request that is not in `has`."""
    traits, shape = request.traits, request.shape
    asked = (
        traits._asdict() | shape._asdict() | {str(traits.bias): True, "offset": not shape.square}
    )
    missing = (words for name, words in _FEATURES.items() if asked.get(name) and name not in has)
    return [f"it does not support {words}" for words in missing]


def unless_16_bit(traits: Traits) -> list[str]:
    is_16_bit = traits.dtype in (torch.float16, torch.bfloat16)
    return [] if is_16_bit else [f"it needs fp16 or bf16, not {traits.dtype}"]


def unless_16_bit_on_ampere(traits: Traits) -> list[str]:
    hardware, reasons = traits.hardware, []
    if hardware.kind != "cuda" or hardware.capability < (8, 0):
        reasons.append(f"it needs an NVIDIA GPU of sm80 or later, not {hardware}")
    return reasons + unless_16_bit(traits)


def beyond_head_size(traits: Traits, limit: int, when: str = "") -> list[str]:
    size = max(traits.qk_dim, traits.v_dim)
    return [f"head size {size} is above its limit of {limit}{when}"] if size > limit else []
