"""A drop-in for the attention of TransformerEngine, exact under context parallelism."""

from .attention import DotProductAttention
from .config import load_config
from .dealing import AttentionWork, ModelWork, deal_packs
from .functional import attend
from .layout import Layout
from .mask import Mask, tree_position_ids
from .mixers.functional import convolve, recur
from .mixers.sparse.functional import attend_selected, indexer_loss, select_keys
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
    "attend_selected",
    "convolve",
    "deal_packs",
    "gather",
    "indexer_loss",
    "load_config",
    "pad_packed",
    "recur",
    "select_keys",
    "shard",
    "tree_position_ids",
    "unshard",
]
