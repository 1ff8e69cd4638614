"""A drop-in for the attention of TransformerEngine, exact under context parallelism."""

from .attention import DotProductAttention
from .config import load_config
from .sharding import gather, pad_packed, shard, unshard

__all__ = ["DotProductAttention", "gather", "load_config", "pad_packed", "shard", "unshard"]
