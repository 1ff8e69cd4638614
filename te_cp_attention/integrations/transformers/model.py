"""Turn context parallelism (CP) on for a model."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import torch
import torch.distributed as dist

from ...arguments import choose, optional_group, refusal
from ...functional import lasting_layer_number
from ...layout import NAMES, ZIGZAG
from . import losses
from .calls import guarded, guarded_wrapper
from .forwards import MARK, Mark, Role, registered
from .heads import loss_function_of, own_loss_of, wrappers_around
from .objections import adapter_objections, decoder_of, refuse_on_shards, refuse_shards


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
    if is_on := group is not None and group.size() > 1:
        refuse_shards(head)
        refuse_on_shards(model, adapter_objections(model))
    for module in head.modules():
        vars(module).pop(MARK, None)
    _unwrap(head, "forward", guarded)
    _unwrap(head, "_loss_function", losses.checked_loss)
    wrappers: list[Any] = wrappers_around(head, model)
    for wrapper in wrappers:
        _unwrap(wrapper, "forward", guarded_wrapper)
    if group is None or not is_on:
        return
    layout = layout or registered().layout or ZIGZAG
    own_loss = own_loss_of(head) if head.can_generate() else ""
    for number, (module, role) in enumerate(_roles(head).items()):
        vars(module)[MARK] = Mark(group, layout, role, lasting_layer_number(number), own_loss)
    _wrap_forward(head, guarded, head)
    for wrapper in wrappers:
        _wrap_forward(wrapper, guarded_wrapper, wrapper, head)
    if head.can_generate():
        head.loss_function = partial(losses.checked_loss, loss_function_of(head))


def _wrap_forward(module: Any, guard: Callable[..., Any], *models: Any) -> None:
    """A partial, unlike a closure, follows the model into a deep copy. It keeps the signature."""
    plain = module.forward
    module.forward = update_wrapper(partial(guard, *models, plain), plain, updated=())


def _models_around(decoder: Any, head: Any) -> list[Any]:
    """From the outside in."""
    from transformers import PreTrainedModel

    models = [x for x in head.modules() if isinstance(x, PreTrainedModel)]
    return [x for x in models if x is not decoder and decoder in x.modules()]


def _embedder_among(around: list[Any], decoder: Any) -> Any:
    return next((x for x in around[::-1] if type(x.config) is not type(decoder.config)), None)


def embedder_of(head: Any) -> Any:
    """The model that puts pictures among the tokens, or None."""
    decoder = decoder_of(head)
    return _embedder_among(_models_around(decoder, head), decoder)


def _roles(head: Any) -> dict[torch.nn.Module, Role]:
    decoder = decoder_of(head)
    around = _models_around(decoder, head)
    embedder = _embedder_among(around, decoder)
    roles = dict.fromkeys(decoder.modules(), Role.OTHER) | {decoder: Role.DECODER}
    roles |= dict.fromkeys(around, Role.TEXT_HEAD if embedder is None else Role.OTHER)
    if embedder is not None:
        roles[embedder] = Role.EMBEDDER
    return roles


def _unwrap(head: Any, key: str, wrapper: Callable[..., Any]) -> None:
    wrapped, name = vars(head).get(key), key.lstrip("_")
    if isinstance(wrapped, partial) and wrapped.func is wrapper:
        del vars(head)[key]
        inherited = head.forward if name == "forward" else loss_function_of(head)
        if inherited != wrapped.args[-1]:
            setattr(head, name, wrapped.args[-1])
