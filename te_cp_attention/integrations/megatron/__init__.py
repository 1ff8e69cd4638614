"""Our attention in Megatron-Core's `core_attention` slot, and its recurrent layers beside it.

Importing this neither imports Megatron nor patches anything. Only `enable` patches.
"""

from te_cp_attention.integrations.megatron.batches import shard_packed_batch
from te_cp_attention.integrations.megatron.core_attention import CoreAttention
from te_cp_attention.integrations.megatron.errors import SwitchError
from te_cp_attention.integrations.megatron.masked import shard_masked_batch
from te_cp_attention.integrations.megatron.specs import layer_spec
from te_cp_attention.integrations.megatron.switch import disable, enable, verify

__all__ = [
    "CoreAttention",
    "SwitchError",
    "disable",
    "enable",
    "layer_spec",
    "shard_masked_batch",
    "shard_packed_batch",
    "verify",
]
