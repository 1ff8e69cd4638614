"""Find a model's mixers, and patch their class and the functions of their source file.

The patches serve every model of that type in the process. They act only on a mask of ours, so a
model with another `attn_implementation` passes straight through.
"""

import sys
from functools import partial, update_wrapper, wraps
from typing import Any

import torch

from ....adapters.transformers import (
    CONVOLUTION,
    CONVOLUTION_LAYER,
    DELTA_RULES,
    MAMBA2_FUSED,
    MAMBA2_SCAN,
    MIXER_MASK,
    NGRAM_SHIFT,
    NGRAM_TABLE,
)
from ..calls import call_model
from ..forwards import MIXER, is_mixer, mark_of, running_mixer
from ..inputs import Call
from ..objections import has_only_mixers, layer_types, text_modules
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


def _source_of(kind: type) -> dict[str, Any]:
    return getattr(sys.modules.get(kind.__module__), "__dict__", {})


def _stock_class(module: Any) -> Any:
    """The class that gives it a `forward` from a file with our functions, or None."""
    kinds = [kind for kind in type(module).__mro__ if "forward" in vars(kind)]
    return next((x for x in kinds if {CONVOLUTION, MIXER_MASK} <= _source_of(x).keys()), None)


def take_over_mixers(model: Any) -> None:
    """A mixer is a module with a convolution, from a file whose functions we can replace."""
    has_convolution_layers = CONVOLUTION_LAYER in layer_types(model.config)
    for module in text_modules(model, model.config):
        is_new = not is_mixer(module) and torch.nn.Conv1d in map(type, module.children())
        if is_new and (kind := _stock_class(module)):
            recurs = any(name in _source_of(kind) for name in _RECURRENCES)
            # Jamba's file has the convolution too, but then a scan of another kind.
            if recurs or has_convolution_layers:
                _patch_source(_source_of(kind))
                _patch_mixer(kind, recurs)
                if hasattr(table := getattr(module, NGRAM_TABLE, None), NGRAM_SHIFT):
                    _patch_ngrams(type(table))
    if model.can_generate() and has_only_mixers(model) and (kind := _stock_class(model)):
        _patch_head(kind)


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


def _patch_mixer(kind: Any, recurs: bool) -> None:
    """Not its `forward`, which a hub kernel replaces."""

    def call(mixer: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call_mixer(mixer, super(kind, mixer).__call__, args, kwargs)

    kind.__call__ = call
    setattr(kind, MIXER, recurs)


def _patch_ngrams(kind: Any) -> None:
    """Their look back counts as that mixer's recurrence, so a mixer that skips it is refused."""
    plain = getattr(kind, NGRAM_SHIFT)

    def shift(*args: Any, **kwargs: Any) -> Any:
        return _either(functions.earlier_tokens, plain, *args, **kwargs)

    setattr(kind, NGRAM_SHIFT, shift)


def _patch_head(kind: Any) -> None:
    """PEFT calls a head's `forward` directly, and in 5.17 Mamba2's hands its decoder no marker."""
    if _PATCHED in vars(kind):
        return
    plain = kind.forward

    @wraps(plain)
    def forward(head: Any, /, *args: Any, **kwargs: Any) -> Any:
        if mark_of(head) is not None:  # Under context parallelism its guard has seen the call.
            return plain(head, *args, **kwargs)
        return call_model(head, partial(plain, head), args, kwargs)

    kind.forward = forward
    setattr(kind, _PATCHED, True)
