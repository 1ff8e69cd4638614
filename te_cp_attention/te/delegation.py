"""Hand the calls that only TransformerEngine (TE) can run to its own attention module."""

import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from enum import Enum
from functools import cache, partial
from numbers import Number
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..adapters import transformer_engine
from ..arguments import flag, refusal, shown, tensor
from ..host_values import holds, unwatched
from ..layout import BALANCED, CONTIGUOUS
from ..runtime.agreement import (
    DIRECTION,
    PATH,
    agreement,
    backward_of,
    is_checked,
    sharing_errors,
)
from ..runtime.fingerprints import Facts, checksum_of
from ..runtime.groups import Ranks, comm_type_for, ranks_of
from .settings import layout_of
from .tensors import unread_masks
from .unread import Sight, check_unread

logger = logging.getLogger("te_cp_attention")

FP8 = "FP8 attention"
# TE's MultiheadAttention writes these on its core attention before each call.
_QUANTIZER_ROLES = "output_quantizer_role", "grad_input_quantizer_role"
# The options that older releases of TE lack, each with the value that means "off".
_NEWER_OPTIONS = {
    "bottom_right_diagonal": None,
    "softcap": 0.0,
    "softmax_type": "vanilla",
    "return_max_logit": False,
    "name": None,
}


def feature_of(
    layers: Sequence[Any],
    inference_params: Any,
    score_mod: Any,
    fp8_output: bool | None,
    bf16_backward: bool | None,
) -> str | None:
    """What makes this call TE's, if anything. Every call pays for this, so it stays small."""
    fp8_output, bf16_backward = flag("fp8_output", fp8_output), flag("bf16_backward", bf16_backward)
    if transformer_engine.wants_fp8_attention(layers):
        return FP8
    if inference_params is not None:
        return "A KV cache (inference_params)"
    if score_mod is not None:
        if not callable(score_mod):
            raise refusal("score_mod", score_mod, "a function, or None")
        return "score_mod"
    if fp8_output or bf16_backward:
        return f"{FP8} ({'fp8_output' if fp8_output else 'bf16_backward'}=True)"
    return None


