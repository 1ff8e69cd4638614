"""`DotProductAttention`, with the interface of TransformerEngine 2.21."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from types import NoneType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import arguments as check
from .backends.selection import switches_now
from .choices import BACKENDS, BIAS_TYPES, QKV_FORMATS, SOFTMAX_TYPES
from .functional import attend_rows, deterministic_default, is_deterministic, lasting_layer_number
from .mask import Mask
from .partition import Partition
from .runtime import trackers
from .runtime.agreement import checks_ranks, sharing_refusals
from .runtime.context import Options
from .runtime.groups import check_group, comm_type_for, groups_in, ranks_of
from .runtime.tracing import traced_where_possible
from .shard_marks import check_marks
from .te import delegation
from .te.boundaries import boundaries_of
from .te.masks import Hints, mask_of
from .te.settings import (
    Settings,
    check_hint,
    head_sizes,
    heads_per_rank,
    is_bottom_right,
    layout_of,
    mask_type_of,
    refuse_unsupported,
    settings_under,
    window_of,
)
from .te.tensors import Arguments, Arranged, arrange, frame_of, restore, unpack_qkv, unread_masks

CpGroup = dist.ProcessGroup | Sequence[dist.ProcessGroup] | None


class DotProductAttention(torch.nn.Module):
    """Exact attention, alone or over a context-parallel (CP) group.

    The positional arguments are TransformerEngine's, with its meanings; `docs/interface.md` lists
    them and the deliberate differences. The rest:

    backend: "auto", "fused", "flash" or "sdpa". A named backend that cannot run a call raises.
    deterministic: bit-identical gradients. None follows torch and NVTE_ALLOW_NONDETERMINISTIC_ALGO.
    check_ranks: True compares calls between CP ranks in full, and False not at all. None follows
        TE_CP_CHECK_RANKS, and without it compares fingerprints.
    link_gb_per_s: the speed between CP ranks, for cp_comm_type="auto". None measures it.
    follow_nvte: whether NVTE_FUSED_ATTN and its like restrict backend="auto".
    """

    softmax_offset: Tensor | None

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
        sequence_parallel: bool = False,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: dist.ProcessGroup | None = None,
        layer_number: int | None = None,
        attention_type: str = "self",
        cp_group: CpGroup = None,
        cp_global_ranks: Sequence[int] | None = None,
        cp_stream: Any = None,
        cp_comm_type: str = "auto",
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        return_max_logit: bool = False,
        name: str | None = None,
        *,
        backend: str | None = "auto",
        deterministic: bool | None = None,
        check_ranks: bool | None = None,
        link_gb_per_s: float | None = None,
        follow_nvte: bool = True,
    ) -> None:
        super().__init__()
        self.tp_group = check.optional_group("tp_group", tp_group)
        check.integer("tp_size", tp_size)
        self.tp_size = tp_size if tp_group is None else dist.get_world_size(tp_group)
        self.num_attention_heads = num_attention_heads
        self.num_gqa_groups = num_attention_heads if num_gqa_groups is None else num_gqa_groups
        self._heads = heads_per_rank(num_attention_heads, self.num_gqa_groups, self.tp_size)
        self.qk_head_dim, v_head_dim = head_sizes(kv_channels)
        self.v_head_dim: int | None = v_head_dim  # None takes it from the tensor.
        self.attention_dropout = check.probability("attention_dropout", attention_dropout)
        self.softmax_scale = check.scale("softmax_scale", softmax_scale) or self.qk_head_dim**-0.5
        self.qkv_format = check.choose("qkv_format", qkv_format, QKV_FORMATS)
        self.attn_mask_type = mask_type_of(attn_mask_type)
        self.window_size = window_of(window_size, self.attn_mask_type)
        self.bottom_right_diagonal = check.optional_flag(
            "bottom_right_diagonal", bottom_right_diagonal
        )
        self.softcap = check.softcap(softcap)
        self.attention_type = check.choose("attention_type", attention_type, ("self", "cross"))
        self.return_max_logit = check.flag("return_max_logit", return_max_logit)
        self.layer_number = (
            1 if layer_number is None else check.integer("layer_number", layer_number, 0)
        )
        self._layer = lasting_layer_number(self.layer_number)
        self.name = check.instance("name", name, (str, NoneType), "a string, or None")
        self.get_rng_state_tracker = get_rng_state_tracker
        if check.flag("sequence_parallel", sequence_parallel):
            self.get_rng_state_tracker = None  # The default generator differs between ranks.

        self.backend = check.choose("backend", "auto" if backend is None else backend, BACKENDS)
        self.follow_nvte = check.flag("follow_nvte", follow_nvte)
        self.link_gb_per_s = check.optional_positive("link_gb_per_s", link_gb_per_s)
        self.deterministic = deterministic_default(deterministic)
        self.check_ranks = checks_ranks(check_ranks)

        self.softmax_type = check.choose("softmax_type", softmax_type, SOFTMAX_TYPES)
        if softmax_type == "learnable":
            self.softmax_offset = torch.nn.Parameter(torch.zeros(self._heads[0], device=_device()))
        elif softmax_type == "off-by-one":  # No checkpoint has it, so it is never left on meta.
            self.softmax_offset = torch.zeros(self._heads[0], device=_device() or "cpu")
        else:
            self.softmax_offset = None
        self._delegate = delegation.Delegate()
        DotProductAttention.set_context_parallel_group(
            self, cp_group, cp_global_ranks, cp_stream, cp_comm_type
        )

    def set_context_parallel_group(
        self,
        cp_group: CpGroup,
        cp_global_ranks: Sequence[int] | None = None,
        cp_stream: Any = None,
        cp_comm_type: str = "auto",
        load_balancing_strategy: Any = "dual_chunk_swap",
    ) -> None:
        """Takes effect from the next forward; backwards in flight keep the group that they had.

        `cp_stream` is only stored: transfers run on the process group's own stream.
        "no_load_balance" selects the contiguous token layout, and "balanced" the balanced one.
        """
        check_group("cp_group", cp_group, cp_global_ranks)
        comm_type_for(cp_group, cp_comm_type)
        if cp_stream is not None and not hasattr(cp_stream, "wait_stream"):
            raise check.refusal("cp_stream", cp_stream, "a torch.cuda.Stream, or None")
        layout_of(load_balancing_strategy)
        self.cp_group, self.cp_global_ranks, self.cp_stream = cp_group, cp_global_ranks, cp_stream
        self.cp_comm_type, self.load_balancing_strategy = cp_comm_type, load_balancing_strategy

    def set_tensor_parallel_group(self, tp_group: dist.ProcessGroup | None) -> None:
        """TransformerEngine's layers call this on their children. Nothing is sent over it."""
        self.tp_group = check.optional_group("tp_group", tp_group)

    @traced_where_possible
    def forward(
        self,
        query_layer: Tensor | None = None,
        key_layer: Tensor | None = None,
        value_layer: Tensor | None = None,
        attention_mask: Tensor | tuple[Tensor, Tensor] | None = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float | None = None,
        checkpoint_core_attention: bool = False,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        fast_zero_fill: bool = True,
        inference_params: Any = None,
        pad_between_seqs: bool | None = None,
        fp8_output: bool | None = False,
        bf16_backward: bool | None = False,
        num_splits: int | None = 1,
        score_mod: Any = None,
        score_mod_bprop: Any = None,
        score_mod_tensors: Any = None,
        score_mod_bprop_tensors: Any = None,
        qkv_layer: Tensor | None = None,
        kv_layer: Tensor | None = None,
        qkv_interleave_dim: int = -3,
        thd_attention_policies: Any = None,
        thd_attention_policy_dispatch: str = "auto",
        *,
        mask: Mask | Partition | None = None,
    ) -> Any:
        """The output with its heads flattened; with `return_max_logit`, also each head's top score.

        Under CP the tensors are this rank's shard, and `cu_seqlens` and padding masks are global.
        Padding is zeroed whichever way `fast_zero_fill` asks for it to be done.
        FP8 attention, KV caches and `score_mod` run on TransformerEngine's own module.
        A `mask` replaces the module's mask type, and every argument that describes one. A
        `Partition` also replaces its layout, and brings a group if the module has none.
        """
        layers = query_layer, key_layer, value_layer, qkv_layer, kv_layer
        group, placed = self.cp_group, None
        if isinstance(mask, Partition):
            group, placed = mask.checked_group("cp_group", group), mask.layout.encoded
            mask = mask.mask
        ranks = ranks_of(group)
        delegable = layers, inference_params, score_mod, fp8_output, bf16_backward
        feature = sharing_refusals(
            lambda: delegation.feature_of(*delegable), ranks, self.check_ranks
        )
        if feature is not None:
            return self._delegate.attend(self, feature, DotProductAttention.forward, locals())

        def translated() -> tuple[Arranged, Tensor, Options]:
            check.flag("fast_zero_fill", fast_zero_fill)
            splits = 1 if num_splits is None else check.integer("num_splits", num_splits, 0)
            refuse_unsupported(
                num_splits=None if splits == 1 else splits,
                score_mod_bprop=score_mod_bprop,
                score_mod_tensors=score_mod_tensors,
                score_mod_bprop_tensors=score_mod_bprop_tensors,
                thd_attention_policies=thd_attention_policies,
            )
            check.choose(
                "thd_attention_policy_dispatch", thd_attention_policy_dispatch, ("auto", "grouped")
            )
            arguments = Arguments(
                *unpack_qkv(*layers, qkv_interleave_dim),
                attention_mask,
                check.optional_tensor("core_attention_bias", core_attention_bias),
                check.optional_tensor("alibi_slopes", alibi_slopes),
                self.softmax_offset,
                boundaries_of("cu_seqlens_q", cu_seqlens_q, cu_seqlens_q_padded),
                boundaries_of("cu_seqlens_kv", cu_seqlens_kv, cu_seqlens_kv_padded),
            )
            overrides = qkv_format, attn_mask_type, window_size, bottom_right_diagonal
            settings = self._settings(*overrides, core_attention_bias_type)
            if mask is not None:
                descriptions = {
                    "attention_mask": attention_mask,
                    "attn_mask_type": attn_mask_type,
                    "bottom_right_diagonal": bottom_right_diagonal,
                    "cu_seqlens_q": cu_seqlens_q,
                    "cu_seqlens_kv": cu_seqlens_kv,
                    "cu_seqlens_q_padded": cu_seqlens_q_padded,
                    "cu_seqlens_kv_padded": cu_seqlens_kv_padded,
                    "max_seqlen_q": max_seqlen_q,
                    "max_seqlen_kv": max_seqlen_kv,
                    "pad_between_seqs": pad_between_seqs,
                }
                settings = settings_under(mask, settings, window_size, descriptions)
            hints = Hints(None, None, check.optional_flag("pad_between_seqs", pad_between_seqs))
            if not torch.compiler.is_compiling():  # Any look would recompile for each new length.
                longest = check_hint("max_seqlen_q", max_seqlen_q)
                hints = Hints(longest, check_hint("max_seqlen_kv", max_seqlen_kv), hints[2])
            arranged = arrange(arguments, settings, ranks)
            frame = frame_of(arranged, ranks.size)
            name = frame.layout if placed is None else ""
            options = self._options(settings, group, name, softcap, checkpoint_core_attention)
            if mask is None:
                sides, device = (arranged.queries, arranged.keys), arguments.q.device
                unread = unread_masks(attention_mask, settings)
                encoded = mask_of(
                    *sides, unread, device, arranged.settings, frame, hints, self, ranks
                )
            else:
                encoded = mask.encoded
            assumed = name if placed is None else placed
            named = {"queries": arguments.q, "keys": arguments.k, "values": arguments.v}
            check_marks(named, encoded, assumed, ranks)
            return arranged, encoded, options

        arranged, encoded, options = sharing_refusals(translated, ranks, self.check_ranks)
        out, _, max_logit = attend_rows(
            arranged.operands, encoded, placed, self._layer, ranks, options, self._tracker
        )
        out = restore(out, arranged)
        return out if max_logit is None else (out, max_logit.to(out.dtype))

    def _settings(
        self,
        qkv_format: str | None,
        attn_mask_type: str | None,
        window_size: tuple[int, int] | None,
        bottom_right_diagonal: bool | None,
        bias_type: str = "no_bias",
    ) -> Settings:
        mask_type = mask_type_of(self.attn_mask_type if attn_mask_type is None else attn_mask_type)
        if window_size is None and self.window_size not in ((-1, -1), (-1, 0)):
            window_size = self.window_size  # The default of one mask type does not bind another.
        corner = check.optional_flag("bottom_right_diagonal", bottom_right_diagonal)
        corner = self.bottom_right_diagonal if corner is None else corner
        bottom_right = is_bottom_right(mask_type, corner)
        return Settings(
            qkv_format=check.choose(
                "qkv_format", self.qkv_format if qkv_format is None else qkv_format, QKV_FORMATS
            ),
            mask_type=mask_type,
            window=window_of(window_size, mask_type),
            bottom_right=bottom_right,
            corner_is_disputed=corner is not None and corner != bottom_right,
            attention_type=self.attention_type,
            heads=self._heads[0],
            kv_heads=self._heads[1],
            qk_dim=self.qk_head_dim,
            v_dim=self.v_head_dim,
            bias_type=check.choose("core_attention_bias_type", bias_type, BIAS_TYPES),
            layout=layout_of(self.load_balancing_strategy),
        )

    def _options(
        self, settings: Settings, group: CpGroup, layout: str, softcap: Any, recompute: Any
    ) -> Options:
        return Options(
            scale=float(self.softmax_scale),
            softcap=self.softcap if softcap is None else check.softcap(softcap),
            dropout=float(self.attention_dropout) if self.training else 0.0,
            link_gb_per_s=self.link_gb_per_s,
            bias_type=settings.bias_type,
            layout=layout,
            comm_type=comm_type_for(group, self.cp_comm_type),
            backend=self.backend,
            switches=switches_now(self.backend, self.follow_nvte),
            deterministic=bool(is_deterministic(self.deterministic)),
            return_lse=False,
            max_logit=bool(self.return_max_logit),
            recompute=check.flag("checkpoint_core_attention", recompute),
            check_ranks=self.check_ranks,
        )

    @property
    def get_rng_state_tracker(self) -> Callable[[], Any] | None:
        return self._tracker.getter

    @get_rng_state_tracker.setter
    def get_rng_state_tracker(self, getter: Callable[[], Any] | None) -> None:
        if getter is not None and not callable(getter):
            raise check.refusal(
                "get_rng_state_tracker", getter, "a function that returns the tracker"
            )
        self._tracker = trackers.numbered(getter)

    def __getstate__(self) -> dict[str, Any]:
        """A tracker's number belongs to one getter in one process, so it is left out."""
        return super().__getstate__() | {"_tracker": self.get_rng_state_tracker}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.get_rng_state_tracker = state["_tracker"]

    def __deepcopy__(self, memo: dict[int, Any]) -> "DotProductAttention":
        """Groups and streams belong to the process, so the copy uses the same ones."""
        for shared in *groups_in(self.cp_group), self.tp_group, self.cp_stream:
            memo[id(shared)] = shared
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(deepcopy(self.__getstate__(), memo))
        return twin

    def reset_parameters(self) -> None:
        if self.softmax_offset is not None:
            torch.nn.init.zeros_(self.softmax_offset)

    def get_extra_state(self) -> Tensor:
        """TransformerEngine's FP8 scaling history, which only delegated calls use; often empty."""
        return self._delegate.fp8_state()

    def set_extra_state(self, state: Any) -> None:
        self._delegate.load_fp8_state(state)

    def get_qkv_quantization_capabilities(self) -> tuple[bool, bool]:
        """TransformerEngine's `MultiheadAttention` asks this under a custom FP8 recipe."""
        return self._delegate.prepared(self, delegation.FP8).get_qkv_quantization_capabilities()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # Megatron's local attention writes no such key, and TransformerEngine 1.6 and 1.7 nest it.
        nested = state_dict.pop(f"{prefix}fused_attention._extra_state", None)
        state_dict.setdefault(f"{prefix}_extra_state", nested)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        return (
            f"heads={self._heads[0]}/{self._heads[1]}, mask={self.attn_mask_type}, "
            f"window={self.window_size}, backend={self.backend}, cp_comm_type={self.cp_comm_type}"
        )


def _device() -> torch.device | None:
    """TransformerEngine makes its sinks on the GPU, and callers count on that."""
    on_gpu = torch.cuda.is_available() and torch.get_default_device().type == "cpu"
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else None
