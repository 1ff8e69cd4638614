"""Our attention in Megatron-Core's `core_attention` slot.

Megatron is imported when one of these is called, and nothing in it or in torch is patched.
"""

from te_cp_attention.integrations.megatron.batches import shard_packed_batch
from te_cp_attention.integrations.megatron.core_attention import CoreAttention
from te_cp_attention.integrations.megatron.specs import layer_spec

__all__ = ["CoreAttention", "layer_spec", "shard_packed_batch"]
