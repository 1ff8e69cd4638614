"""Which kernel serves a mixer. The torch twin takes whatever no faster kernel can.

All kernels send the same messages, so a rank may choose alone.
"""

import warnings
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch

from ...adapters import fla
from ...backends.trial import Measure, judged
from ...rowops import runs_triton
from . import convolution_torch, recurrent_torch, sparse_cudnn, sparse_torch, sparse_trial, trial
from .protocol import ConvolutionKind, Kind, Recurrent
from .sparse_protocol import AttentionKind, IndexerKind, LossKind

_WIDEST_KEY = 256  # The chain holds whole rows of a state in registers.
_MOST_TAPS = 16  # Each is compiled in.
_HALVES = torch.bfloat16, torch.float16


class Choice(NamedTuple):
    kernel: Any
    detail: str  # of its trial, or why it is the twin


def _triton_module(name: str) -> Any:
    return import_module(f"{__package__}.{name}_triton")


def _objections_of_device(device: torch.device) -> list[str]:
    if device.type != "cuda":
        return ["the tensors are not on a GPU"]
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return ["the kernels need an NVIDIA GPU from Ampere on"]
    return [] if runs_triton(device) else ["Triton cannot run"]


def _objections_to_recurrence(kind: Kind) -> list[str]:
    sizes, found = kind.sizes, _objections_of_device(kind.device)
    if found:
        return found
    if kind.dtype not in _HALVES:
        found.append(f"the kernels take bfloat16 or float16, not {kind.dtype}")
    if sizes.key_dim % 16 or sizes.value_dim % 16 or sizes.key_dim > _WIDEST_KEY:
        found.append(f"head sizes must be multiples of 16, and keys at most {_WIDEST_KEY} wide")
    if sizes.decays_by_channel and not sizes.is_delta_rule:
        found.append("a decay by channel has a kernel only with the delta rule")
    if sizes.is_delta_rule and (why := fla.why_unavailable()):
        found.append(why)
    return found


def _recurrent_on_gpu(kind: Kind) -> Recurrent:
    if not kind.sizes.is_delta_rule:
        return _triton_module("decay").KERNEL
    by_head, by_channel = (fla.gdn_forward, fla.gdn_backward), (fla.kda_forward, fla.kda_backward)
    passes = by_channel if kind.sizes.decays_by_channel else by_head
    return Recurrent(fla.version(), _triton_module("chain"), _triton_module("norm"), *passes)


def _chosen(
    function: str,
    kind: Kind | ConvolutionKind | IndexerKind | AttentionKind | LossKind,
    objections: list[str],
    fast: Callable[[], Any],
    measures: Callable[[Any, Any], list[Measure]],
    twin: Any,
    with_trial: bool,
) -> Choice:
    if not objections:
        kernel = fast()
        if not with_trial:
            return Choice(kernel, "not yet tried; see doctor --mixers")
        passed, detail = judged(lambda: measures(kernel, kind), kind.device)
        if passed:
            return Choice(kernel, detail)
        objections = [f"{kernel.name} failed its trial: {detail}"]
    why = "; ".join(objections)
    if kind.device.type == "cuda":
        warnings.warn(f"{function} runs on plain torch, which is far slower: {why}.", stacklevel=2)
    return Choice(twin, why)


@cache
def recurrent_choice(kind: Kind, with_trial: bool = True) -> Choice:
    return _chosen(
        "recur",
        kind,
        _objections_to_recurrence(kind),
        lambda: _recurrent_on_gpu(kind),
        trial.measures_of_recurrent,
        recurrent_torch.KERNEL,
        with_trial,
    )


@cache
def convolution_choice(kind: ConvolutionKind, with_trial: bool = True) -> Choice:
    objections = _objections_of_device(kind.device)
    if kind.dtype == torch.float64 or kind.width > _MOST_TAPS:
        objections.append(f"its kernel takes no float64, and at most {_MOST_TAPS} taps")
    return _chosen(
        "convolve",
        kind,
        objections,
        lambda: _triton_module("convolution").KERNEL,
        trial.measures_of_convolution,
        convolution_torch.KERNEL,
        with_trial,
    )


@cache
def indexer_choice(kind: IndexerKind, with_trial: bool = True) -> Choice:
    return _chosen(
        "select_keys",
        kind,
        sparse_cudnn.objections_to_indexer(kind),
        lambda: sparse_cudnn.SELECTION,
        sparse_trial.measures_of_selection,
        sparse_torch.SELECTION,
        with_trial,
    )


@cache
def attention_choice(kind: AttentionKind, with_trial: bool = True) -> Choice:
    return _chosen(
        "attend_selected",
        kind,
        sparse_cudnn.objections_to_attention(kind),
        lambda: sparse_cudnn.ATTENTION,
        sparse_trial.measures_of_attention,
        sparse_torch.ATTENTION,
        with_trial,
    )


@cache
def loss_choice(kind: LossKind, with_trial: bool = True) -> Choice:
    return _chosen(
        "indexer_loss",
        kind,
        sparse_cudnn.objections_to_loss(kind),
        lambda: sparse_cudnn.LOSS,
        sparse_trial.measures_of_loss,
        sparse_torch.LOSS,
        with_trial,
    )
