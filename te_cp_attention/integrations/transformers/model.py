"""Turn context parallelism (CP) on for a model."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import torch
import torch.distributed as dist

from ...arguments import choose, optional_group, refusal
from ...layout import NAMES, ZIGZAG
from . import losses
from .calls import guarded
from .forwards import MARK, Mark, Role, registered
from .obstacles import decoder_of, refuse_shards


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
    for module in head.modules():
        vars(module).pop(MARK, None)
    _unwrap(head, "forward", guarded)
    _unwrap(head, "_loss_function", losses.checked_loss)
    if group is None or not is_on:
        return
    layout = layout or registered().layout or ZIGZAG
    for number, (module, role) in enumerate(_roles(head).items()):
        vars(module)[MARK] = Mark(group, layout, role, torch.tensor(number, device="cpu"))
    # A partial, unlike a closure, follows the model into a deep copy. Callers read its signature.
    head.forward = update_wrapper(partial(guarded, head, head.forward), head.forward, updated=())
    if head.can_generate():
        head.loss_function = partial(losses.checked_loss, head.loss_function)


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
    roles = dict.fromkeys([*around, *decoder.modules()], Role.OTHER) | {decoder: Role.DECODER}
    if (embedder := _embedder_among(around, decoder)) is not None:
        roles[embedder] = Role.EMBEDDER
    return roles


def _unwrap(head: Any, key: str, wrapper: Callable[..., Any]) -> None:
    wrapped, name = vars(head).get(key), key.lstrip("_")
    if isinstance(wrapped, partial) and wrapped.func is wrapper:
        del vars(head)[key]
        if getattr(head, name) != wrapped.args[-1]:  # It was not the class's own.
            setattr(head, name, wrapped.args[-1])