class Delegate:
    """TE's module for one of ours, the `owner`, built by the first call that needs it.

    It is no submodule: that would add `state_dict` keys, and TE's layers would hand it a
    `cp_comm_type` of "auto". So each call copies the owner's current settings to it.
    """

    def __init__(self) -> None:
        self.module: Any = None
        self._options: dict[str, Any] = {}
        self._loaded_state: Any = None  # from a checkpoint, until there is a module to take it
        self._stream: Any = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Delegate":
        """Only the FP8 history: TE's module holds groups, and the next call builds another."""
        twin = Delegate()
        twin._loaded_state = deepcopy(
            self._loaded_state if self.module is None else self.fp8_state()
        )
        return twin

    def adopt(self, owner: Any, module: Any) -> None:
        """Use an existing module of the owner's settings, and so keep its FP8 history."""
        del module.softmax_offset  # The owner has the only sinks, and lends them for each call.
        self.module, self._options = module, _options_of(owner, owner.v_head_dim)

    def fp8_state(self) -> Tensor:
        state = self._loaded_state if self.module is None else self.module.get_extra_state()
        if isinstance(state, Tensor):
            return state
        return torch.empty(0, dtype=torch.uint8, device="cpu")

    def load_fp8_state(self, state: Any) -> None:
        if self.module is None:
            self._loaded_state = state
        else:
            self.module.set_extra_state(state)

    def prepared(self, owner: Any, feature: str, v_head_dim: int | None = None) -> Any:
        if self.module is None and (reason := transformer_engine.why_unavailable()):
            raise NotImplementedError(
                f"{feature} runs only on TransformerEngine's own attention, but {reason}. Install "
                "te-cp-attention[transformer-engine], or make the call without it."
            )
        module, options = self.module, _options_of(owner, owner.v_head_dim or v_head_dim)
        if options != self._options:
            module = transformer_engine.attention_class()(**options)
            del module.softmax_offset
        for role in _QUANTIZER_ROLES:  # before any state is loaded, which a new role would reset
            if hasattr(owner, role):
                setattr(module, role, getattr(owner, role))
        if module is not self.module:
            module.set_extra_state(self._loaded_state if self.module is None else self.fp8_state())
            self.module, self._options, self._loaded_state = module, options, None
        if module.training != owner.training:
            module.train(owner.training)
        module.set_tensor_parallel_group(owner.tp_group)
        if owner.deterministic:
            transformer_engine.set_deterministic(module)
        return module

    def attend(
        self, owner: Any, feature: str, forward: Callable[..., Any], given: Mapping[str, Any]
    ) -> Any:
        """`given` has a value for each parameter of the owner's `forward`."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.attend)(owner, feature, forward, given)
        # Defaults are left out, so that a release of TE that lacks an argument takes the call.
        arguments = {
            name: given[name]
            for name, default in _defaults_of(forward).items()
            if not (type(given[name]) is type(default) and given[name] == default)
        }
        ranks = ranks_of(owner.cp_group)
        with sharing_errors(ranks, owner.check_ranks):
            module = self._ready_for(owner, feature, arguments)
        _announce(feature)
        vars(module)["softmax_offset"] = _sinks_of(owner)
        try:
            if not is_checked(ranks, owner.check_ranks):
                return module(**arguments)
            facts = self._facts(owner, feature, arguments)
            return _run_compared(module, arguments, facts, ranks, owner.check_ranks)
        finally:
            vars(module)["softmax_offset"] = None

    def _ready_for(self, owner: Any, feature: str, arguments: dict[str, Any]) -> Any:
        if "mask" in arguments:
            raise NotImplementedError(
                f"{feature} runs on TransformerEngine's own attention, which takes no mask=. Make "
                "the call without one of the two."
            )
        if feature == FP8 and transformer_engine.is_capturing_fp8_graph():
            raise NotImplementedError(
                "FP8 attention cannot be delegated inside make_graphed_callables, which would not "
                "update its scales. Keep TransformerEngine's own DotProductAttention in this layer."
            )
        is_balanced = layout_of(owner.load_balancing_strategy) == BALANCED
        if is_balanced and ranks_of(owner.cp_group).size > 1:
            raise NotImplementedError(
                f"{feature} runs on TransformerEngine's own attention, which does not know "
                "load_balancing_strategy='balanced'. Shard in zigzag, and use 'dual_chunk_swap'."
            )
        values = next(
            (arguments[x] for x in ("value_layer", "kv_layer", "qkv_layer") if x in arguments), None
        )
        v_head_dim = owner.v_head_dim or (None if values is None else values.size(-1))
        module = self.prepared(owner, feature, v_head_dim)
        _check_mask(owner, arguments)
        self._bind_cp_group(owner, arguments.get("window_size", owner.window_size))
        return module

    def _facts(self, owner: Any, feature: str, arguments: dict[str, Any]) -> Facts:
        names = "cp_comm_type", "load_balancing_strategy", "training"
        settings = self._options | {name: getattr(owner, name) for name in names}
        comparable = partial(_comparable, may_wait=bool(owner.check_ranks))
        return {
            DIRECTION: "forward",
            PATH: f"TransformerEngine, for {feature}",
            "settings": str({name: comparable(name, x) for name, x in settings.items()}),
            "arguments": str({name: comparable(name, x) for name, x in arguments.items()}),
        }

    def _bind_cp_group(self, owner: Any, window: Sequence[int]) -> None:
        if ranks_of(owner.cp_group).size == 1:
            transformer_engine.bind_cp_group(self.module, None, None, None, "p2p", contiguous=False)
            return
        contiguous = layout_of(owner.load_balancing_strategy) == CONTIGUOUS
        comm_type = comm_type_for(owner.cp_group, owner.cp_comm_type)
        if comm_type == "auto":  # TE's ring takes no window, no sinks and only the zigzag layout.
            by_heads = window[0] != -1 or owner.softmax_type != "vanilla"
            comm_type = "all_gather" if contiguous else "a2a" if by_heads else "p2p"
        if owner.cp_stream is None and self._stream is None and torch.cuda.is_available():
            self._stream = torch.cuda.Stream()
        group = list(owner.cp_group) if comm_type == "a2a+p2p" else owner.cp_group
        stream = self._stream if owner.cp_stream is None else owner.cp_stream
        transformer_engine.bind_cp_group(
            self.module, group, _global_ranks(group), stream, comm_type, contiguous=contiguous
        )


def _run_compared(
    module: Any, arguments: dict[str, Any], facts: Facts, ranks: Ranks, check_ranks: bool | None
) -> Any:
    """The ranks compare before TE's forward sends anything, and again before its backward does."""
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    device = next(iter(tensors.values())).device
    unread = [x for name, x in tensors.items() if "cu_seqlens" in name and x.is_cuda]
    with agreement(ranks, check_ranks, facts, device, checksum_of(unread)) as number:
        result = module(**arguments)

    def before_backward(_: Tensor) -> None:
        with agreement(ranks, check_ranks, backward_of(number), device):
            pass

    out = result if isinstance(result, Tensor) else result[0]
    if out.requires_grad:
        out.register_hook(before_backward)
    return result


