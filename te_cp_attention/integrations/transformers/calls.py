"""See each call of a model through: find its documents, and hand its decoder the right rows."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...adapters.transformers import (
    PER_MARKED_TOKEN,
    PER_TOKEN,
    cache_in,
    counts_from_its_padding_id,
)
from ...arguments import optional_tensor, refusal
from ...runtime.groups import ranks_of
from . import losses, pictures
from .batches import Batch, gather_batch
from .callers import unseen_head_arguments
from .documents import counted_by_number, numbered
from .forwards import NAME, Documents, Forward, Mark, Role, comparing, entering, mark_of
from .masks import CausalMask, binding_of, masks_in
from .obstacles import (
    decoder_of,
    other_layers,
    pack_obstacles,
    refuse_on_shards,
    refuse_pack,
    refuse_unused,
)
from .shards import Shards, shards_of

Call = Callable[..., Any]


def _by_name(forward: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The compiler cannot read the signature of our guard, so this reads the function inside."""
    names = list(inspect.signature(inspect.unwrap(forward)).parameters) if args else []
    return {**dict(zip(names[names[:1] == ["self"] :], args, strict=False)), **kwargs}


def _tokens_of(given: dict[str, Any]) -> Any:
    tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    return tokens if isinstance(tokens, Tensor) and tokens.dim() > 1 else None


def _shape_of(given: dict[str, Any]) -> Any:
    tokens = _tokens_of(given)
    return None if tokens is None else tuple(tokens.shape[:2])


