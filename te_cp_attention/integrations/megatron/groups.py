"""The process groups of a layer, and of one microbatch."""

from types import SimpleNamespace
from typing import Any

from te_cp_attention.attention import CpGroup


def global_groups() -> SimpleNamespace:
    """`parallel_state`'s groups, for the releases and callers that pass no collection."""
    from megatron.core import parallel_state as state

    return SimpleNamespace(
        tp=state.get_tensor_model_parallel_group(check_initialized=False),
        cp=state.get_context_parallel_group(check_initialized=False),
        hcp=state.get_hierarchical_context_parallel_groups(check_initialized=False),
    )


def layer_cp_group(config: Any, groups: Any, cp_comm_type: str) -> CpGroup:
    # An encoder can hold the decoder's CP group and still see whole sequences.
    if config.context_parallel_size == 1:
        return None
    if getattr(groups, "cp", None) is None:
        raise ValueError(
            f"context_parallel_size={config.context_parallel_size}, but there is no CP group. "
            "Call initialize_model_parallel before building the model, or set pg_collection.cp."
        )
    if cp_comm_type != "a2a+p2p":
        return groups.cp
    hierarchy = list(getattr(groups, "hcp", None) or ())
    if len(hierarchy) != 2:
        raise ValueError(
            f"cp_comm_type='a2a+p2p' needs two hierarchical CP groups, found {len(hierarchy)}. "
            "Set hierarchical_context_parallel_sizes=[a2a size, p2p size], or use 'auto'."
        )
    return hierarchy


def microbatch_cp_group(packed_seq_params: Any, layer_group: CpGroup, cp_comm_type: str) -> CpGroup:
    """The group that a scheduler chose for this microbatch, or else the layer's own."""
    group = getattr(packed_seq_params, "cp_group", None)
    size = getattr(packed_seq_params, "local_cp_size", None)
    if size is not None and size != (1 if group is None else group.size()):
        found = "is not set" if group is None else f"has {group.size()} ranks"
        raise ValueError(
            f"packed_seq_params.local_cp_size={size}, but its cp_group {found}. "
            "Set cp_group to the ranks that share this microbatch."
        )
    if group is None:
        return None if size == 1 else layer_group
    if group.size() == 1:
        return None
    if cp_comm_type == "a2a+p2p":
        raise ValueError(
            "cp_comm_type='a2a+p2p' needs two groups, but packed_seq_params.cp_group is one. "
            "Use cp_comm_type='auto' with per-microbatch CP groups."
        )
    return group
