"""What a batch costs, from the layers of the model's text decoder.

An estimate is enough: a wrong one costs time, and never changes a result. Towers are left out.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.nn import Embedding

from ....adapters import transformers as names
from ....adapters import transformers_sparse as sparse
from ....dealing import AttentionWork, ModelWork
from ....plan.runs import Ints
from ..inputs import shape_of
from ..objections import decoder_of, layer_types, text_modules
from ..predicates import Rule
from .batches import pack_on_host
from .swap import attention_layers


@dataclass(frozen=True)
class DecoderWork:
    parameters: int
    attention: tuple[tuple[Rule, AttentionWork], ...]  # one for each kind of layer

    @property
    def rules(self) -> list[Rule]:
        """A decoder without attention has the plain one, for its mixers."""
        return list(dict.fromkeys(rule for rule, _ in self.attention)) or [Rule()]

    def of_batch(self, batch: Mapping[str, Any], head: Any) -> float:
        """Padding passes through the weights, and not through attention."""
        rows, tokens = shape_of(dict(batch)) or (0, 0)
        pack = pack_on_host(batch, head)
        lengths = np.full(rows, tokens) if pack is None else pack.lengths
        attention = (work.flops(_pieces(lengths, rule.chunk)) for rule, work in self.attention)
        return ModelWork(self.parameters).of_pack(lengths, rows * tokens) + sum(attention)


def _pieces(lengths: Ints, chunk: int | None) -> Any:
    """In a chunked layer, each chunk attends as a document of its own."""
    if chunk is not None:
        whole, rest = np.divmod(lengths, chunk)
        lengths = np.append(np.full(whole.sum(), chunk), rest)
    return lengths.astype(np.float64)


def _size(keys: tuple[str, ...], *owners: Any) -> int | None:
    found = (getattr(owner, key, None) for owner in owners for key in keys)
    return next((x for x in found if isinstance(x, int) and x > 0), None)


def _rule_of(layer: Any, config: Any) -> Rule:
    """A model that lists no kinds of layers has its window in all of them."""
    kinds, number = layer_types(config), getattr(layer, "layer_idx", None)
    kind = kinds[number] if isinstance(number, int) and number < len(kinds) else None
    if kind == names.CHUNKED_LAYER:
        return Rule(chunk=_size(names.CHUNK, layer, config))
    if kind in (None, names.SLIDING_LAYER):
        return Rule(window=_size(names.WINDOW, layer, config))
    return Rule()


def _sparse(
    layer: Any, config: Any, heads: int, qk_dim: int, v_dim: int
) -> Iterator[AttentionWork]:
    """One key for so many tokens costs as much as a key that is so many times narrower."""
    if latent := _size(sparse.LATENT, layer):
        qk_dim, v_dim = latent + (_size(sparse.ROTATED, layer) or 0), latent
    if pool := sparse.pool_of(layer):
        yield AttentionWork(1, heads, qk_dim, v_dim, _size(names.WINDOW, layer, config))
    indexer, pool = sparse.indexer_of(layer), pool or 1
    most_keys = None if pool > 1 and indexer is None else sparse.tokens_chosen(config)
    yield AttentionWork(1, heads, qk_dim // pool, v_dim // pool, most_keys)
    if indexer is not None:  # It scores every earlier key, with one product of attention's four.
        pool = _size(sparse.INDEX_POOL, indexer, config) or 1
        width = (_size(sparse.INDEX_HEADS, config) or 1) * (_size(sparse.INDEX_DIM, config) or 1)
        yield AttentionWork(1, 1, width // (4 * pool), 0)


def _attention(decoder: Any) -> Iterator[tuple[Rule, AttentionWork]]:
    config, layers = decoder.config, set(attention_layers(decoder))
    width = _size(names.WIDTH, config) or 0
    for layer in text_modules(decoder, config):
        # Some blocks are named after the attention inside them.
        if layer not in layers or len(layers.intersection(layer.modules())) > 1:
            continue
        rule, heads = _rule_of(layer, config), _size(names.HEADS, layer, config) or 1
        qk_dim = _size(names.QK_DIM, layer, config) or width // heads
        v_dim = _size(names.V_DIM, layer, config) or qk_dim
        if sparse.is_sparse(layer):
            yield from ((rule, x) for x in _sparse(layer, config, heads, qk_dim, v_dim))
        else:
            yield rule, AttentionWork(1, heads, qk_dim, v_dim, rule.window)


def _parameters(decoder: Any) -> int:
    """Tables are only looked up, but the head is as large as that of the words."""
    config = decoder.config
    reached = (_size(names.EXPERTS_PER_TOKEN, config) or 1) / (_size(names.EXPERTS, config) or 1)
    tables = {id(x.weight) for x in decoder.modules() if isinstance(x, Embedding)}
    counts = (
        x.numel() * (reached if "experts" in name.split(".") else 1)
        for name, x in decoder.named_parameters()
        if id(x) not in tables
    )
    head = (_size(names.WORDS, config) or 0) * (_size(names.WIDTH, config) or 0)
    return round(sum(counts)) + head


def work_of(head: Any) -> DecoderWork:
    decoder = decoder_of(head)
    kinds = Counter(_attention(decoder)).items()
    attention = tuple((rule, replace(work, layers=count)) for (rule, work), count in kinds)
    return DecoderWork(_parameters(decoder), attention)
