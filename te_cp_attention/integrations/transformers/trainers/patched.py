"""Another library's attention inside transformers, which the swap would take out of use.

| Where | Who puts it there |
|---|---|
| the registry of attention functions | ms-swift, ring-flash-attn, NeMo Automodel |
| `_flash_attention_forward` | verl, ms-swift, ring-flash-attn |
| torch's `scaled_dot_product_attention` | torch's own context parallelism, NeMo Automodel |
| the `forward` of attention layers | verl |
"""

import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import PathFinder
from typing import Any

import torch
import torch.distributed as dist

from ...errors import SwitchError
from ...foreign import foreign_origin, origins_of, package_of, patched_forward

_STOCK = "transformers", "te_cp_attention"
_FLASH_MODULES = (
    "transformers.integrations.flash_attention",
    "transformers.modeling_flash_attention_utils",
)


def refuse_patched_attention(layers: Iterable[Any], implementation: str) -> None:
    """`implementation` is the one that the layers had before the swap."""
    if patch := next(_patches(list(layers), implementation), None):
        raise SwitchError(
            f"cp_attention would take the place of attn_implementation={implementation!r}, but "
            f"{patch}. If that is another library's sequence parallelism, each rank would attend "
            "to its own tokens alone. Turn it off and use cp_size, or set cp_attention.enabled to "
            "false."
        )


def _patches(layers: list[Any], implementation: str) -> Iterator[str]:
    classes = dict.fromkeys(base for layer in layers for base in type(layer).__mro__)
    sources = dict.fromkeys(kind.__module__ for kind in classes if "forward" in vars(kind))
    # A model's source may have a registry of its own.
    for source in "transformers.modeling_utils", *sources:
        yield from _patches_seen_from(source, implementation)
    sdpa = torch.nn.functional.scaled_dot_product_attention
    if implementation == "sdpa" and sdpa is not torch._C._nn.scaled_dot_product_attention:
        yield f"torch's scaled_dot_product_attention is patched with {next(origins_of(sdpa))}"
    # A layer's forward stays in place. But it may cut the sequence only for the implementations
    # that it knows, which takes more than one rank.
    if dist.is_initialized() and dist.get_world_size() > 1:
        yield from filter(None, map(patched_forward, layers))


def _patches_seen_from(source: str, implementation: str) -> Iterator[str]:
    names = getattr(sys.modules.get(source), "__dict__", {})
    function = names.get("ALL_ATTENTION_FUNCTIONS", {}).get(implementation)
    if function is None:
        if implementation == "eager":
            yield from _patched_global(source, "eager_attention_forward")
        return
    origin = foreign_origin(function, _STOCK)
    if origin and not _is_hub_kernel(implementation, origin):
        yield f"{origin} is registered under that name"
    if any(each.startswith(_FLASH_MODULES) for each in origins_of(function)):
        for module in source, *_FLASH_MODULES:
            yield from _patched_global(module, "_flash_attention_forward")


def _patched_global(module: str, name: str) -> Iterator[str]:
    function = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if function and (origin := foreign_origin(function, (*_STOCK, "torch", package_of(module)))):
        yield f"{module}.{name} is patched with {origin}"


def _is_hub_kernel(implementation: str, origin: str) -> bool:
    """One is named as a repository, and loaded from the hub's cache and not from `sys.path`."""
    package = package_of(origin)
    return "/" in implementation and package != "__main__" and not PathFinder.find_spec(package)
