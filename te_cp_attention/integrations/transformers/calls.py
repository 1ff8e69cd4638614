"""See each call of a model through: find its documents, and hand its decoder the right rows."""

import inspect
from typing import Any

import torch
from torch import Tensor

from ...adapters.transformers import (
    MARKERS,
    PER_MARKED_TOKEN,
    PER_TOKEN,
    cache_in,
)
from ...arguments import refusal
from ...runtime.groups import ranks_of
from . import losses, pictures
from .batches import Batch
from .callers import unseen_head_arguments, unseen_wrapper_labels
from .forwards import (
    NAME,
    SEAM,
    Forward,
    Mark,
    Role,
    comparing,
    entering,
    known_batch,
    mark_of,
    noting_losses,
)
from .heads import has_stock_forward
from .inputs import Call, by_name, known_to, restore_markers, shape_of, tokens_of
from .keys import refuse_unread, without_options
from .markers import plain_padding
from .masks import CausalMask, bind_handed_masks, masks_in
from .objections import (
    decoder_of,
    has_only_mixers,
    other_layers,
    refuse_on_shards,
    refuse_unused,
)
from .reading import gather_batch
from .shards import Shards, shards_of
from .targets import IGNORED, unshifted
from .whole_rows import decode_whole_rows, with_plain_padding


