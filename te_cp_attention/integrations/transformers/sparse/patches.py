"""Find a model's sparse layers, and patch their class and the functions of their source file.

The patches serve every model of that type in the process. A model with another
`attn_implementation` passes straight through them.
"""

import sys
from functools import partial, wraps
from typing import Any

from ....adapters import transformers_sparse as names
from ..forwards import NAME
from ..inputs import Call
from ..objections import sparse_layers_of
from . import functions
from .calls import call_layer
from .masks import counts_mask
from .running import running_layer

_FUNCTIONS: dict[str, dict[str, Call]] = {
    "tokens": {
        names.PREPARE_KEYS: functions.keep_keys,
        names.SELECT_TOKENS: functions.select_tokens,
        names.CHOSEN_MASK: functions.keep_chosen,
    },
    "groups": {
        names.PREPARE_GROUPS: functions.gather_groups,
        names.SELECT_GROUPS: functions.select_groups,
        names.CHOSEN_MASK: functions.keep_chosen,
    },
    "pooled": {names.COMPRESS: functions.compress, names.SELECT_GROUPS: functions.select_pooled},
}
_PATCHED = "_te_cp_sparse"


def _stock_class(layer: Any) -> Any:
    """The first that has a `forward`, under all that derive from it."""
    return [kind for kind in type(layer).__mro__ if "forward" in vars(kind)][-2]


def _source_of(kind: type) -> dict[str, Any]:
    return getattr(sys.modules.get(kind.__module__), "__dict__", {})


def eager_attention_of(layer: Any) -> Call | None:
    """None unless it is a sparse layer whose calls we see."""
    is_ours = hasattr(type(layer), _PATCHED) and names.is_sparse(layer)
    return _source_of(_stock_class(layer))[names.EAGER] if is_ours else None


def take_over_sparse_layers(model: Any) -> None:
    for layer in sparse_layers_of(model):
        source = _source_of(kind := _stock_class(layer))
        if _PATCHED not in source:
            if (kind_of_file := names.kind_of_file(source)) is None:
                raise NotImplementedError(
                    f"attn_implementation={NAME!r} cannot run the sparse attention of "
                    f"{model.config.model_type} models: {names.why_not(layer)}. Use "
                    "attn_implementation='eager', without context parallelism."
                )
            _patch_source(source, kind_of_file)
        if _PATCHED not in vars(kind):
            _patch_layer(kind)


def _either(ours: Call, plain: Call) -> Call:
    @wraps(plain)
    def function(*args: Any, **kwargs: Any) -> Any:
        call = running_layer()
        return plain(*args, **kwargs) if call is None else ours(call, plain, *args, **kwargs)

    return function


def _patch_source(source: dict[str, Any], kind_of_file: str) -> None:
    plain = source[names.COUNTS_MASK]
    source[names.COUNTS_MASK] = wraps(plain)(partial(counts_mask, plain, kind_of_file == "pooled"))
    for name, ours in _FUNCTIONS[kind_of_file].items():
        source[name] = _either(ours, source[name])
    source[_PATCHED] = True


def _patch_layer(kind: Any) -> None:
    def call(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call_layer(layer, super(kind, layer).__call__, args, kwargs)

    kind.__call__ = call
    if hasattr(kind, names.EXPAND):
        setattr(kind, names.EXPAND, _either(functions.keep_latents, getattr(kind, names.EXPAND)))
    setattr(kind, _PATCHED, True)
