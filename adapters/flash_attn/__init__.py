"""One interface to the private forward and backward functions of every flash-attn generation.

`load()` returns an `Adapter`. Nothing here imports flash-attn before that call.
"""

from .adapter import Adapter
from .limits import Unsupported, Use
from .loading import GENERATIONS, Unavailable, installed, load, load_generation

__all__ = [
    "GENERATIONS",
    "Adapter",
    "Unavailable",
    "Unsupported",
    "Use",
    "installed",
    "load",
    "load_generation",
]
