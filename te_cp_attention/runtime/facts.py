"""A forward's facts in words: all that shapes its plan, and all else that its result depends on."""

from functools import lru_cache
from hashlib import blake2b
from typing import Any

from ..mask import Contents
from ..offsets import preview
from ..plan.problem import Strategy
from .agreement import DIRECTION, PATH
from .fingerprints import Facts
from .jobs import PACKED_JOBS_KEPT, Order

_OWN_OPTIONS = "groups", "tracker", "is_traced", "switches"  # These may differ between ranks.


def _digest(content: bytes) -> str:
    return f"hash {blake2b(content, digest_size=8).hexdigest()}"


def _mask_in_words(content: bytes) -> str:
    x = Contents.of(content).slices
    window = (x.k1 - x.q1 - x.lo).max(initial=0), (x.hi - x.k1 + x.q1).max(initial=0)
    lengths = f"lengths {preview(x.q1 - x.q0)} at {preview(x.q0)}"
    return (
        f"{lengths}, seeing up to {window[0]} keys back and {window[1]} ahead ({_digest(content)})"
    )


@lru_cache(maxsize=PACKED_JOBS_KEPT)
def _facts_of_order(order: Order) -> Facts:
    """The layers of a step share them. Only the words are cached; they are always compared."""
    facts = {name: x for name, x in order.options._asdict().items() if name not in _OWN_OPTIONS}
    facts |= {
        DIRECTION: "forward",
        PATH: "te_cp_attention",
        "mask": _mask_in_words(order.mask),
        "layout": order.layout if isinstance(order.layout, str) else _digest(order.layout),
        "dtype": order.dtype,
        "dtype of the bias": order.bias_dtype,
        "link_gb_per_s": order.placement.link_gb_per_s,
    }
    return {name: str(value) for name, value in facts.items()}


def facts_of(order: Order, strategy: Strategy, inputs: Any) -> Facts:
    shapes = {
        f"shape of {name}": "None" if x is None else str(tuple(x.shape))
        for name, x in zip(inputs._fields[:7], inputs, strict=False)
    }
    others = {
        "strategy": str(strategy),
        "hash of the padding": str(inputs.mask.numpy()[0]),
        "layer": "None" if inputs.layer is None else str(inputs.layer.item()),
    }
    return shapes | _facts_of_order(order) | others
