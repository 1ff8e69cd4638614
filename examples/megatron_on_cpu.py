"""Make Megatron-Core run without a GPU, by pointing its hard-coded CUDA calls at the CPU.

This patches torch for the rest of the process. It is for demos and tests only.
"""

import functools
import importlib.metadata
import importlib.util
import logging
import os
import sys
import typing
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

CPU = torch.device("cpu")
_IMPORT_TRITON = (
    "transformer.moe.ops.paged_stash",
    "ssm.ops.common.causal_conv1d_varlen",
    "ssm.ops.mamba2.batch_invariant_decode",
)


def import_megatron(device: str) -> None:
    """For a short run on `device`. Only a CPU needs the patches."""
    # Megatron warns, on every rank, about each optional library that is missing.
    warnings.filterwarnings("ignore", module=r"megatron\.")
    logging.getLogger("megatron").setLevel(logging.ERROR)
    # These runs are too short to repay compiling its small fused functions.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    if device == "cpu":
        install()
    import megatron.core.models.gpt.gpt_layer_specs  # noqa: F401


@functools.cache
def install() -> None:
    """Call before anything else imports Megatron."""
    _allow_importing_megatron_0_21()
    from megatron.core.models.common.embeddings import rotary_pos_embedding
    from megatron.core.tensor_parallel import random

    for name in ("tensor", "zeros", "ones", "empty"):
        setattr(torch, name, _allocating_on_cpu(getattr(torch, name)))
    _replace(torch.Tensor, cuda=lambda tensor, *_, **__: tensor)
    _replace(
        torch.cuda,
        current_device=lambda: CPU,
        current_stream=torch.cpu.current_stream,
        synchronize=torch.cpu.synchronize,
        is_current_stream_capturing=lambda: False,
        # With the CPU generator in the CUDA one's place, the RNG tracker really forks and replays.
        manual_seed=torch.default_generator.manual_seed,
        get_rng_state=lambda *_, **__: torch.get_rng_state(),
    )
    _replace(
        random,
        _get_cuda_rng_state=torch.cuda.get_rng_state,
        _set_cuda_rng_state=lambda state, *_, **__: torch.set_rng_state(state),
    )
    _replace(rotary_pos_embedding, torch=_TorchWithOneDevice())


class _TorchWithOneDevice:
    """For code that calls `torch.device("cuda", torch.cuda.current_device())`."""

    def __getattr__(self, name: str) -> Any:
        return (lambda *_: CPU) if name == "device" else getattr(torch, name)


def _replace(owner: object, **attributes: object) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def _allocating_on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def allocate(*args: Any, **kwargs: Any) -> torch.Tensor:
        kwargs.pop("pin_memory", None)
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = CPU
        return factory(*args, **kwargs)

    return allocate


def _allow_importing_megatron_0_21() -> None:
    if importlib.util.find_spec("triton") is None:
        for module in _IMPORT_TRITON:
            sys.modules[f"megatron.core.{module}"] = mock.MagicMock()
        if importlib.metadata.version("megatron-core").startswith("0.18."):
            sys.modules["megatron.core.transformer.moe.paged_stash"] = mock.MagicMock()
    if sys.version_info < (3, 12):
        warn = warnings.warn

        def warn_as_in_3_12(*args: Any, skip_file_prefixes: object = (), **kwargs: Any) -> None:
            if len(args) < 3:  # look past this wrapper, so that filters by module still match
                kwargs["stacklevel"] = kwargs.get("stacklevel", 1) + 1
            warn(*args, **kwargs)

        _replace(warnings, warn=warn_as_in_3_12)
        _replace(typing, override=lambda method: method)