def guarded(head: Any, plain: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a head's `forward`, which adapter libraries call directly."""
    if (mark := mark_of(head)) is None:  # Another library wrapped this, and still calls it.
        return plain(*args, **kwargs)
    given = _by_name(plain, args, kwargs)
    with entering(given, mark.group) as forward:
        if labelled := given.get("labels") is not None:
            losses.check_labelled_call(head, given)
        output = _call_marked(head, mark, forward, plain, args, kwargs)
        if labelled:
            losses.check_returned_loss(head, forward, output[0])
        losses.guard_router_loss(head, given, output)
    return output


def call_model(model: Any, plain: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Every call of a model of transformers, and of each such model inside it."""
    mark = mark_of(model)
    if mark is None and model.config._attn_implementation != NAME:
        return plain(*args, **kwargs)
    given = _by_name(model.forward, args, kwargs)
    if mark is None and _shape_of(given) is None:  # such as a vision tower
        return plain(*args, **kwargs)
    with entering(given, None if mark is None else mark.group) as forward:
        if mark is not None:
            return _call_marked(model, mark, forward, plain, args, kwargs)
        if decoder_of(model) is model:
            output = _decode_whole_rows(model, forward, plain, args, kwargs)
        else:
            output = plain(*args, **kwargs)
        if forward.outer is None and not forward.tally.is_traced and not forward.tally.calls:
            refuse_unused(model)
        return output


def _known(forward: Forward) -> dict[str, Any]:
    """Each argument as the outermost call that has it got it."""
    calls = [each.given for each in forward.outwards()]
    return {name: x for given in calls for name, x in given.items() if x is not None}


def _bind_handed_masks(forward: Forward, source: Batch | Documents) -> None:
    forward.source = source
    for mask in masks_in(forward.given.get("attention_mask")):
        if isinstance(mask, CausalMask):
            mask.binding = binding_of(mask.request, source, forward.tally)


def _decode_whole_rows(decoder: Any, forward: Forward, plain: Call, args: Any, kwargs: Any) -> Any:
    shape = _shape_of(forward.given)
    calls = [each.given for each in forward.outwards() if _shape_of(each.given) == shape]
    positions = [each["position_ids"] for each in calls if each.get("position_ids") is not None]
    has_positions, known = forward.given.get("position_ids") is not None, _known(forward)
    if calls[-1].get("position_ids") is None and (counts := _counts(known, shape)) is not None:
        positions = [counts]
        if not has_positions and "position_ids" in inspect.signature(decoder.forward).parameters:
            if counts_from_its_padding_id(decoder):
                wanted = f"them, since {type(decoder).__name__} does not count documents from 0"
                raise refusal("position_ids", None, wanted)
            has_positions, args, kwargs = True, (), forward.given | {"position_ids": counts}
    position_ids = optional_tensor("position_ids", positions[0] if positions else None)
    # A head may have turned the padding into masks by now.
    masks = [each.get("attention_mask") for each in calls]
    padding = next((x for x in masks if isinstance(x, Tensor) and x.dim() == 2), None)
    may_be_packed, before = position_ids is not None and shape[1] > 1, forward.tally.calls
    if may_be_packed:
        refuse_pack(decoder, pack_obstacles(decoder, has_positions), position_ids, padding)
    cu_seq_lens = optional_tensor("cu_seq_lens_q", known.get("cu_seq_lens_q"))
    _bind_handed_masks(forward, Documents(position_ids, cu_seq_lens))
    output = plain(*args, **kwargs)
    if may_be_packed and (reasons := other_layers(decoder, forward.tally, before, sharded=False)):
        if forward.tally.calls == before:
            refuse_unused(decoder)
        refuse_pack(decoder, reasons, position_ids, padding)
    return output


def _counts(known: dict[str, Any], shape: tuple[int, int]) -> Tensor | None:
    """Positions for a pack whose collator left them out."""
    numbers = optional_tensor("seq_idx", known.get("seq_idx"))
    if (offsets := optional_tensor("cu_seq_lens_q", known.get("cu_seq_lens_q"))) is not None:
        numbers = numbered(offsets.flatten(), *shape)
    if numbers is None or ((cache := cache_in(known)) is not None and cache.get_seq_length()):
        return None
    if tuple(numbers.shape) != shape:
        raise refusal("seq_idx", numbers, f"a number for each token, of shape {shape}")
    return counted_by_number(numbers).to(_tokens_of(known).device)


def _call_marked(
    model: Any, mark: Mark, forward: Forward, plain: Call, args: Any, kwargs: Any
) -> Any:
    """A head's call and its `forward` both come here, and the first one does the work."""
    if mark.role is Role.OTHER or forward.source is not None:
        return plain(*args, **kwargs)
    if mark.role is Role.DECODER:
        return _decode_shards(model, mark, forward, plain)
    if forward.batch is not None:
        return plain(*args, **kwargs)
    forward.is_whole = len(pictures.beside_text(forward.given)) > 0
    batch = forward.batch = _gathered(model, mark, forward)
    given = pictures.as_whole_rows(forward.given, batch) if forward.is_whole else forward.given
    if not forward.is_whole or given.get("attention_mask") is None:
        given = given | {"attention_mask": _no_padding(given)}
    return plain(**given | {"use_cache": False})


def _no_padding(given: dict[str, Any]) -> Tensor:
    """Given no mask, transformers would take the jumps in a shard's positions for documents."""
    return torch.ones(_shape_of(given), dtype=torch.long, device=_tokens_of(given).device)


def _decode_shards(decoder: Any, mark: Mark, forward: Forward, plain: Call) -> Any:
    given, before = forward.given, forward.tally.calls
    batch = _gathered(decoder, mark, forward) if forward.batch is None else forward.batch
    _refuse_unknown_tensors(decoder, given)
    if forward.is_whole:
        given = pictures.as_shards(decoder, given, batch, _tokens_of(given).device)
    elif given.get("position_ids") is None:
        refuse_on_shards(decoder, ["its head does not hand position_ids on"])
    masks = masks_in(given.get("attention_mask"))
    if not any(isinstance(mask, CausalMask) for mask in masks):
        if any(mask.dim() != 2 for mask in masks):
            refuse_on_shards(decoder, ["its head builds the attention mask as a tensor"])
        given = given | {"attention_mask": _no_padding(given)}
    _bind_handed_masks(forward, batch)
    output = plain(**given | {"use_cache": False})
    refuse_on_shards(decoder, other_layers(decoder, forward.tally, before, sharded=True))
    return output


def _refuse_unknown_tensors(decoder: Any, given: dict[str, Any]) -> None:
    """Those that the decoder only hands on are for attention to refuse."""
    known = *PER_TOKEN, *PER_MARKED_TOKEN
    if unknown := [name for name in pictures.beside_text(given) if name not in known]:
        takes = inspect.signature(decoder.forward).parameters
        reasons = [f"it takes {x}, which cannot be cut into shards" for x in unknown if x in takes]
        refuse_on_shards(decoder, reasons)


def _gathered(model: Any, mark: Mark, forward: Forward) -> Batch:
    with comparing(mark.group, "the decoder's input") as facts:
        shards = _checked_shards(model, mark, forward)
        for name, x in ("the input", shards.tokens), ("position_ids", shards.position_ids):
            facts[f"shape of {name}"] = None if x is None else tuple(x.shape)
        facts["layout"] = mark.layout
    return gather_batch(shards, mark.layout, ranks_of(mark.group))


def _checked_shards(model: Any, mark: Mark, forward: Forward) -> Shards:
    given, outermost = forward.given, forward.outwards()[-1].given
    if outermost.get("use_cache") or cache_in(given) is not None:
        raise NotImplementedError(
            "A KV cache (use_cache=True or past_key_values) cannot be used under context "
            "parallelism. Pass use_cache=False, or to generate, first call "
            "set_context_parallel_group(model, None)."
        )
    unseen = {} if forward.outer or torch.compiler.is_compiling() else unseen_head_arguments()
    known = {name: x for name, x in unseen.items() if x is not None} | _known(forward)
    is_packed = "cu_seq_lens_q" in known or "seq_idx" in known
    if given.get("position_ids") is None and (is_packed or not forward.is_whole):
        raise ValueError(
            "position_ids is required under context parallelism, since a shard does not know its "
            "place. Pass shard(position_ids, cp_size, cp_rank, seq_dim=-1)."
        )
    if not isinstance(given.get("attention_mask"), Tensor | None):
        raise NotImplementedError(
            f"{type(model).__name__} cannot run on shards: it was handed masks that were built "
            "from one shard. Call it with a 2-D attention_mask, or run without context parallelism."
        )
    if (tokens := _tokens_of(given)) is None:
        raise refusal("input_ids", given.get("input_ids"), "a 2-D tensor, or inputs_embeds")
    if isinstance(kept := known.get("logits_to_keep", 0), int) and kept:
        raise NotImplementedError(
            f"logits_to_keep={kept} would keep the last tokens of each shard, not of the sequence. "
            "Leave it out, or pass a tensor of indices into this rank's shard."
        )
    losses.check_targets(model, known)
    others = {}
    if forward.is_whole:
        pictures.check_joinable(given, _shape_of(given), mark.group.size())
        others = pictures.beside_text(given)
    return shards_of(tokens, given, known, others, mark.group.size())
