"""Read the parameters of a release's functions, and match them with our names for them."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

# Upstream's other spellings of the names that this package uses.
_RENAMES = {"softmax_lse": "lse", "is_causal": "causal"}

_FORWARD_NAMES = frozenset(
    {"q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"}
    | {"softmax_scale", "causal", "window_size", "window_size_left", "window_size_right"}
    | {"softcap", "dropout_p", "alibi_slopes"}
)
_BACKWARD_NAMES = _FORWARD_NAMES | {"dout", "out", "lse", "dq", "dk", "dv"}
_BACKWARD_NAMES |= {"deterministic", "rng_state"}

# Parameters that we never use, but that some release requires.
_IDLE_VALUES: dict[str, Any] = {
    "return_softmax": False,
    **dict.fromkeys(("out", "qv", "k_new", "v_new", "cu_seqlens_k_new", "leftpad_k")),
    **dict.fromkeys(("seqused_q", "seqused_k", "sequed_q", "sequed_k")),
    **dict.fromkeys(("block_table", "page_table", "kv_batch_idx")),
    **dict.fromkeys(("rotary_cos", "rotary_sin", "seqlens_rotary")),
    **dict.fromkeys(("q_descale", "k_descale", "v_descale")),
}


@dataclass(frozen=True, eq=False)
class Entry:
    """One upstream function, ready to be called with keywords."""

    name: str
    function: Callable[..., Any]
    required: Mapping[str, bool]  # every named parameter, in order
    spelling: Mapping[str, str]  # our name -> upstream's, for what the function can carry
    fixed: Mapping[str, Any]  # passed on every call
    unknown: tuple[str, ...]  # required, and we do not know what to pass

    def carries(self, name: str) -> bool:
        if name == "window_size" and name not in self.spelling:
            return "window_size_left" in self.spelling and "window_size_right" in self.spelling
        return name in self.spelling

    def __str__(self) -> str:
        shown = (name if required else f"{name}=..." for name, required in self.required.items())
        return f"{self.name}({', '.join(shown)})"


@dataclass(frozen=True, eq=False)
class Interface:
    """The four calls of a release. From FA3 on, dense and varlen share a function."""

    generation: int
    forward: Entry
    varlen_forward: Entry
    backward: Entry | None
    varlen_backward: Entry | None

    def entry(self, *, varlen: bool, backward: bool) -> Entry | None:
        if backward:
            return self.varlen_backward if varlen else self.backward
        return self.varlen_forward if varlen else self.forward


def read_interface(module: Any) -> Interface | None:
    """None if `module` has no forward function under a name that flash-attn has used."""
    forward = _read_entry(module, "_flash_attn_forward", _FORWARD_NAMES)
    if forward is not None:
        backward = _read_entry(module, "_flash_attn_backward", _BACKWARD_NAMES)
        only_in_fa2 = {"dropout_p", "return_softmax", "alibi_slopes"}
        return Interface(
            2 if only_in_fa2 & forward.required.keys() else 3,
            forward,
            _read_entry(module, "_flash_attn_varlen_forward", _FORWARD_NAMES) or forward,
            backward,
            _read_entry(module, "_flash_attn_varlen_backward", _BACKWARD_NAMES) or backward,
        )
    forward = _read_entry(module, "_flash_attn_fwd", _FORWARD_NAMES)
    if forward is None:
        return None
    backward = _read_entry(module, "_flash_attn_bwd", _BACKWARD_NAMES)
    return Interface(4, forward, forward, backward, backward)


def _read_entry(module: Any, name: str, our_names: frozenset[str]) -> Entry | None:
    function = getattr(module, name, None)
    if function is None:
        return None
    required = _read_parameters(function)
    spelling, fixed, unknown = {}, {}, []
    for parameter, is_required in required.items():
        ours = _RENAMES.get(parameter, parameter)
        if ours in our_names:
            spelling[ours] = parameter
        elif parameter == "return_lse":
            fixed[parameter] = True
        elif is_required and parameter in _IDLE_VALUES:
            fixed[parameter] = _IDLE_VALUES[parameter]
        elif is_required:
            unknown.append(parameter)
    return Entry(name, function, required, spelling, fixed, tuple(unknown))


def _read_parameters(function: Any) -> dict[str, bool]:
    """Name -> whether it is required. `**kwargs` carries nothing: it may swallow a feature."""
    # A torch.library operator shows only (*args, **kwargs) to `inspect`.
    operator = getattr(function, "_opoverload", None) or getattr(function, "default", function)
    schema = getattr(operator, "_schema", None)
    if schema is not None:
        return {argument.name: not argument.has_default_value() for argument in schema.arguments}
    return {
        parameter.name: parameter.default is parameter.empty
        for parameter in inspect.signature(
            getattr(function, "_init_fn", function)
        ).parameters.values()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }
