"""The attention function that transformers calls for `attn_implementation="te_cp"`."""

from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

from ...attention import DotProductAttention
from ...config import Config, ConfigSource, load_config
from .batches import Batch, read_batch
from .masks import CausalMask, describe_mask
from .moving import move

NAME = "te_cp"
SHARDED: WeakSet[torch.nn.Module] = WeakSet()  # the modules of every decoder that has CP on

# A model hands all its keyword arguments to attention. These tensors do not change the scores.
_HARMLESS = frozenset(
    ("cache_position", "cu_seq_lens_k", "labels", "logits_to_keep", "max_length_k", "max_length_q")
) | {"num_items_in_batch", "seq_idx", "shift_labels", "token_type_ids"}


@dataclass(eq=False)
class ShardedForward:
    """Travels among the model's keyword arguments, so a checkpointed layer's rerun has it too."""

    group: dist.ProcessGroup
    batch: Batch
    attention_calls: int = 0


def register(config: ConfigSource | None = None) -> None:
    """Make `attn_implementation="te_cp"` available. `config` is a `cp_attention` block.

    With `enabled: false` it does nothing.
    """
    settings = Config() if config is None else load_config(config)
    if not settings.enabled:
        return
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, partial(_attend, settings))
    AttentionMaskInterface.register(NAME, describe_mask)


def _refuse_unsupported(module: Any, mask: Any, others: dict[str, Any]) -> None:
    if others.get("output_attentions"):
        what = "output_attentions=True, since the weights are never stored"
    elif not isinstance(mask, CausalMask):
        shown = f"of shape {tuple(mask.shape)}" if isinstance(mask, Tensor) else repr(mask)
        what = f"attention_mask {shown}, only a causal mask that transformers makes from a 2-D one"
    elif others.get("is_causal") is False or not getattr(module, "is_causal", True):
        what = "is_causal=False"
    else:
        unknown = [n for n, x in others.items() if isinstance(x, Tensor) and n not in _HARMLESS]
        what = f"the tensor {unknown[0]}" if unknown else ""
    if what:
        raise NotImplementedError(
            f"attn_implementation={NAME!r} cannot run {type(module).__name__} with {what}. Leave "
            "that out, or use attn_implementation='eager'."
        )


def _whole_batch(
    mask: CausalMask, query: Tensor, position_ids: Tensor | None, cu_seq_lens: Tensor | None
) -> Batch:
    batch, tokens = query.shape[:2]
    if mask.has_history:
        arguments: dict[str, Any] = {"qkv_format": "bshd", "attn_mask_type": "causal_bottom_right"}
        if mask.padding is not None and not mask.padding.all():
            hidden = ~mask.padding[:, None, None]
            arguments["attention_mask"] = hidden[..., -tokens:], hidden
            arguments["attn_mask_type"] = "padding_causal_bottom_right"
        return Batch(arguments)
    if position_ids is None:
        if mask.is_packed:
            raise NotImplementedError(
                "position_ids describe packed documents, but this model does not hand them to its "
                "attention. Give each document a row of its own."
            )
        position_ids = torch.arange(tokens, device=query.device)[None]
    return read_batch(position_ids, mask.padding, (batch, tokens), None, cu_seq_lens)


def _attend(
    settings: Config,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    te_cp_forward: ShardedForward | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """`[batch, heads, tokens, size]` in, `[batch, tokens, heads, size]` out.

    The window is the mask's, as in eager attention; not every model also passes `sliding_window`.
    """
    if te_cp_forward is None and module in SHARDED:
        raise NotImplementedError(
            f"{type(module).__name__} cannot run on shards: the model does not hand its keyword "
            "arguments on to attention, and they carry the process group. Make each layer pass on "
            "**kwargs, or run it without context parallelism."
        )
    _refuse_unsupported(module, attention_mask, others)
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    if te_cp_forward is not None:
        te_cp_forward.attention_calls += 1
        group, batch = te_cp_forward.group, te_cp_forward.batch
        layer = (getattr(module, "layer_idx", 0) + 1, module.config.num_hidden_layers)
        comm_type = settings.layer_cp_comm_type(None, *layer)
    else:
        if attention_mask.batch is None:
            attention_mask.batch = _whole_batch(attention_mask, q, position_ids, cu_seq_lens_q)
        group, batch, comm_type = None, attention_mask.batch, "auto"
    attention = DotProductAttention(
        q.size(2),
        (q.size(3), v.size(3)),
        num_gqa_groups=k.size(2),
        attention_dropout=dropout,
        window_size=None if attention_mask.window is None else (attention_mask.window - 1, 0),
        softcap=softcap or 0.0,
        cp_group=group,
        cp_comm_type=comm_type,
        softmax_scale=scaling,
        softmax_type="vanilla" if s_aux is None else "learnable",
        backend=settings.backend,
        follow_nvte=settings.backend is None,
        deterministic=settings.deterministic,
        check_ranks=settings.check_ranks,
        link_gb_per_s=settings.link_gb_per_s,
    )
    out_shape = *q.shape[:3], v.size(3)
    if batch.arguments["qkv_format"] == "thd":
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    if batch.route is not None:
        q, k, v = (move(x, batch.route) for x in (q, k, v))
    if s_aux is None:
        out = attention(q, k, v, **batch.arguments)
    else:
        sinks = {"softmax_offset": s_aux}
        out = torch.func.functional_call(attention, sinks, (q, k, v), batch.arguments)
    if batch.route is not None:
        out = move(out, batch.route.reversed())
    return out.reshape(out_shape), None
