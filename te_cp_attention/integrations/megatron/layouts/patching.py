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

from te_cp_attention.adapters import megatron as adapter
from te_cp_attention.integrations.imports import after_import, rebind, replace_everywhere
from te_cp_attention.integrations.megatron.errors import WHOLE_ROW, cannot_follow
from te_cp_attention.integrations.megatron.layouts import (
    checks,
    objections,
    recent,
    reports,
    rolling,
    rotary,
    slicers,
)
from te_cp_attention.integrations.megatron.layouts.calls import (
    KNOWN_RELEASES,
    PatchedCall,
    size_and_rank,
)
from te_cp_attention.integrations.megatron.layouts.cuts import is_whole_row
from te_cp_attention.layout import ZIGZAG

Function = Callable[..., Any]

_followed: list[str] = []


class _Target(NamedTuple):
    module: str  # below megatron.core
    name: str
    replacement: Callable[[PatchedCall], Any]
    # All of them, since one that we do not know may change the meaning; or some, and then "...".
    # Those that only some releases have end in "?".
    parameters: str
    callers: tuple[str, ...] = ()  # modules that must have imported it
    is_optional: bool = False  # Only some releases have the function.


_ROPE, _MLA = "models.common.embeddings.rope_utils", "transformer.multi_latent_attention"
_FUSED_MLA, _MTP = "fusions.fused_mla_yarn_rope_apply", "transformer.multi_token_prediction"
_BATCH = "self input_ids labels packed_seq_params ..."
_HOW_TO_CUT = (
    "dynamic_cp? dynamic_cp_group_func? is_hybrid_cp? hybrid_cp_group_func? "
    "use_per_sequence_balancing?"
)

