"""What a model gets when it asks transformers for a mask: a description, not a square tensor."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from ...adapters.transformers import tunes_temperature
from .batches import Batch
from .documents import counted_by_number
from .forwards import NAME, Forward, Tally, comparing, current, group_of
from .markers import Documents
from .predicates import Rule, rule_of
from .reading import whole_batch
from .shards import check_shapes
from .translation import Translation, places_in_documents, translate


class NoTensorError(NotImplementedError, AttributeError):
    """An AttributeError too, so that `hasattr` still answers."""


class Request(NamedTuple):
    rule: Rule | str  # or why there is none. A model may ask for a mask that it never uses.
    padding: Tensor | None  # [batch, history + tokens]; True is a real token
    shape: tuple[int, int]  # of the input
    history: int  # the tokens that a cache has seen
    keys: int  # the input's, and those that a cache has kept
    needs_places: bool


class Binding(NamedTuple):
    """All that a layer needs, also when it is rerun after its forward has ended."""

    translation: Translation
    shape: tuple[int, int]  # of the queries on this rank
    keys: int
    places: Tensor | None
    batch: Batch
    tally: Tally

    @property
    def is_sharded(self) -> bool:
        return self.batch.ranks.size > 1


class CausalMask:
    """Made once per forward for each kind of layer.

    It is the one thing that every model hands to its attention, so the batch travels on it. It is
    no dataclass or tuple, because FSDP would copy those and cast their tensors.
    """

    ndim = 4  # PaliGemma's decoder asks transformers for a mask again, from this one.

    def __init__(self, request: Request, is_for_decoder: bool) -> None:
        self.request, self.shape = request, (request.shape[0], 1, request.shape[1], request.keys)
        self.is_for_decoder = is_for_decoder  # A model around the decoder made it.
        self.binding: Binding | None = None
        self.last_queries = 0  # if only so many are left

    def __getitem__(self, index: Any) -> "CausalMask":
        """Gemma 4 runs its last layers on the tokens of `logits_to_keep` alone."""
        is_slices = isinstance(index, tuple) and all(isinstance(x, slice) for x in index)
        ends = [(x.start or 0, x.stop, x.step) for x in index] if is_slices else []
        start, whole = ends[2][0] if len(ends) == 4 else 1, (0, None, None)
        if start > 0 or ends != [whole, whole, (start, None, None), whole]:
            self._refuse_use(index)
        if start == 0:
            return self
        narrowed = CausalMask(self.request, self.is_for_decoder)
        narrowed.binding, narrowed.last_queries = self.binding, -start
        return narrowed

    def _refuse_use(self, _: object) -> NoReturn:
        raise NoTensorError(
            f"attn_implementation={NAME!r} never builds the attention mask, but this model uses it "
            "as a tensor. Use attn_implementation='eager', without context parallelism."
        )

    __getattr__ = __add__ = __radd__ = __invert__ = _refuse_use


def _whole_batch(request: Request, documents: Documents, parts: Tensor | None) -> Batch:
    if documents.position_ids is None and parts is not None:  # The decoder's `forward` was called.
        documents = documents._replace(position_ids=counted_by_number(parts))
    padding = None if request.history else request.padding
    check_shapes(documents.position_ids, padding, request.shape, 1)
    return whole_batch(documents, request.padding, request.shape, request.history)


def binding_of(request: Request, source: Batch | Documents, tally: Tally) -> Binding | None:
    """`source` is the gathered batch under CP."""
    if isinstance(rule := request.rule, str):
        return None
    if isinstance(source, Batch):
        batch = source
        queries, keys = batch.tokens, batch.tokens
    else:
        batch = _whole_batch(request, source, rule.parts)
        queries, keys = request.shape[1], request.keys
    places = places_in_documents(batch) if request.needs_places else None
    shape, own_keys = (batch.rows, queries // batch.ranks.size), keys // batch.ranks.size
    return Binding(translate(rule, batch, queries, keys), shape, own_keys, places, batch, tally)


def checked_binding(module: Any, mask: Any, step: str) -> Binding | None:
    """The binding on the mask that `module` got. Under CP it must be one for shards."""
    group, binding = group_of(module), mask.binding if isinstance(mask, CausalMask) else None
    with comparing(group, step):
        if group is not None and (binding is None or not binding.is_sharded):
            raise NotImplementedError(
                f"{type(module).__name__} cannot run on shards whose positions were never "
                "gathered. Call the model or its decoder with a 2-D attention_mask, not the "
                "decoder's forward or a layer."
            )
    return binding


def masks_in(attention_mask: Any) -> list[Any]:
    """A decoder may be handed a mask for each kind of layer."""
    masks = attention_mask.values() if isinstance(attention_mask, dict) else [attention_mask]
    return [mask for mask in masks if mask is not None]


def bind_handed_masks(forward: Forward, source: Batch | Documents) -> None:
    forward.source = source
    for mask in masks_in(forward.given.get("attention_mask")):
        if isinstance(mask, CausalMask):
            mask.binding = binding_of(mask.request, source, forward.tally)


def describe_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor,
    kv_offset: int,
    mask_function: Callable[..., Tensor],
    attention_mask: Tensor | CausalMask | None,
    config: Any,
    **_: Any,  # how to build a tensor, and hints that repeat `mask_function`
) -> CausalMask:
    if isinstance(attention_mask, CausalMask):
        return attention_mask
    rule, history = rule_of(mask_function), int(q_offset)
    if not isinstance(rule, str) and history + q_length != kv_offset + kv_length:
        raise NotImplementedError(
            f"The cache or attention_mask spans {kv_offset + kv_length} tokens, but the input ends "
            f"at token {history + q_length}. attn_implementation='te_cp' needs the default "
            "dynamic cache, and a mask with one entry for each token so far."
        )
    needs_places = tunes_temperature(config) and not history
    request = Request(
        rule, attention_mask, (batch_size, q_length), history, kv_length, needs_places
    )
    forward = current()
    mask = CausalMask(request, is_for_decoder=forward is not None and forward.source is None)
    if forward is not None and forward.source is not None:
        mask.binding = binding_of(request, forward.source, forward.tally)
    return mask
