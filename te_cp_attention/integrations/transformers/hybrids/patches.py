"""Find a model's mixers, and patch their class and the functions of their source file.

The patches serve every model of that type in the process. They act only on a mask of ours, so a
model with another `attn_implementation` passes straight through.
"""

import sys
from functools import partial, update_wrapper
from typing import Any

import torch

from ....adapters.transformers import (
    CONVOLUTION,
    CONVOLUTION_LAYER,
    DELTA_RULES,
    MAMBA2_FUSED,
    MAMBA2_SCAN,
    MIXER_MASK,
)
from ..forwards import MIXER, is_mixer, running_mixer
from ..inputs import Call
from ..objections import layer_types, text_modules
from . import functions
from .calls import call_mixer
from .masks import mixer_mask

_RECURRENCES = *DELTA_RULES, MAMBA2_SCAN
_FUNCTIONS: dict[str, Call] = {
    CONVOLUTION: functions.convolution,
    **dict.fromkeys(DELTA_RULES, functions.delta_rule),
    MAMBA2_SCAN: functions.mamba2,
    MAMBA2_FUSED: functions.not_fused,
}
_PATCHED = "_te_cp_patched"


def take_over_mixers(model: Any) -> None:
    """A mixer is a module with a convolution, from a file whose functions we can replace."""
    has_convolution_layers = CONVOLUTION_LAYER in layer_types(model.config)
    for module in text_modules(model, model.config):
        if is_mixer(module) or not any(isinstance(x, torch.nn.Conv1d) for x in module.children()):
            continue
        for kind in type(module).__mro__:
            names = getattr(sys.modules.get(kind.__module__), "__dict__", {})
            recurs = any(name in names for name in _RECURRENCES)
            # Jamba's file has the convolution too, but then a scan of another kind.
            if CONVOLUTION in names and MIXER_MASK in names and (recurs or has_convolution_layers):
                _patch_source(names)
                _patch_class(kind, recurs)
                break


def _patch_source(names: dict[str, Any]) -> None:
    if _PATCHED in names:
        return
    names[_PATCHED] = True
    names[MIXER_MASK] = _like(names[MIXER_MASK], partial(mixer_mask, names[MIXER_MASK]))
    for name in _FUNCTIONS.keys() & names.keys():
        names[name] = _like(names[name], partial(_either, _FUNCTIONS[name], names[name]))


def _like(plain: Call, patch: Call) -> Call:
    """With the `kernels` package `plain` is a module, whose attributes must not be copied."""
    return update_wrapper(patch, plain, updated=())


def _either(ours: Call, plain: Call, /, *args: Any, **kwargs: Any) -> Any:
    call = running_mixer()
    return plain(*args, **kwargs) if call is None else ours(call, *args, **kwargs)


def _patch_class(kind: Any, recurs: bool) -> None:
    """Not its `forward`, which a hub kernel replaces."""

    def call(mixer: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call_mixer(mixer, super(kind, mixer).__call__, args, kwargs)

    kind.__call__ = call
    setattr(kind, MIXER, recurs)