_DOORS = [
    _Target("models.gpt.gpt_model", "GPTModel.forward", checks.check_batch, _BATCH),
    _Target("models.gpt.gpt_model", "GPTModel.build_schedule_plan", checks.check_batch, _BATCH),
]
_HYBRID_DOOR = _Target(
    adapter.HYBRID_MODEL, "HybridModel.forward", checks.check_hybrid_batch, _BATCH
)
# What finds a pack's tokens by its offsets.
_READERS = [
    _Target(
        _ROPE,
        "apply_rotary_pos_emb",
        rotary.rotate,
        "t freqs config cu_seqlens mscale cp_group mla_rotary_interleaved? inverse? "
        "mla_output_remove_interleaving? max_seqlen?",
        ("transformer.attention", _MLA),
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
    _Target(
        _MTP,
        "roll_tensor",
        rolling.roll,
        "tensor shifts dims cp_group packed_seq_params return_sum? cp_layout? fill_value?",
    ),
]
_THD_SLICER = _Target(
    "utils",
    "get_thd_batch_on_this_cp_rank",
    slicers.cut_thd_batch,
    "batch cu_seqlens cu_seqlens_padded max_seqlen cp_size cp_rank",
    is_optional=True,
)
_SLICERS = [
    _Target(
        "utils",
        "get_batch_on_this_cp_rank",
        slicers.cut_batch,
        f"batch cp_group use_contiguous_cp? {_HOW_TO_CUT}",
    ),
    _THD_SLICER,
    _Target(
        "context_parallel.utils",
        "get_batches_on_this_cp_rank",
        slicers.cut_batches,
        "batch boundary_layout cp_group additional_layouts sequence_parallel tp_group tp_cp_group "
        f"tokens_per_sample {_HOW_TO_CUT}",
        is_optional=True,
    ),
    _Target(
        _ROPE,
        "get_pos_emb_on_this_cp_rank",
        rotary.cut_table,
        "pos_emb seq_dim cp_group",
        ("models.common.embeddings.rotary_pos_embedding",),
    ),
]
_ZIGZAG_SLICER = _Target("utils", "get_batch_on_this_cp_rank", slicers.note_cut, "batch ...")
# These cut each document in zigzag, with a kernel of TE's.
_SLICERS_THAT_NEED_TE = [
    _THD_SLICER,
    *(
        _Target("utils", name, slicers.cut_documents, "batch cp_group", is_optional=True)
        for name in (
            "get_sft_batch_on_this_cp_rank",  # its name in megatron-core 0.18
            "_get_batch_on_this_cp_rank_per_document_balancing",
        )
    ),
]
_WHOLE_ROW_SLICERS = (
    "get_pretrain_batch_on_this_cp_rank",  # its name in megatron-core 0.18
    "_get_batch_on_this_cp_rank_per_sequence_balancing",
)

# Whoever calls these on a batch that we have cut has gone round us.
_ZIGZAG_ONLY = {
    f"megatron.core.{_ROPE}": ("_apply_rotary_pos_emb_thd", "fused_apply_rotary_pos_emb_thd"),
    "megatron.training.distillation.utils": ("slice_tensor_for_cp_rank", "reassemble_cp_sequence"),
}


def followed_layout() -> str | None:
    """The layout that Megatron is patched for, unless that is its own zigzag."""
    return _followed[0] if _followed and _followed[0] != ZIGZAG else None


def guard_whole_row_slicer() -> None:
    """Keep Megatron from cutting a pack in a way that its offsets would not show.

    This is never undone, since our attention may outlive the switch, or be there without it.
    """
    for name in _WHOLE_ROW_SLICERS:
        original = getattr(_module("utils"), name, None)
        if original is not None and not hasattr(original, "te_cp_guard"):
            guard = _calling(original, ZIGZAG, slicers.cut_whole_row)
            vars(guard)["te_cp_guard"] = True
            rebind({original: guard})


def impose(layout: str, undo: ExitStack) -> None:
    """Zigzag suits any release: only a pack that was cut as a whole row needs one that we know."""
    guard_whole_row_slicer()
    wanted = [*_DOORS, *_READERS, *([_ZIGZAG_SLICER] if layout == ZIGZAG else _SLICERS)]
    if layout == ZIGZAG and getattr(_module("utils"), "tex", None) is None:
        wanted += _SLICERS_THAT_NEED_TE
    if adapter.is_known_release():
        wanted.append(_HYBRID_DOOR)
    wanted = [target for target in wanted if not target.is_optional or _exists(target)]
    differences = {target: found for target in wanted if (found := _difference(target))}
    why_not = _described(list(differences.values())) if differences else None
    if why_not and layout != ZIGZAG:
        raise cannot_follow(layout, why_not, f"Use megatron-core {KNOWN_RELEASES}")
    functions = {}
    for target in wanted:
        if target in differences or (why_not and target in _READERS):
            continue
        owner, name = _owner_and_name(target)
        original = getattr(owner, name)
        following = _following(original, layout, target.replacement, why_not)
        if isinstance(owner, type):
            setattr(owner, name, following)
            undo.callback(setattr, owner, name, original)
        else:
            functions[original] = following
    replace_everywhere(functions, undo)
    _followed.append(layout)
    undo.callback(_followed.clear)
    undo.callback(recent.forget)
    for module, names in _ZIGZAG_ONLY.items():
        after_import(module, functools.partial(_forbid, module, names, layout, undo), undo)
    after_import(reports.TRAINING, functools.partial(_share_reports, layout, undo), undo)
    if layout == ZIGZAG:
        return
    refuse = functools.partial(objections.refuse_part, layout)
    undo.callback(torch_hooks.register_module_module_registration_hook(refuse).remove)


def follows_whole_rows() -> bool:
    return _followed == [ZIGZAG]


def _described(differences: list[str]) -> str:
    from megatron.core import __version__

    return (
        f"megatron-core {__version__} differs from {KNOWN_RELEASES} where those assume zigzag: "
        + "; ".join(differences)
    )


def _exists(target: _Target) -> bool:
    try:
        return hasattr(*_owner_and_name(target))
    except ImportError:
        return False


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
    found, listed = set(inspect.signature(function).parameters), target.parameters.split()
    odd = {name for name in listed if name.isidentifier()} - found
    if "..." not in listed:
        odd |= found - {name.rstrip("?") for name in listed}
    if rest := inspect.getfullargspec(inspect.unwrap(function)).varargs:
        odd.add(f"*{rest}")
    if odd:
        return f"{target.module}.{target.name} has lost or gained {', '.join(sorted(odd))}"
    for name, imported in callers.items():
        if imported.get(target.name) is not function:
            return f"{name} does not use {target.module}.{target.name}"
    return None


def _forbid(module: str, names: tuple[str, ...], layout: str, undo: ExitStack) -> None:
    def refuse(call: PatchedCall) -> Any:
        offsets = call.get("cu_seqlens")
        is_recut = recent.last_cut_a_pack() if offsets is None else is_whole_row(offsets)
        if layout == ZIGZAG and not is_recut:
            return call.proceed()
        if (call.get("cp_size") or size_and_rank(call.get("cp_group"))[0]) > 1:
            what = f"{module}.{call.original.__name__} was called, which assumes zigzag"
            raise cannot_follow(WHOLE_ROW if layout == ZIGZAG else layout, what)
        return call.proceed()

    found = [getattr(sys.modules[module], name, None) for name in names]  # Some need TE.
    functions = filter(inspect.isfunction, found)
    replace_everywhere({f: _following(f, layout, refuse) for f in functions}, undo)


def _share_reports(layout: str, undo: ExitStack) -> None:
    original = getattr(sys.modules[reports.TRAINING], "evaluate", None)
    if original and "forward_step_func" in inspect.signature(original).parameters:
        replace_everywhere({original: _following(original, layout, reports.evaluate)}, undo)


def _calling(
    original: Function,
    layout: str,
    replacement: Callable[[PatchedCall], Any],
    why_not: str | None = None,
) -> Function:
    signature = inspect.signature(original)
    catch_alls = [x.name for x in signature.parameters.values() if x.kind is x.VAR_KEYWORD]

    @functools.wraps(original)
    def calling(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = bound.arguments
        for name in catch_alls:  # Frameworks replace these functions with their own.
            arguments |= arguments.pop(name)
        return replacement(PatchedCall(layout, original, arguments, why_not))

    return calling


def _following(
    original: Function,
    layout: str,
    replacement: Callable[[PatchedCall], Any],
    why_not: str | None = None,
) -> Function:
    def unless_disabled(call: PatchedCall) -> Any:
        """Someone may have kept the patched function past `disable`."""
        return replacement(call) if _followed == [layout] else call.proceed()

    return _calling(original, layout, unless_disabled, why_not)
