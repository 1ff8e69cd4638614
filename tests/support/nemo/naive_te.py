"""A stand-in for TransformerEngine (TE) that really attends, for `enabled: false` on a CPU.

Under CP every rank gathers the whole batch from zigzag, and asks the oracle. It shares no code with
the package.
"""

import importlib.machinery
import sys
import types

import torch
import torch.distributed as dist
from torch.distributed.nn.functional import all_reduce

from tests.support import oracle
from tests.support.te_stand_in import StandInAttention


def thd_get_partitioned_indices(offsets, tokens, size, rank):
    assert offsets[-1] == tokens
    return oracle.held_by(offsets.diff().tolist(), size, rank)


def attention(q, k, v, group, real=None, padded=None, window=(-1, 0), **options):
    """Tensors are `[batch, rows, heads, dim]`. Without offsets, each entry is one document."""
    size, rank = (1, 0) if group is None else (dist.get_world_size(group), dist.get_rank(group))
    tokens = q.size(1) * size
    lengths = [tokens] if real is None else real.diff().tolist()
    rooms = lengths if padded is None else padded.diff().tolist()
    held = oracle.held_by(rooms, size, rank)

    def whole(x):
        spread = x.new_zeros(len(x), tokens, *x.shape[2:]).index_copy(1, held, x)
        return spread if size == 1 else all_reduce(spread, group=group)

    places = oracle.tokens_of([[(0, *each) for each in zip(lengths, rooms, strict=True)]])
    seen = oracle.visible(places, places, window, False)[:, None]
    return oracle.attention(*map(whole, (q, k, v)), seen, **options)[0][:, held].flatten(2)


class DotProductAttention(StandInAttention):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.num_gqa_groups = self.num_gqa_groups or self.num_attention_heads

    def forward(self, q, k, v, *, window_size, cu_seqlens_q=None, **call):
        offsets = cu_seqlens_q, call.get("cu_seqlens_q_padded")
        options = {"scale": self.unfused_attention.softmax_scale, "sinks": self.softmax_offset}
        if q.dim() == 4:
            return attention(q, k, v, self.cp_group, window=window_size, **options)
        batch = q[None], k[None], v[None]
        return attention(*batch, self.cp_group, *offsets, window_size, **options)[0]


class CoreAttention(torch.nn.Module):
    """For Megatron's slot."""

    def __init__(self, *, pg_collection, **_):
        super().__init__()
        self.group = pg_collection.cp

    def forward(self, q, k, v, _mask, *, packed_seq_params=None, **_):
        if packed_seq_params is None:
            return attention(*(x.transpose(0, 1) for x in (q, k, v)), self.group).transpose(0, 1)
        offsets = packed_seq_params.cu_seqlens_q, packed_seq_params.cu_seqlens_q_padded
        return attention(q[None], k[None], v[None], self.group, *offsets)[0]


def install():
    """Make it importable under TE's names."""
    classes = {"DotProductAttention": DotProductAttention}
    contents = {
        "transformer_engine": {"__version__": "2.21.0"},
        "transformer_engine.pytorch": classes,
        "transformer_engine.pytorch.attention": classes,
        "transformer_engine_torch": {"thd_get_partitioned_indices": thd_get_partitioned_indices},
    }
    for name, names in contents.items():
        sys.modules[name] = module = types.ModuleType(name)
        vars(module).update(names, __spec__=importlib.machinery.ModuleSpec(name, None))
