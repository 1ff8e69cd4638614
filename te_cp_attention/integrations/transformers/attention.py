"""The attention function that transformers calls for `attn_implementation="te_cp"`."""

from typing import Any

import torch
from torch import Tensor

from ... import functional
from ...adapters.transformers import BYSTANDERS, TOKEN_TYPES, temperature, tunes_temperature
from ...config import Config
from .callers import unseen_markers, unseen_masks
from .forwards import NAME, Tally, comparing, current, group_of, mark_of
from .markers import documents_in
from .masks import Binding, CausalMask, binding_of
from .shared_keys import refuse_lost_gradients


def unsupported(module: Any, mask: Any, others: dict[str, Any]) -> str:
    if others.get("output_attentions"):
        return "output_attentions=True, since the weights are never stored"
    if not isinstance(mask, CausalMask):
        shown = f"of shape {tuple(mask.shape)}" if isinstance(mask, Tensor) else repr(mask)
        return f"attention_mask {shown}, only a causal mask that transformers makes from a 2-D one"
    if isinstance(mask.request.rule, str):
        return mask.request.rule
    # Eager attention follows the mask and sdpa the flag, except where a head makes the mask.
    is_causal = getattr(module, "is_causal", True) or mask.is_for_decoder
    if others.get("is_causal") is False or not is_causal:
        return "is_causal=False"
    # A model hands all its keyword arguments to attention.
    harmless = "position_ids", *BYSTANDERS, *TOKEN_TYPES
    unknown = [name for name, x in others.items() if isinstance(x, Tensor) and name not in harmless]
    return f"the tensor {unknown[0]}" if unknown else ""


def refusal_of(module: Any, what: str) -> NotImplementedError:
    return NotImplementedError(
        f"attn_implementation={NAME!r} cannot run {type(module).__name__} with {what}. If you "
        "passed that, leave it out. If the model did, use attn_implementation='eager', without "
        "context parallelism."
    )


def _binding(module: Any, mask: CausalMask, is_sharded: bool, given: dict[str, Any]) -> Binding:
    """A mask has none yet if the decoder's `forward` was called directly."""
    binding = mask.binding
    if is_sharded and (binding is None or not binding.is_sharded):
        raise NotImplementedError(
            f"{type(module).__name__} cannot run on shards whose positions were never "
            "gathered. Call the model or its decoder, not the decoder's forward or a layer."
        )
    if binding is None:
        forward, masks = current(), []
        if not torch.compiler.is_compiling():  # Not every layer hands its positions to attention.
            masks = unseen_masks()
            given = unseen_markers() | {name: x for name, x in given.items() if x is not None}
        documents = documents_in(given, [mask.request.shape], masks)
        binding = binding_of(mask.request, documents, forward.tally if forward else Tally())
        if not torch.compiler.is_compiling():  # A checkpointed layer may change nothing outside.
            mask.binding = binding
    assert binding is not None
    return binding


def _comm_type(settings: Config, module: Any) -> str:
    if settings.cp_comm_type is None or isinstance(settings.cp_comm_type, str):
        return settings.cp_comm_type or "auto"  # So layers that are compiled alone share one graph.
    layer = getattr(module, "layer_idx", 0) + 1
    return settings.layer_cp_comm_type(None, layer, module.config.num_hidden_layers)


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
    **others: Any,
) -> tuple[Tensor, None]:
    """`[batch, heads, tokens, size]` in, `[batch, tokens, heads, size]` out.

    The window is the mask's, as in eager attention; not every model also passes `sliding_window`.
    """
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    group, comm_type = group_of(module), "auto"
    with comparing(group, "attention") as facts:
        refuse_lost_gradients(module)
        if what := unsupported(module, attention_mask, others):
            raise refusal_of(module, what)
        binding = _binding(module, attention_mask, group is not None, others)
        (rows, queries), given = binding.shape, q.size(1)
        if k.size(1) != binding.keys:
            what = f"{k.size(1)} keys for a mask of {binding.keys}, as it adds keys of its own"
            raise refusal_of(module, what)
        if (q.size(0), given) != (rows, min(attention_mask.last_queries or queries, queries)):
            raise refusal_of(module, f"{tuple(q.shape[:2])} queries for a mask of {binding.shape}")
        if group is not None:
            comm_type = _comm_type(settings, module)
            facts["queries"] = tuple(q.shape), q.dtype
    binding.tally.add()
    if binding.places is not None and tunes_temperature(module):
        index, places = torch.arange(queries, device=q.device), binding.places.to(q.device)
        correction = temperature(module, places) / temperature(module, index)
        q = (q * correction[..., None, None]).to(q.dtype)
    if given < queries:
        q = torch.nn.functional.pad(q, (0, 0, 0, 0, queries - given, 0))
    mask, is_flat = binding.translation
    out_shape = *q.shape[:3], v.size(3)
    if is_flat:
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    out = functional.attend(
        *(q, k, v, mask),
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
        layer_number=mark.number if (mark := mark_of(module)) else None,
    )
    return out.reshape(out_shape)[:, queries - given :], None
