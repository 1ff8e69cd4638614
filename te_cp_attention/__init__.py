"""A drop-in for the attention of TransformerEngine, exact under context parallelism."""

from .attention import DotProductAttention
from .config import load_config
from .dealing import AttentionWork, ModelWork, deal_packs
from .functional import attend
from .layout import Layout
from .mask import Mask, tree_position_ids
from .mixers.functional import convolve, recur
from .partition import Partition
from .sharding import gather, pad_packed, shard, unshard

__all__ = [
    "AttentionWork",
    "DotProductAttention",
    "Layout",
    "Mask",
    "ModelWork",
    "Partition",
    "attend",
    "convolve",
    "deal_packs",
    "gather",
    "load_config",
    "pad_packed",
    "recur",
    "shard",
    "tree_position_ids",
    "unshard",
]
