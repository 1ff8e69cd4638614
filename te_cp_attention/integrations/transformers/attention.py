"""The attention function that transformers calls for `attn_implementation="te_cp"`."""

from typing import Any

import torch
from torch import Tensor

from ... import functional
from ...config import Config
from ...layout import ZIGZAG
from .batches import Batch, batch_after_history, whole_batch
from .documents import counted
from .forwards import NAME, comparing, group_of, running
from .masks import CausalMask
from .shards import shards_of

# A model hands all its keyword arguments to attention. These tensors do not change the scores.
_HARMLESS = frozenset(
    ("cache_position", "cu_seq_lens_k", "labels", "logits_to_keep", "max_length_k", "max_length_q")
) | {"num_items_in_batch", "seq_idx", "shift_labels", "token_type_ids"}


def _refuse_unsupported(module: Any, mask: Any, keys: int, others: dict[str, Any]) -> None:
    if others.get("output_attentions"):
        what = "output_attentions=True, since the weights are never stored"
    elif not isinstance(mask, CausalMask):
        shown = f"of shape {tuple(mask.shape)}" if isinstance(mask, Tensor) else repr(mask)
        what = f"attention_mask {shown}, only a causal mask that transformers makes from a 2-D one"
    elif others.get("is_causal") is False or not getattr(module, "is_causal", True):
        what = "is_causal=False"
    elif keys != mask.key_count:
        what = f"{keys} keys for a mask of {mask.key_count}, as it adds keys of its own"
    else:
        unknown = [n for n, x in others.items() if isinstance(x, Tensor) and n not in _HARMLESS]
        what = f"the tensor {unknown[0]}" if unknown else ""
    if what:
        raise NotImplementedError(
            f"attn_implementation={NAME!r} cannot run {type(module).__name__} with {what}. Leave "
            "that out, or use attn_implementation='eager'."
        )


def _after_history(mask: CausalMask, tokens: int, position_ids: Tensor | None) -> Batch:
    real = mask.padding
    if position_ids is not None and position_ids.dim() == 2:
        behind = position_ids[:, -1] + 1 < (mask.key_count if real is None else real.sum(1))
        if (behind if real is None else behind & real[:, -1]).any():
            raise NotImplementedError(
                "position_ids start a document after the cache's first token, and a cache does not "
                "keep documents apart. Give each document a row of its own."
            )
    return batch_after_history(real, tokens, mask.key_count)


def _whole_batch(
    mask: CausalMask, query: Tensor, position_ids: Tensor | None, cu_seq_lens: Tensor | None
) -> Batch:
    shape, given = tuple(query.shape[:2]), mask.position_ids
    if mask.has_history:
        positions = given if position_ids is None else position_ids
        return _after_history(
            mask, shape[1], None if positions is None else positions.to(query.device)
        )
    if position_ids is None and given is not None:
        # Where transformers saw documents, even a gap in the positions is one, and is refused.
        position_ids = given if mask.is_packed and given.dim() == 2 else counted(given)
    elif position_ids is None:
        if mask.is_packed:
            raise NotImplementedError(
                "position_ids describe packed documents, but this model does not hand them to its "
                "attention. Call the model itself, not its forward."
            )
        position_ids = torch.arange(shape[1], device=query.device)[None]
    elif position_ids.dim() == 3:
        position_ids = counted(position_ids)
    arguments = {"position_ids": position_ids, "attention_mask": mask.padding}
    return whole_batch(shards_of(arguments | {"cu_seq_lens_q": cu_seq_lens}, {}, shape, 1, ZIGZAG))


def attend(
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
    **others: Any,
) -> tuple[Tensor, None]:
    """`[batch, heads, tokens, size]` in, `[batch, tokens, heads, size]` out.

    The window is the mask's, as in eager attention; not every model also passes `sliding_window`.
    """
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    group, comm_type = group_of(module), "auto"
    with comparing(group, "attention") as facts:
        _refuse_unsupported(module, attention_mask, k.size(1), others)
        if group is not None:
            if attention_mask.batch is None:
                raise NotImplementedError(
                    f"{type(module).__name__} cannot run on shards whose positions were never "
                    "gathered. Call the model or its decoder, not the decoder's forward or a layer."
                )
            layer = (getattr(module, "layer_idx", 0) + 1, module.config.num_hidden_layers)
            comm_type = settings.layer_cp_comm_type(None, *layer)
            facts["queries"] = f"{tuple(q.shape)} of {q.dtype}"
        elif attention_mask.batch is None:
            attention_mask.batch = _whole_batch(attention_mask, q, position_ids, cu_seq_lens_q)
    for forward in running():
        forward.attention_calls += 1
    batch, out_shape = attention_mask.batch, (*q.shape[:3], v.size(3))
    if batch.packed:
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    out = functional.attend(
        *(q, k, v, batch.mask(attention_mask.window)),
        group=group,
        layout=batch.layout,
        cp_comm_type=comm_type,
        scale=scaling,
        softcap=softcap or 0.0,
        dropout=dropout,
        sinks=s_aux,
        backend=settings.backend or "auto",
        follow_nvte=settings.backend is None,
        deterministic=settings.deterministic,
        check_ranks=settings.check_ranks,
        link_gb_per_s=settings.link_gb_per_s,
    )
    return out.reshape(out_shape), None
