"""Find the installed generations of flash-attn, or the reason why one cannot be used."""

import importlib
import importlib.metadata
import sys
import warnings
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from packaging.version import InvalidVersion, Version

from .adapter import Adapter
from .quirks import NEWEST_KNOWN, Release, oldest_version
from .signatures import read_interface

GENERATIONS = (2, 3, 4)

_MODULES = {
    2: ("flash_attn.flash_attn_interface",),
    3: (
        "flash_attn_3.flash_attn_interface",
        "flash_attn_interface",
        "flashattn_hopper.flash_attn_interface",
    ),
    4: ("flash_attn.cute.interface",),
}
_DISTRIBUTIONS = {2: "flash-attn", 3: "flash-attn-3", 4: "flash-attn-4"}


class Unavailable(ImportError):
    """There is no usable flash-attn where one was asked for."""


def load(
    module: Any = None, version: str | Version | None = None, *, rocm: bool | None = None
) -> Adapter:
    """Adapt `module`, an interface module of any generation, or by default what is installed.

    Of several installed generations the default is the oldest, which has the most features.
    `version` overrides what the module reports, and `rocm` what `torch.version.hip` says.
    """
    if module is not None:
        return _adapt(module, version, rocm)
    reasons = []
    for generation in GENERATIONS:
        try:
            return load_generation(generation, version, rocm=rocm)
        except Unavailable as error:
            reasons.append(str(error))
    raise Unavailable(" ".join(reasons))


def load_generation(
    generation: int, version: str | Version | None = None, *, rocm: bool | None = None
) -> Adapter:
    if generation not in GENERATIONS:
        raise ValueError(f"generation={generation!r} must be one of {GENERATIONS}.")
    distribution = _DISTRIBUTIONS[generation]
    failures = []
    for name in _MODULES[generation]:
        try:
            module = importlib.import_module(name)
        except Exception as error:  # a mismatched build can fail in any way
            missing = error.name if isinstance(error, ModuleNotFoundError) else None
            if not f"{name}.".startswith(f"{missing}."):
                failures.append(
                    f"Importing {name} failed ({type(error).__name__}: {error}). "
                    f"Install a {distribution} built for torch {torch.__version__}."
                )
            continue
        adapter = _adapt(module, version, rocm)
        if adapter.generation == generation:
            return adapter
        failures.append(f"{name} is {adapter.release}. Install {distribution}.")
    raise Unavailable(" ".join(failures) or f"{distribution} is not installed.")


def installed() -> dict[int, Adapter | str]:
    """For each generation, its adapter or the reason why there is none."""
    found: dict[int, Adapter | str] = {}
    for generation in GENERATIONS:
        try:
            found[generation] = load_generation(generation)
        except Unavailable as error:
            found[generation] = str(error)
    return found


def _adapt(module: Any, version: str | Version | None, rocm: bool | None) -> Adapter:
    name = getattr(module, "__name__", type(module).__name__)
    try:
        interface = read_interface(module)
    except (TypeError, ValueError) as error:
        raise Unavailable(
            f"The signatures in {name} cannot be read ({error}). Install another flash-attn."
        ) from error
    if interface is None:
        raise Unavailable(
            f"{name} has neither _flash_attn_forward nor _flash_attn_fwd. Use flash-attn's "
            "interface module, of release 2.0 or later."
        )
    generation = interface.generation
    if generation == 4 and not {"return_lse", "lse"} & interface.forward.required.keys():
        raise Unavailable(
            f"{name} is the preview that flash-attn 2.8.3 ships, which cannot be asked for its "
            "LSE. Install flash-attn-4."
        )
    if version is not None:
        known = _parse(version)
        if known is None:
            raise ValueError(f"version={version!r} must be a version such as '2.8.3.post1'.")
    else:
        known = _reported_version(module, generation)
    release = Release(
        interface,
        known or oldest_version(interface),
        rocm=bool(torch.version.hip) if rocm is None else rocm,
        version_assumed=known is None,
        triton=_triton_kernels(module),
    )
    if release.newer_than_known:
        _warn_once(str(release), generation)
    return Adapter(release)


def _triton_kernels(module: Any) -> str | None:
    """Not the environment variable: 2.8.4 also turns to Triton if the extension is missing."""
    if not getattr(module, "USE_TRITON_ROCM", False):
        return None
    kernels = getattr(module, "flash_attn_gpu", None)
    return getattr(kernels, "__name__", "unknown").rpartition(".")[2]


def _reported_version(module: Any, generation: int) -> Version | None:
    """What the code itself says comes first: the metadata may describe another copy."""
    name = getattr(module, "__name__", "")
    package = sys.modules.get(name.rpartition(".")[0])
    candidates = [getattr(owner, "__version__", None) for owner in (module, package)]
    if name in _MODULES[generation]:
        with suppress(importlib.metadata.PackageNotFoundError):
            candidates.append(importlib.metadata.version(_DISTRIBUTIONS[generation]))
    # FA4 looks itself up under the wrong name, and then reports 0.0.0.
    versions = (_parse(candidate) for candidate in candidates)
    return next((found for found in versions if found and found.major >= generation), None)


def _parse(version: object) -> Version | None:
    try:
        return Version(str(version))
    except InvalidVersion:
        return None


@cache
def _warn_once(release: str, generation: int) -> None:
    warnings.warn(
        f"{release} is newer than {NEWEST_KNOWN[generation]}, the newest that te-cp-attention "
        "knows. It is used as far as its signatures allow.",
        stacklevel=2,
    )
