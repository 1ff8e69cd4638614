"""Turn context parallelism (CP) on for a model, and see each of its calls through."""

import inspect
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...arguments import choose, optional_group, refusal
from ...layout import NAMES, ZIGZAG
from . import losses
from .batches import gather_batch
from .callers import refuse_stock_evaluation, unseen_head_arguments
from .documents import packed_lengths
from .forwards import MARK, NAME, Forward, Mark, comparing, entering, group_of, registered
from .obstacles import decoder_of, refuse_other_layers, refuse_pack, refuse_shards, refuse_unused
from .shards import Shards, shards_of

Call = Callable[..., Any]


def set_context_parallel_group(
    model: torch.nn.Module, group: dist.ProcessGroup | None, *, layout: str | None = None
) -> None:
    """From now on `model` takes, and returns, this rank's shard. None turns CP off again.

    `layout` names how the shards are cut: by default as `register` was told, or else zigzag.
    A pack in the balanced layout comes with `cu_seq_lens_q`, the offsets by which it was cut.
    """
    from transformers import PreTrainedModel

    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    head: Any = next((x for x in modules if isinstance(x, PreTrainedModel)), None)
    if head is None:
        raise refusal("model", model, "a model of transformers, or a module that holds one")
    group = optional_group("group", group)
    if layout is not None:
        choose("layout", layout, NAMES)
    mark = None
    if group is not None and group.size() > 1:
        refuse_shards(head)
        mark = Mark(group, layout or registered().layout or ZIGZAG)
    for module in head.modules():
        vars(module).pop(MARK, None)
    _unwrap(head, "forward", _guarded)
    _unwrap(head, "_loss_function", losses.checked_loss)
    if mark is None:
        return
    for module in head, *decoder_of(head).modules():
        vars(module)[MARK] = mark
    # A partial, unlike a closure, follows the model into a deep copy. Callers read its signature.
    head.forward = update_wrapper(partial(_guarded, head, head.forward), head.forward, updated=())
    if head.can_generate():
        head.loss_function = partial(losses.checked_loss, head.loss_function)


def _unwrap(head: Any, key: str, wrapper: Call) -> None:
    wrapped, name = vars(head).get(key), key.lstrip("_")
    if isinstance(wrapped, partial) and wrapped.func is wrapper:
        del vars(head)[key]
        if getattr(head, name) != wrapped.args[-1]:  # It was not the class's own.
            setattr(head, name, wrapped.args[-1])


def _by_name(forward: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = inspect.signature(forward).parameters if args else ()
    return {**dict(zip(names, args, strict=False)), **kwargs}


def _shape_of(given: dict[str, Any]) -> tuple[int, ...] | None:
    tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    return tuple(tokens.shape[:2]) if isinstance(tokens, Tensor) else None


def _guarded(head: Any, plain: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a head's `forward`, which adapter libraries call directly."""
    if (group := group_of(head)) is None:  # Another library wrapped this, and still calls it.
        return plain(*args, **kwargs)
    given = _by_name(plain, args, kwargs)
    with entering(given, group) as forward:
        if labelled := given.get("labels") is not None:
            losses.check_labelled_call(head, given)
        output = plain(*args, **kwargs)
        if labelled:
            losses.check_returned_loss(head, forward, output[0])
        losses.guard_router_loss(head, given, output)
    return output


def call_model(model: Any, plain: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Every call of a model of transformers, and of each such model inside it."""
    group = group_of(model)
    if group is None and model.config._attn_implementation != NAME:
        return plain(*args, **kwargs)
    given = _by_name(model.forward, args, kwargs)
    if group is None and _shape_of(given) is None:  # such as a vision tower
        return plain(*args, **kwargs)
    with entering(given, group) as forward:
        if group is None:
            return _call_whole(model, forward, partial(plain, *args, **kwargs))
        if decoder_of(model) is model and forward.batch is None:
            return _call_on_shards(model, forward, group, plain)
        return plain(*args, **kwargs)


def _call_whole(model: Any, forward: Forward, run: Call) -> Any:
    shape, lengths = _shape_of(forward.given), []
    if is_decoder := decoder_of(model) is model:
        calls = (each.given for each in forward.outwards() if _shape_of(each.given) == shape)
        given = next((each for each in calls if each.get("position_ids") is not None), {})
        if lengths := packed_lengths(given.get("position_ids"), _padding_of(forward)):
            refuse_pack(model, lengths, has_positions=given is forward.given)
    output = run()
    if forward.outer is None and not forward.attention_calls:
        refuse_unused(model)
    if is_decoder and lengths:
        refuse_other_layers(model, forward.attention_calls, sharded=False)
    return output


def _padding_of(forward: Forward) -> Tensor | None:
    """A head may have turned it into masks by the time that it calls the decoder."""
    masks = (each.given.get("attention_mask") for each in forward.outwards())
    return next((x for x in masks if isinstance(x, Tensor) and x.dim() == 2), None)


def _call_on_shards(decoder: Any, forward: Forward, group: dist.ProcessGroup, plain: Call) -> Any:
    with comparing(group, "the decoder's input") as facts:
        shards = _checked_shards(decoder, forward, group)
        facts["shape of the input"] = str(tuple(shards.positions.shape))
        facts["layout"] = shards.layout
    forward.batch = gather_batch(shards, group)
    output = plain(**{**forward.given, "attention_mask": None, "use_cache": False})
    refuse_other_layers(decoder, forward.attention_calls, sharded=True)
    return output


def _checked_shards(decoder: Any, forward: Forward, group: dist.ProcessGroup) -> Shards:
    given = forward.given
    if given.get("use_cache") or given.get("past_key_values") is not None:
        raise NotImplementedError(
            "A KV cache (use_cache=True or past_key_values) cannot be used under context "
            "parallelism. Pass use_cache=False, or to generate, first call "
            "set_context_parallel_group(model, None)."
        )
    if given.get("position_ids") is None:
        raise ValueError(
            "position_ids is required under context parallelism, since a shard does not know its "
            "place. Pass shard(position_ids, cp_size, cp_rank, seq_dim=1)."
        )
    if not isinstance(given.get("attention_mask"), Tensor | None):
        raise NotImplementedError(
            f"{type(decoder).__name__} cannot run on shards: it was handed masks that were built "
            "from one shard. Call it with a 2-D attention_mask, or run without context parallelism."
        )
    if (shape := _shape_of(given)) is None:
        raise refusal("input_ids", given.get("input_ids"), "a tensor, or inputs_embeds")
    if not torch.is_grad_enabled():
        refuse_stock_evaluation()
    of_head = forward.outwards()[-1].given if forward.outer else unseen_head_arguments()
    known = {name: x for each in (of_head, given) for name, x in each.items() if x is not None}
    losses.check_targets(decoder, known)
    return shards_of(given, known, shape, group.size(), vars(decoder)[MARK].layout)
