"""Find out what is installed and what each kernel can run, in a process that may crash."""

import multiprocessing
import os
import platform
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist

from ..adapters import cudnn, transformer_engine
from ..backends import flash, selection, trial
from ..backends.hardware import hardware_of
from ..backends.protocol import Request, Traits
from ..config import Config
from ..mixers.kernels import selection as mixer_kernels
from ..mixers.kernels.protocol import ConvolutionKind, Kind
from ..plan.tile import Shape
from . import sparse
from .mixers import MIXERS, WIDTH

_DISTRIBUTIONS = (
    *("te-cp-attention", "triton", "nvidia-cudnn-frontend", "flash-attn", "flash-attn-3"),
    *("flash-attn-4", "transformer-engine", "megatron-core", "megatron-bridge", "nemo-toolkit"),
    *("transformers", "fla-core"),
)
_NATIVE = "cudnn", "flash_attn", "flash_attn_3", "flash_attn_interface", "transformer_engine"

_CAUSAL = Shape(4096, 4096, causal=True)
# Each differs from causal bf16 training with 32/8 heads of size 128 in what its name says.
CALLS: dict[str, tuple[Shape, dict[str, Any]]] = {
    "causal": (_CAUSAL, {}),
    "causal, later shard": (_CAUSAL._replace(keys=8192, square=False), {}),
    "packed": (_CAUSAL._replace(sequences=8, varlen=True), {}),
    "sliding window": (_CAUSAL._replace(windowed=True), {}),
    "head size 192/128": (_CAUSAL, {"qk_dim": 192}),
    "head size 256": (_CAUSAL, {"qk_dim": 256, "v_dim": 256}),
    "dropout": (_CAUSAL, {"dropout": True}),
    "softcap": (_CAUSAL, {"softcap": True}),
    "bias": (_CAUSAL, {"bias": "post_scale_bias", "bias_needs_grad": True}),
    "ALiBi": (_CAUSAL, {"bias": "alibi"}),
    "arbitrary mask": (Shape(4096, 4096), {"mask": True}),
    "max logit": (_CAUSAL, {"max_logit": True}),
    "deterministic": (_CAUSAL, {"deterministic": True}),
    "fp32": (_CAUSAL, {"dtype": torch.float32}),
}


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except Exception:  # Absent, or its metadata is damaged.
        return None


def _versions() -> dict[str, str | None]:
    library = cudnn.versions()
    has_nccl = torch.cuda.is_available() and dist.is_available() and dist.is_nccl_available()
    return {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
        "cudnn": None if isinstance(library, str) else str(library.library),
        "nccl": ".".join(map(str, torch.cuda.nccl.version())) if has_nccl else None,
        **{name: _version(name) for name in _DISTRIBUTIONS},
    }


def _calls(device: torch.device, config: Config) -> dict[str, Any]:
    """The kernel that each kind of call gets, every kernel's objections, and its trials."""
    allowed = selection.allowed_by(config.backend or "auto", config.backend is None)
    usual = Traits(hardware_of(device), torch.bfloat16, 128, 128)
    usual = usual._replace(deterministic=bool(config.deterministic))
    chosen: dict[str, str | None] = dict.fromkeys(CALLS)
    backends: dict[str, dict[str, dict[str, list[str]]]] = {"fused": {}, "flash": {}, "sdpa": {}}
    trials: dict[str, dict[str, dict[str, Any]]] = {}
    for name, (shape, changes) in CALLS.items():
        request = Request(usual._replace(**changes), shape, 1, 32, 8)
        for kernel in selection.in_order(request):
            reasons = selection.objections_under(allowed, kernel, request)
            backends[kernel.backend].setdefault(kernel.name, {})[name] = reasons
            if verdict := trial.verdicts.get((kernel, trial.kind_of(kernel, request))):
                trials.setdefault(kernel.name, {})[name] = verdict._asdict()
            if not reasons and chosen[name] is None:
                chosen[name] = kernel.name
    return {"chosen": chosen, "backends": backends, "trials": trials}


def _mixers(device: torch.device, with_trials: bool) -> dict[str, dict[str, str]]:
    """The kernel that each gets. A trial compiles it, which for fla's takes minutes."""
    dtype, found = torch.bfloat16, {}
    for name, mixer in MIXERS.items():
        kind = Kind(mixer.sizes(dtype), mixer.is_delta_rule, dtype, device)
        found[name] = mixer_kernels.recurrent_choice(kind, with_trials)
    convolution = ConvolutionKind(MIXERS["mamba2"].channels, WIDTH, True, True, dtype, device)
    found["convolution"] = mixer_kernels.convolution_choice(convolution, with_trials)
    found |= sparse.choices(sparse.Sizes(), False, dtype, device, with_trials)
    return {name: {"kernel": x.kernel.name, "detail": x.detail} for name, x in found.items()}


def _survey(config: Config, mixer_trials: bool = False) -> dict[str, Any]:
    # A tensor's device has an index, and the mixers' kernels need it.
    device = torch.empty(0, device="cuda" if torch.cuda.is_available() else "cpu").device
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    library = cudnn.versions()
    problems = {
        "cudnn_frontend": library if isinstance(library, str) else None,
        "transformer_engine": transformer_engine.why_unavailable(),
    }
    return {
        "versions": _versions(),
        "hardware": {"kind": str(hardware_of(device)), "gpus": gpus},
        **{name: {"available": why is None, "reason": why} for name, why in problems.items()},
        "flash_attn": flash.report(),
        **_calls(device, config),
        "mixers": _mixers(device, mixer_trials),
    }


@dataclass(frozen=True)
class _ImportWatch:
    """Tells the parent which library is being loaded, and keeps out those that have crashed."""

    parent: Connection
    crashed: Mapping[str, str]

    def find_spec(self, name: str, *_: Any) -> None:
        library = name.partition(".")[0]
        if library in self.crashed:
            raise ImportError(self.crashed[library])
        if library in _NATIVE:
            self.parent.send(library)


def _serve(parent: Connection, crashed: Mapping[str, str], *arguments: Any) -> None:
    os.dup2(2, 1)  # Libraries print as they load, which would spoil the JSON.
    sys.meta_path.insert(0, _ImportWatch(parent, crashed))
    parent.send(_survey(*arguments))


def survey(config: Config, mixer_trials: bool = False) -> dict[str, Any]:
    """A mismatched extension can end its process, so the survey is then rerun without it."""
    context, crashed = multiprocessing.get_context("spawn"), dict[str, str]()
    while True:
        ours, theirs = context.Pipe(duplex=False)
        process = context.Process(target=_serve, args=(theirs, crashed, config, mixer_trials))
        process.start()
        theirs.close()
        last: Any = None
        try:
            while not isinstance(last, dict):
                last = ours.recv()
        except EOFError:
            pass
        process.join()
        if isinstance(last, dict):
            return last
        if last is None:
            raise ChildProcessError(f"torch itself fails here (exit code {process.exitcode}).")
        crashed[last] = f"using {last} ends the process with exit code {process.exitcode}"
