"""The module for Megatron-Core's `core_attention` slot."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from te_cp_attention.arguments import integer, refusal, tensor
from te_cp_attention.attention import CpGroup, DotProductAttention
from te_cp_attention.config import Config, ConfigSource, load_config
from te_cp_attention.integrations.megatron import groups, options
from te_cp_attention.integrations.megatron.batches import pack_of
from te_cp_attention.integrations.megatron.layouts import cuts, layers, objections
from te_cp_attention.integrations.megatron.layouts.patching import guard_whole_row_slicer
from te_cp_attention.integrations.megatron.mask_arguments import Layer, mask_arguments
from te_cp_attention.integrations.megatron.steps import progress
from te_cp_attention.layout import BALANCED
from te_cp_attention.mask import Mask
from te_cp_attention.runtime.agreement import sharing_errors
from te_cp_attention.runtime.groups import ranks_of
from te_cp_attention.te.boundaries import Boundaries, Frame
from te_cp_attention.te.masks import mask_of_offsets
from te_cp_attention.te.settings import layout_of


class CoreAttention(DotProductAttention):
    """Takes the place of `TEDotProductAttention` or of Megatron's local attention.

    `config` is Megatron's TransformerConfig, and `settings` the `cp_attention` block. Groups come
    as `pg_collection`, as `model_comm_pgs` (megatron-core 0.14), or from `parallel_state`.
    """

    replaces: str | None = None  # the stock class, if the switch put this module in its place
    has_checked_batches = False  # True in a model that refuses batches of another layout

    def __init__(
        self,
        config: Any,
        layer_number: int,
        attn_mask_type: Any,
        attention_type: str,
        attention_dropout: float | None = None,
        softmax_scale: float | None = None,
        k_channels: int | None = None,
        v_channels: int | None = None,
        num_splits: int | None = None,
        cp_comm_type: str | None = None,
        pg_collection: Any = None,
        *,
        model_comm_pgs: Any = None,
        settings: ConfigSource | None = None,
    ) -> None:
        settings = Config() if settings is None else load_config(settings)
        if not settings.enabled:
            raise ValueError(
                "CoreAttention was built with cp_attention.enabled=false. "
                "Go through layer_spec, which then keeps Megatron's own attention."
            )
        if not hasattr(config, "num_query_groups"):
            raise refusal("config", config, "Megatron's TransformerConfig")
        options.refuse_unsupported(config)
        options.refuse_crossed_messages(config)
        if settings.layout is not None:
            objections.refuse_config(settings.layout, config)
            if objections.is_imposed(settings.layout, config):
                layers.require_patches(settings.layout)
        if settings.balance_microbatches:
            progress.require_the_switch()
        settings.refuse_to_share_prefixes("Megatron's own forward step")
        guard_whole_row_slicer()
        if config.context_parallel_size > 1:
            layers.refuse_other_patches(settings.layout or objections.framework_layout(config))
        integer("layer_number", layer_number, 0)
        cp_comm_type = options.framework_cp_comm_type(config, layer_number, cp_comm_type)
        cp_comm_type = settings.layer_cp_comm_type(cp_comm_type, layer_number, config.num_layers)
        collection = pg_collection or model_comm_pgs or groups.global_groups()
        head_size = config.kv_channels if k_channels is None else integer("k_channels", k_channels)
        super().__init__(
            config.num_attention_heads,
            (head_size, head_size if v_channels is None else integer("v_channels", v_channels)),
            num_gqa_groups=config.num_query_groups,
            attention_dropout=(
                config.attention_dropout if attention_dropout is None else attention_dropout
            ),
            attn_mask_type=_name_of(attn_mask_type),
            window_size=options.window_size(config, layer_number),
            softcap=getattr(config, "attn_logit_softcapping", None) or 0.0,
            sequence_parallel=config.sequence_parallel,
            tp_size=config.tensor_model_parallel_size,
            get_rng_state_tracker=options.rng_tracker(),
            tp_group=getattr(collection, "tp", None),
            layer_number=layer_number,
            attention_type=attention_type,
            softmax_scale=softmax_scale,
            softmax_type=getattr(config, "softmax_type", "vanilla"),
            return_max_logit=options.wants_max_logit(config),
            backend=options.backend(config, settings),
            follow_nvte=settings.backend is None,
            deterministic=options.deterministic(config, settings),
            check_ranks=settings.check_ranks,
            link_gb_per_s=settings.link_gb_per_s,
        )
        self.config, self.settings = config, settings
        cp_group = groups.layer_cp_group(config, collection, cp_comm_type)
        super().set_context_parallel_group(
            cp_group, None, None, cp_comm_type, options.load_balancing_strategy(config, settings)
        )
        if v_channels is not None:
            # On packed input, MLA in megatron-core 0.21 pads V to the width of Q.
            self.v_head_dim = None
        self.num_splits = None if num_splits is None else integer("num_splits", num_splits, 0)
        self.current_max_attn_logits: Tensor | None = None
        if self.softmax_type == "learnable":
            from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes

            # Unmarked, the sinks would count as replicated, and the gradient norm would miss
            # those of every tensor-parallel rank but the first.
            set_tensor_model_parallel_attributes(self.softmax_offset, True, 0, 1)
            # Megatron-FSDP and Bridge's weight conversion know the stock classes by name, and
            # read these two of any other.
            self.tensor_model_parallel, self.partition_dim = True, 0

    def set_context_parallel_group(
        self,
        cp_group: CpGroup,
        cp_global_ranks: Sequence[int] | None = None,
        cp_stream: Any = None,
        cp_comm_type: str | None = None,
        load_balancing_strategy: Any = None,
    ) -> None:
        """Rebind, keeping the token layout, and a `cp_comm_type` that the block gives."""
        cp_comm_type = self.settings.layer_cp_comm_type(
            cp_comm_type or self.cp_comm_type, self.layer_number, self.config.num_layers
        )
        strategy = options.load_balancing_strategy(self.config, self.settings)
        given = load_balancing_strategy or strategy
        if self.settings.layout not in (None, layout_of(given)):
            wanted = f"{strategy!r} or None, since cp_attention.layout is {self.settings.layout}"
            raise refusal("load_balancing_strategy", given, wanted)
        super().set_context_parallel_group(
            cp_group, cp_global_ranks, cp_stream, cp_comm_type, given
        )

    def forward(  # type: ignore[override]
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        attn_mask_type: Any = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
        num_splits: int | None = None,
        bf16_backward: bool | None = None,
    ) -> Tensor:
        """`[s, b, heads, d]` to `[s, b, heads * d_v]`, or packed, the same without `b`."""
        if self.settings.balance_microbatches and self.training and torch.is_grad_enabled():
            progress.require_a_step(is_training=True)
        layer_group = self.cp_group
        scheduled = getattr(packed_seq_params, "cp_group", None)
        with sharing_errors(ranks_of(scheduled or layer_group), self.check_ranks):
            pack = None if packed_seq_params is None else pack_of(packed_seq_params)
            group = groups.microbatch_cp_group(packed_seq_params, layer_group, self.cp_comm_type)
            self._check_layout(packed_seq_params, pack, group, query)
            layer = Layer(
                self.attn_mask_type if attn_mask_type is None else _name_of(attn_mask_type),
                None if self.window_size in ((-1, -1), (-1, 0)) else self.window_size,
                ranks_of(group),
                tensor("query", query).device,
                options.count_stages(self.config),
                id(self),
            )
            arguments = mask_arguments(layer, attention_mask, packed_seq_params, pack)
        self.cp_group = group
        try:
            result = super().forward(
                query,
                key,
                value,
                core_attention_bias_type="no_bias" if attention_bias is None else "post_scale_bias",
                core_attention_bias=attention_bias,
                num_splits=self.num_splits if num_splits is None else num_splits,
                bf16_backward=bf16_backward,
                **arguments,
            )
        finally:
            self.cp_group = layer_group
        if isinstance(result, Tensor):
            return result
        out, max_logit = result
        max_logit, so_far = max_logit.detach(), self.current_max_attn_logits
        self.current_max_attn_logits = max_logit if so_far is None else so_far.maximum(max_logit)
        return out

    def mask_of_pack(self, offsets: Boundaries, frame: Frame) -> Mask:
        """The very mask that a causal call on these offsets will have."""
        settings = self._settings("thd", "padding_causal", None, None)
        return mask_of_offsets(offsets, settings, frame, id(self))

    def _check_layout(
        self, packed_seq_params: Any, pack: cuts.Tag | None, group: CpGroup, query: Tensor
    ) -> None:
        layout = layout_of(self.load_balancing_strategy)
        is_megatrons = self.settings.layout in (None, objections.framework_layout(self.config))
        layers.check_layout(
            layout,
            packed_seq_params,
            pack,
            ranks_of(group),
            len(query),
            is_megatrons=is_megatrons and layout != BALANCED,  # which a caller may bind by hand
            has_checked_batches=self.has_checked_batches,
        )

    def sharded_state_dict(
        self,
        prefix: str = "",
        sharded_offsets: tuple[tuple[int, int, int], ...] = (),
        metadata: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        """The keys that TE's wrapper saves, so that distributed checkpoints interchange."""
        if self.softmax_type != "learnable":
            return {}
        from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint as make

        owners = {"tp_group": self.tp_group, "dp_cp_group": (metadata or {}).get("dp_cp_group")}
        if "tp_group" not in inspect.signature(make).parameters:  # older releases use globals
            owners = {}
        state = self.state_dict(keep_vars=True)
        return make(state, prefix, {"softmax_offset": 0}, sharded_offsets, **owners)


def _name_of(attn_mask_type: Any) -> str:
    if not isinstance(getattr(attn_mask_type, "name", None), str):
        raise refusal("attn_mask_type", attn_mask_type, "a member of Megatron's AttnMaskType")
    return attn_mask_type.name
