"""What cuDNN's attention is known to lack or to get wrong. A trial looks for the rest."""

from collections.abc import Iterator

from packaging.version import Version

from ..adapters import cudnn
from .objections import beyond_head_size, lacking, unless_16_bit_on_ampere
from .protocol import Request, Traits

_FEATURES = (
    *("dropout", "seed_on_device", "post_scale_bias", "mask"),
    *("max_logit", "varlen", "windowed", "offset"),
)
_HAS_RAGGED = (9, 10)  # Other generations lay a packed LSE out differently, or lack the kernels.


def is_pairwise(traits: Traits) -> bool:
    return traits.bias is not None or traits.mask


def _head_limit(traits: Traits) -> list[str]:
    major = traits.hardware.capability[0]
    is_deepseek = major == 10 and (traits.qk_dim, traits.v_dim) == (192, 128)
    if major == 9 or is_deepseek or traits.is_256_on_blackwell or not traits.needs_grad:
        return beyond_head_size(traits, 256)
    return beyond_head_size(traits, 128, f" in backward on {traits.hardware}")


def _missing(request: Request) -> Iterator[str]:
    traits, shape, hardware = request.traits, request.shape, request.traits.hardware
    major = hardware.capability[0]
    yield from unless_16_bit_on_ampere(traits) or _head_limit(traits)
    yield from lacking(request, *_FEATURES)
    if traits.bias_dtype not in (None, traits.dtype):
        yield f"it needs the bias in {traits.dtype}, not {traits.bias_dtype}"
    if shape.varlen and hardware.kind == "cuda" and major not in _HAS_RAGGED:
        yield f"it runs packed or padded sequences on sm90 to sm103, not {hardware}"
    if shape.varlen and traits.dropout and not shape.square:
        yield "it has no dropout for packed masks with more keys than queries"


def _faults(request: Request, versions: cudnn.Versions) -> Iterator[str]:
    """As nvidia-cudnn-frontend 1.35 and TransformerEngine 2.21 record them."""
    traits, shape, hardware = request.traits, request.shape, request.traits.hardware
    major, has_extras = hardware.capability[0], (traits.dropout, is_pairwise(traits))
    version = versions.library
    if version == 91400 and shape.windowed and shape.keys > 1024:
        yield "cuDNN 9.14.0 mishandles some windows over more than 1,024 keys"
    if not traits.needs_grad:
        return
    if shape.varlen and major == 9 and _skips_packed_keys(traits, version):
        yield (
            f"before cuDNN 9.25.1 its packed gradients are wrong on {hardware} for head sizes "
            f"{traits.qk_dim}/{traits.v_dim}"
        )
    if major >= 10 and all(has_extras):
        yield f"it has no backward for dropout with a bias or a mask on {hardware}"
    if traits.is_256_on_blackwell and not _has_256_on_blackwell(versions):
        yield f"its backward for head size 256 on {hardware} needs cuDNN 9.23 and frontend 1.24.1"
    if not traits.deterministic_in_cudnn:
        return
    if major not in (9, 10) or (major == 10 and (version < 91801 or any(has_extras))):
        yield f"it has no deterministic backward for this call on {hardware}"
    elif traits.may_need_bias_grad:
        yield "its gradient of a bias is not deterministic"


def _has_256_on_blackwell(versions: cudnn.Versions) -> bool:
    return versions.library >= 92300 and Version(versions.frontend) >= Version("1.24.1")


def _skips_packed_keys(traits: Traits, version: int) -> bool:
    return version < 92501 and 192 < traits.qk_dim <= 256 and 64 < traits.v_dim <= 128


def objections(request: Request) -> list[str]:
    if reasons := list(_missing(request)):
        return reasons
    versions = cudnn.versions()
    return [versions] if isinstance(versions, str) else list(_faults(request, versions))