def _comparable(name: str, value: Any, may_wait: bool) -> Any:
    """What must be equal on all ranks. Objects would show their addresses, so they give a type."""
    if isinstance(value, Tensor):
        needs_grad = value.requires_grad and torch.is_grad_enabled()
        is_read = "cu_seqlens" in name and (may_wait or not value.is_cuda)
        return value.tolist() if is_read else (shown(value), needs_grad)
    if isinstance(value, tuple | list):
        return [_comparable(name, part, may_wait) for part in value]
    return value if isinstance(value, str | Number | Enum) else type(value).__name__


def _check_mask(owner: Any, arguments: dict[str, Any]) -> None:
    """TE's kernels drop an `attention_mask` that the mask type does not call for."""
    names = "qkv_format", "attn_mask_type", "window_size", "bottom_right_diagonal"
    settings, ranks = owner._settings(*map(arguments.get, names)), ranks_of(owner.cp_group)
    if not (unread := unread_masks(arguments.get("attention_mask"), settings)):
        if "padding" in settings.mask_type and "attention_mask" in arguments:
            _require_padding_on_the_right(arguments["attention_mask"], id(owner))
        return
    q = tensor("query_layer", arguments.get("query_layer", arguments.get("qkv_layer")))
    sight = Sight(
        mask=None,
        mask_type=settings.mask_type,
        window=settings.window,
        is_self=settings.attention_type == "self" and "inference_params" not in arguments,
        batch=0 if settings.qkv_format == "thd" else q.size(settings.qkv_format.index("b")),
        layout=settings.layout,
        size=ranks.size,
        rank=ranks.rank,
        device=q.device,
    )
    with unwatched():
        check_unread(unread, sight, id(owner))


def _require_padding_on_the_right(given: Any, reader: int) -> None:
    """TE counts the real tokens of each row, and takes them to come first."""
    parts = given if isinstance(given, tuple | list) else [given]
    masks = [tensor("attention_mask", part).detach() for part in parts]
    fault = (
        "attention_mask has padding before a real token, but this call runs on TransformerEngine's "
        "own attention, which takes all padding to be on the right. Pad on the right."
    )

    def is_on_the_right() -> Tensor:
        return ~torch.stack([(x[..., :-1] > x[..., 1:]).any() for x in masks]).any()

    with unwatched():
        if not holds(masks, "padding on the right", is_on_the_right, reader, fault):
            raise ValueError(fault)


def _options_of(owner: Any, v_head_dim: int | None) -> dict[str, Any]:
    sizes = owner.qk_head_dim, v_head_dim or owner.qk_head_dim
    shared = (
        *("num_attention_heads", "num_gqa_groups", "attention_dropout", "qkv_format"),
        *("attn_mask_type", "window_size", "tp_size", "get_rng_state_tracker", "layer_number"),
        *("attention_type", "softmax_scale"),
        *(name for name, off in _NEWER_OPTIONS.items() if getattr(owner, name) != off),
    )
    options = {name: getattr(owner, name) for name in shared}
    return {**options, "kv_channels": sizes[0] if sizes[0] == sizes[1] else sizes}


def _sinks_of(owner: Any) -> Tensor | None:
    """TE gives every CP rank the whole gradient, where our callers sum one share from each."""
    sinks, cp_size = owner.softmax_offset, ranks_of(owner.cp_group).size
    if sinks is None or cp_size == 1:
        return sinks
    return sinks.detach() + (sinks - sinks.detach()) / cp_size


def _global_ranks(cp_group: Any) -> list[int]:
    """With two groups, TE reads only the entries of this rank's own ring, and those are exact."""
    if not isinstance(cp_group, list):
        return dist.get_process_group_ranks(cp_group)
    inner, outer = map(dist.get_process_group_ranks, cp_group)
    return [peer + neighbour - dist.get_rank() for peer in outer for neighbour in inner]


@cache
def _defaults_of(forward: Callable[..., Any]) -> dict[str, Any]:
    _, *parameters = inspect.signature(forward).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters}


@cache
def _announce(feature: str) -> None:
    logger.warning(
        "%s is delegated to TransformerEngine's own attention, with its backends and its limits.",
        feature,
    )
