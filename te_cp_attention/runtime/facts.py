"""A forward's facts: all that shapes its plan, and all else that its result depends on."""

from functools import lru_cache
from hashlib import blake2b

from torch import Tensor

from ..encoding import content_of
from ..mask import Contents
from ..offsets import preview
from ..plan.problem import Placement, Strategy
from .agreement import DIRECTION, PATH
from .context import Inputs, Options
from .fingerprints import Facts
from .plans import PACKED_PLANS_KEPT

_OWN_OPTIONS = "tracker", "is_traced", "switches"  # These may differ between ranks.
_SHAPED = "q", "k", "v", "bias", "sinks", "hidden", "slopes"


@lru_cache(maxsize=PACKED_PLANS_KEPT)
def _digest(content: bytes) -> str:
    return f"hash {blake2b(content, digest_size=8).hexdigest()}"


class _Mask:
    """Ranks compare its `repr`. Its words take longer, and only an error needs them."""

    def __init__(self, content: bytes) -> None:
        self.content = content

    def __repr__(self) -> str:
        return _digest(self.content)

    def __str__(self) -> str:
        x = Contents.of(self.content).slices
        back, ahead = (x.k1 - x.q1 - x.lo).max(initial=0), (x.hi - x.k1 + x.q1).max(initial=0)
        lengths = f"lengths {preview(x.q1 - x.q0)} at {preview(x.q0)}"
        return f"{lengths}, seeing up to {back} keys back and {ahead} ahead ({self!r})"


def facts_of_batch(mask: Tensor, layout: Tensor | str) -> Facts:
    """Those that every forward has. The two are encoded, or the layout is a name."""
    return {
        DIRECTION: "forward",
        PATH: "te_cp_attention",
        "mask": _Mask(content_of(mask)),
        "layout": layout if isinstance(layout, str) else _digest(content_of(layout)),
    }


def facts_of(x: Inputs, options: Options, placement: Placement, strategy: Strategy) -> Facts:
    given = {name: getattr(x, name) for name in _SHAPED}
    return {
        **{f"shape of {name}": None if t is None else tuple(t.shape) for name, t in given.items()},
        **{name: value for name, value in options._asdict().items() if name not in _OWN_OPTIONS},
        **facts_of_batch(x.mask, options.layout if x.layout is None else x.layout),
        "dtype": x.q.dtype,
        "dtype of the bias": None if x.bias is None else x.bias.dtype,
        "link_gb_per_s": float(placement.link_gb_per_s),
        "strategy": strategy,
        "hash of the padding": int(x.mask.numpy()[0]),
        "layer": None if x.layer is None else x.layer.item(),
    }
