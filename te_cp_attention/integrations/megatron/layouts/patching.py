"""Put the replacements in place, if this release of Megatron is as we know it."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any, NamedTuple

from torch.nn.modules import module as torch_hooks

from te_cp_attention.integrations.imports import after_import
from te_cp_attention.integrations.megatron.errors import cannot_follow
from te_cp_attention.integrations.megatron.layouts import (
    admission,
    obstacles,
    rolling,
    rotary,
    slicers,
)
from te_cp_attention.integrations.megatron.layouts.calls import Call, size_and_rank

Function = Callable[..., Any]

_followed: list[str] = []


class _Target(NamedTuple):
    module: str  # below megatron.core
    name: str
    replacement: Callable[[Call], Any]
    # All of them, since one that we do not know may change the meaning; or some, and then "...".
    parameters: str
    callers: tuple[str, ...] = ()  # modules that must have imported it


_ROPE, _MLA = "models.common.embeddings.rope_utils", "transformer.multi_latent_attention"
_FUSED_MLA, _MTP = "fusions.fused_mla_yarn_rope_apply", "transformer.multi_token_prediction"
_ROTATE = "t freqs config cu_seqlens mscale cp_group"
_ROLL = "tensor shifts dims cp_group packed_seq_params"
_BATCH = "self input_ids labels packed_seq_params ..."

_IN_BOTH = [
    _Target("models.gpt.gpt_model", "GPTModel.forward", admission.admit, _BATCH),
    _Target("models.gpt.gpt_model", "GPTModel.build_schedule_plan", admission.admit, _BATCH),
    _Target(
        _ROPE,
        "get_pos_emb_on_this_cp_rank",
        rotary.cut_table,
        "pos_emb seq_dim cp_group",
        ("models.common.embeddings.rotary_pos_embedding",),
    ),
    _Target(
        _FUSED_MLA,
        "fused_apply_mla_rope_for_q",
        rotary.rotate_latent_queries,
        "t cos sin qk_head_dim emb_dim cu_seqlens_q cp_rank cp_size rotary_interleaved",
        (_MLA,),
    ),
    _Target(
        _FUSED_MLA,
        "fused_apply_mla_rope_for_kv",
        rotary.rotate_latent_keys,
        "kv k_pos_emb cos sin emb_dim k_dim v_dim cu_seqlens_kv cp_rank cp_size rotary_interleaved",
        (_MLA,),
    ),
]
_RELEASES = {
    "0.16": [
        _Target("utils", "get_batch_on_this_cp_rank", slicers.cut_batch, "batch cp_group"),
        _Target(
            "utils",
            "get_thd_batch_on_this_cp_rank",
            slicers.cut_thd_batch,
            "batch cu_seqlens cu_seqlens_padded max_seqlen cp_size cp_rank",
        ),
        _Target(
            _ROPE, "apply_rotary_pos_emb", rotary.rotate, _ROTATE, ("transformer.attention", _MLA)
        ),
        _Target(_MTP, "roll_tensor", rolling.roll, _ROLL, ("models.gpt.gpt_model",)),
        *_IN_BOTH,
    ],
    "0.21": [
        _Target(
            "utils",
            "get_batch_on_this_cp_rank",
            slicers.cut_batch,
            "batch dynamic_cp cp_group dynamic_cp_group_func use_per_sequence_balancing "
            "use_contiguous_cp",
        ),
        _Target(
            "context_parallel.utils",
            "get_batches_on_this_cp_rank",
            slicers.cut_batches,
            "batch boundary_layout dynamic_cp cp_group additional_layouts dynamic_cp_group_func "
            "use_per_sequence_balancing sequence_parallel tp_group tp_cp_group tokens_per_sample",
        ),
        _Target(
            _ROPE,
            "apply_rotary_pos_emb",
            rotary.rotate,
            f"{_ROTATE} mla_rotary_interleaved inverse mla_output_remove_interleaving max_seqlen",
            ("transformer.attention", _MLA),
        ),
        _Target(_MTP, "roll_tensor", rolling.roll, f"{_ROLL} return_sum cp_layout fill_value"),
        *_IN_BOTH,
    ],
}

# Nothing that we patch still calls these under CP, so whoever does has gone round us.
_ZIGZAG_ONLY = {
    f"megatron.core.{_ROPE}": ("_apply_rotary_pos_emb_thd", "fused_apply_rotary_pos_emb_thd"),
    "megatron.training.distillation.utils": ("slice_tensor_for_cp_rank", "reassemble_cp_sequence"),
}


def followed_layout() -> str | None:
    """The layout that Megatron is patched for."""
    return _followed[0] if _followed else None


def impose(layout: str, undo: ExitStack) -> None:
    functions = {}
    for target in _targets(layout):
        owner, name = _owner_and_name(target)
        original = getattr(owner, name)
        following = _following(original, layout, target.replacement)
        if isinstance(owner, type):
            setattr(owner, name, following)
            undo.callback(setattr, owner, name, original)
        else:
            functions[original] = following
    _replace(functions, undo)
    for module, names in _ZIGZAG_ONLY.items():
        after_import(module, functools.partial(_forbid, module, names, layout, undo), undo)
    refuse = functools.partial(obstacles.refuse_part, layout)
    undo.callback(torch_hooks.register_module_module_registration_hook(refuse).remove)
    _followed.append(layout)
    undo.callback(_followed.clear)


def _targets(layout: str) -> list[_Target]:
    from megatron.core import __version__

    differences = {
        release: [found for target in targets if (found := _difference(target))]
        for release, targets in _RELEASES.items()
    }
    nearest = min(differences, key=lambda release: len(differences[release]))
    if differences[nearest]:
        what = (
            f"megatron-core {__version__} differs from {nearest} where that assumes zigzag: "
            + "; ".join(differences[nearest])
        )
        raise cannot_follow(layout, what, f"Use megatron-core {' or '.join(_RELEASES)}")
    return _RELEASES[nearest]


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"megatron.core.{name}")


def _owner_and_name(target: _Target) -> tuple[Any, str]:
    *path, name = target.name.split(".")
    return functools.reduce(getattr, path, _module(target.module)), name


def _difference(target: _Target) -> str | None:
    try:
        function = getattr(*_owner_and_name(target))
        callers = {name: vars(_module(name)) for name in target.callers}
    except (ImportError, AttributeError):
        return f"{target.module}.{target.name} is missing"
    found, known = set(inspect.signature(function).parameters), set(target.parameters.split())
    if odd := known - found - {"..."} if "..." in known else known ^ found:
        return f"{target.module}.{target.name} has lost or gained {', '.join(sorted(odd))}"
    for name, imported in callers.items():
        if imported.get(target.name) is not function:
            return f"{name} does not use {target.module}.{target.name}"
    return None


def _forbid(module: str, names: tuple[str, ...], layout: str, undo: ExitStack) -> None:
    def refuse(call: Call) -> Any:
        if (call.get("cp_size") or size_and_rank(call.get("cp_group"))[0]) > 1:
            what = f"{module}.{call.original.__name__} was called, which assumes zigzag"
            raise cannot_follow(layout, what)
        return call.proceed()

    found = [getattr(sys.modules[module], name, None) for name in names]  # Some need TE.
    _replace({f: _following(f, layout, refuse) for f in filter(inspect.isfunction, found)}, undo)


def _following(original: Function, layout: str, replacement: Callable[[Call], Any]) -> Function:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def following(*args: Any, **kwargs: Any) -> Any:
        if followed_layout() != layout:  # Someone has kept this past `disable`.
            return original(*args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return replacement(Call(layout, original, bound.arguments))

    return following


def _replace(functions: dict[Function, Function], undo: ExitStack) -> None:
    _rebind(functions)
    undo.callback(_rebind, {new: old for old, new in functions.items()})


def _rebind(functions: dict[Function, Function]) -> None:
    """In every module, since Megatron and the script may have imported them by name already."""
    by_id = {id(old): new for old, new in functions.items()}  # Not every global can be hashed.
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # without waking a lazy module
            names.update({k: by_id[id(v)] for k, v in list(names.items()) if id(v) in by_id})
