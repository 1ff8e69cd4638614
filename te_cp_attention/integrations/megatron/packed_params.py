"""The `PackedSeqParams` that our helpers return. Importing this module imports Megatron."""

from dataclasses import dataclass

from megatron.core.packed_seq_params import PackedSeqParams

from te_cp_attention.integrations.megatron.layouts.cuts import Tag


@dataclass
class ShardedSeqParams(PackedSeqParams):
    """The tag is a field, because `dataclasses.replace`, and so FSDP2, keeps nothing else."""

    te_cp_pack: Tag | None = None