def guarded(head: Any, plain: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a head's `forward`, which adapter libraries call directly."""
    if (mark := mark_of(head)) is None:  # Another library wrapped this, and still calls it.
        return plain(*args, **kwargs)
    given = by_name(plain, args, kwargs)
    with entering(given, mark.group) as forward, noting_losses() as noted:
        _check_keys(head, forward)
        if given.get("labels") is not None:
            losses.check_labelled_call(head, mark.own_loss, given)
        output = _call_marked(head, mark, forward, plain, args, kwargs)
        losses.guard_router_loss(head, given, output)
        losses.check_returned_loss(head, given, noted, output)
    return output


def guarded_wrapper(wrapper: Any, head: Any, plain: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for the `forward` of a module around the head, which was given the group."""
    if mark_of(head) is None:
        return plain(*args, **kwargs)
    given = by_name(plain, args, kwargs)
    with noting_losses() as noted:
        output = plain(*args, **kwargs)
        losses.check_returned_loss(wrapper, given, noted, output, is_wrapper=True)
    return output


def call_model(model: Any, plain: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Every call of a model of transformers, and of each such model inside it."""
    mark = mark_of(model)
    if (seam := getattr(model, SEAM, None)) is not None:
        return seam(by_name(model.forward, args, kwargs))
    if mark is None and model.config._attn_implementation != NAME:
        return plain(*args, **kwargs)
    given = by_name(model.forward, args, kwargs)
    if mark is None and shape_of(given) is None:  # such as a vision tower
        return plain(*args, **kwargs)
    with entering(given, None if mark is None else mark.group) as forward:
        _check_keys(model, forward)
        if mark is not None:
            with noting_losses() as noted:
                output = _call_marked(model, mark, forward, plain, args, kwargs)
                losses.check_changes(model, noted, output)  # Its hooks have run by now.
            return output
        args, kwargs = with_plain_padding(model, forward, args, kwargs)
        if decoder_of(model) is model:
            output = decode_whole_rows(model, forward, plain, args, kwargs)
        else:
            output = plain(*args, **kwargs)
        if forward.outer is None and not forward.tally.is_traced and not forward.tally.calls:
            refuse_unused(model)
        return output


def _check_keys(model: Any, forward: Forward) -> None:
    """Once, since a model may hand the arguments that it has read to its decoder too."""
    if not any(each.has_known_keys for each in forward.outwards()):
        refuse_unread(model, without_options(forward.given))
        forward.has_known_keys = has_stock_forward(model)


def _call_marked(
    model: Any, mark: Mark, forward: Forward, plain: Call, args: Any, kwargs: Any
) -> Any:
    """A head's call and its `forward` both come here, and the first one does the work."""
    if mark.role is Role.TEXT_HEAD and has_stock_forward(model):
        _refuse_unknown_tensors(model, forward.given)
    if mark.role in (Role.TEXT_HEAD, Role.OTHER) or forward.source is not None:
        return plain(*args, **kwargs)
    if mark.role is Role.DECODER:
        return _decode_shards(model, mark, forward, plain)
    if forward.batch is not None:
        return plain(*args, **kwargs)
    forward.is_whole = len(pictures.beside_text(forward.given)) > 0
    batch = forward.batch = _gathered(model, mark, forward)
    given = pictures.as_whole_rows(forward.given, batch) if forward.is_whole else forward.given
    if not forward.is_whole or given.get("attention_mask") is None:
        padding = _no_padding(given)
    else:
        padding = plain_padding(given["attention_mask"])
    return plain(**given | {"attention_mask": padding, "use_cache": False})


def _no_padding(given: dict[str, Any]) -> Tensor:
    """Given no mask, transformers would take the jumps in a shard's positions for documents."""
    return torch.ones(shape_of(given), dtype=torch.long, device=tokens_of(given).device)


def _decode_shards(decoder: Any, mark: Mark, forward: Forward, plain: Call) -> Any:
    if has_only_mixers(decoder):
        restore_markers(forward)
    given, before = forward.given, forward.tally.calls
    batch = _gathered(decoder, mark, forward) if forward.batch is None else forward.batch
    _refuse_unknown_tensors(decoder, given)
    if forward.is_whole:
        given = pictures.as_shards(decoder, given, batch, tokens_of(given).device)
    elif given.get("position_ids") is None:
        refuse_on_shards(decoder, ["its head does not hand position_ids on"])
    masks = masks_in(given.get("attention_mask"))
    if not any(isinstance(mask, CausalMask) for mask in masks):
        if any(mask.dim() != 2 for mask in masks):
            refuse_on_shards(decoder, ["its head builds the attention mask as a tensor"])
        given = given | {"attention_mask": _no_padding(given)}
    bind_handed_masks(forward, batch)
    output = plain(**given | {"use_cache": False})
    refuse_on_shards(decoder, other_layers(decoder, forward.tally, before, sharded=True))
    return output


def _refuse_unknown_tensors(model: Any, given: dict[str, Any]) -> None:
    """For a model that runs on shards. Those that it only hands on are for attention to refuse."""
    known = *PER_TOKEN, *PER_MARKED_TOKEN
    if unknown := [name for name in pictures.beside_text(given) if name not in known]:
        takes = inspect.signature(inspect.unwrap(model.forward)).parameters
        reasons = [f"it takes {x}, which cannot be cut into shards" for x in unknown if x in takes]
        refuse_on_shards(model, reasons)


def _gathered(model: Any, mark: Mark, forward: Forward) -> Batch:
    with comparing(mark.group, "the decoder's input") as facts:
        shards = _checked_shards(model, mark, forward)
        for name, x in ("the input", shards.tokens), ("position_ids", shards.position_ids):
            facts[f"shape of {name}"] = None if x is None else tuple(x.shape)
        facts["layout"] = mark.layout
    return known_batch() or gather_batch(shards, mark.layout, ranks_of(mark.group))


def _checked_shards(model: Any, mark: Mark, forward: Forward) -> Shards:
    given, outermost = forward.given, forward.outwards()[-1].given
    if outermost.get("use_cache") or cache_in(given) is not None:
        raise NotImplementedError(
            "A KV cache (use_cache=True or past_key_values) cannot be used under context "
            "parallelism. Pass use_cache=False, or to generate, first call "
            "set_context_parallel_group(model, None)."
        )
    unseen = {} if forward.outer or torch.compiler.is_compiling() else unseen_head_arguments()
    known = {name: x for name, x in unseen.items() if x is not None} | known_to(forward)
    is_packed = any(name in known for name in MARKERS)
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
    if (tokens := tokens_of(given)) is None:
        raise refusal("input_ids", given.get("input_ids"), "a 2-D tensor, or inputs_embeds")
    if isinstance(kept := known.get("logits_to_keep", 0), int) and kept:
        raise NotImplementedError(
            f"logits_to_keep={kept} would keep the last tokens of each shard, not of the sequence. "
            "Leave it out, or pass a tensor of indices into this rank's shard."
        )
    losses.check_targets(model, known)
    if "shift_labels" not in known and not torch.compiler.is_compiling():
        labels = unseen_wrapper_labels(model, shape_of(given))
        known["shift_labels"] = unshifted(labels, given.get("input_ids"))
    others = {}
    if forward.is_whole:
        pictures.check_joinable(given, shape_of(given), mark.group.size())
        others = pictures.beside_text(given)
    if isinstance(targets := known.get("shift_labels"), Tensor) and "ignore_index" in known:
        known["shift_labels"] = targets.masked_fill(targets == known["ignore_index"], IGNORED)
    return shards_of(tokens, given, known, others, mark.group.size())
