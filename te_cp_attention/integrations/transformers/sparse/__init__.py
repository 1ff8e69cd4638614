"""Run a model's sparse attention through `select_keys` and `attend_selected`.

A layer keeps its own `forward`, with all its projections, norms and rotations. `masks.py` brings it
the batch, and `calls.py` sees its call through. Meanwhile `functions.py` stands in for what would
build a square or expand the latents, and `scores.py` for the indexer's scores. `attention.py` ends
the call. `patches.py` puts all that into the model's source file.
"""

from .attention import attend
from .patches import take_over_sparse_layers

__all__ = ["attend", "take_over_sparse_layers"]
