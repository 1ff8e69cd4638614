"""Bring a step's rows together by their prefixes, and return each result to where its row was.

verl balances single rows, first over the replicas and then over the microbatches, and so scatters
a prompt's rollouts. Rows never leave their optimizer step, whose gradient therefore stays the same.
"""

import functools
from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from te_cp_attention.integrations.dealer import traded
from te_cp_attention.integrations.verl.dealing import (
    DIGESTS,
    Room,
    SortedRows,
    deal_rows,
    digests_of,
)
from te_cp_attention.integrations.verl.packs import Rows
from te_cp_attention.plan.runs import Ints, exclusive_sum

_MICROBATCHES = "te_cp_microbatches"  # an entry of a dealt batch: the rows of each


@dataclass(frozen=True)
class Deal:
    """Rows are numbered over all replicas, and each replica holds its own in ascending order."""

    homes: Ints
    holders: Ints
    microbatches: list[Ints]  # this replica's
    group: dist.ProcessGroup  # of gloo

    @staticmethod
    def of(data: Any, config: Any) -> "Deal | None":
        """The same on every rank. None if verl's own microbatches are as good."""
        from megatron.core import parallel_state
        from verl.utils.tensordict_utils import get_non_tensor_data

        group = parallel_state.get_data_parallel_group_gloo()
        if get_non_tensor_data(data, "use_dynamic_bsz", True):
            room = Room(data["max_token_len_per_gpu"] * config.context_parallel_size)
        else:
            room = Room(data["micro_batch_size_per_gpu"], counts_rows=True)
        is_interleaved = (config.virtual_pipeline_model_parallel_size or 1) > 1
        multiple = config.microbatch_group_size_per_vp_stage if is_interleaved else 1
        rows, homes = _rows_of_all_replicas(Rows.of(data), group)
        dealt = deal_rows(rows, homes, room, multiple, config.pipeline_model_parallel_size)
        if dealt is None:
            return None
        holders = np.empty_like(homes)
        for replica, microbatches in enumerate(dealt):
            holders[np.concatenate(microbatches)] = replica
        return Deal(homes, holders, dealt[group.rank()], group)

    def batch(self, data: Any) -> Any:
        from tensordict import NonTensorData
        from verl.utils.tensordict_utils import get_tensordict

        settings = {key: x.data for key, x in data.items() if isinstance(x, NonTensorData)}
        columns = {key: x for key, x in data.items() if key not in settings}
        own = (self.holders == self.group.rank()).nonzero()[0]
        settings[_MICROBATCHES] = [own.searchsorted(rows).tolist() for rows in self.microbatches]
        settings["use_dynamic_bsz"] = True  # Only then does verl put results back in order.
        return get_tensordict(_moved(columns, self.homes, self.holders, self.group), settings)

    def results(self, outputs: dict[str, Any]) -> dict[str, Any]:
        return _moved(outputs, self.holders, self.homes, self.group)


def _rows_of_all_replicas(own: Rows, group: dist.ProcessGroup) -> tuple[SortedRows, Ints]:
    """With the replica that holds each."""
    longest = torch.tensor(own.lengths.max(), device="cpu")
    dist.all_reduce(longest, dist.ReduceOp.MAX, group)
    block = -(-int(longest) // DIGESTS)
    tokens = own.tokens if own.keys is None else own.tokens + own.keys
    digests = [digests_of(row, block) for row in np.split(tokens, exclusive_sum(own.lengths)[1:-1])]
    replicas: list[Any] = [None] * group.size()
    dist.all_gather_object(replicas, (digests, own.lengths), group)
    digests, lengths = [row for x, _ in replicas for row in x], [x for _, x in replicas]
    homes = np.arange(len(lengths)).repeat([len(x) for x in lengths])
    return SortedRows.of(digests, np.concatenate(lengths), block), homes


def _moved(
    columns: dict[str, Any], before: Ints, after: Ints, group: dist.ProcessGroup
) -> dict[str, Any]:
    """From the rows that this replica holds `before`, those that it holds `after`."""
    if np.array_equal(before, after):
        return columns
    size, rank = group.size(), group.rank()
    entries = {
        key: x.cpu().unbind() if isinstance(x, Tensor) else x.tolist() for key, x in columns.items()
    }
    parcels: list[dict[int, Any]] = [{} for _ in range(size)]
    for at, row in enumerate((before == rank).nonzero()[0].tolist()):
        parcels[after[row]][row] = {key: each[at] for key, each in entries.items()}
    # Each replica takes from each the parcel that bears its number.
    arrived = ChainMap(*traded(parcels, np.arange(size * size).reshape(size, size).T, group))
    rows = [arrived[row] for row in sorted(arrived)]
    return {key: _joined([row.get(key) for row in rows], x) for key, x in columns.items()}


def _joined(entries: list[Any], like: Any) -> Any:
    from verl.utils.tensordict_utils import nested_tensor_from_tensor_list

    if not torch.is_tensor(like):
        return entries
    if like.is_nested:
        return nested_tensor_from_tensor_list(entries, vars(like)["_ragged_idx"]).to(like.device)
    return torch.stack(entries).to(like.device)


def following_deals(prepare_micro_batches: Callable[..., Any]) -> Callable[..., Any]:
    from verl.utils.tensordict_utils import get_non_tensor_data, index_select_tensor_dict

    @functools.wraps(prepare_micro_batches)
    def prepare(data: Any, *args: Any, **kwargs: Any) -> Any:
        if (members := get_non_tensor_data(data, _MICROBATCHES, None)) is None:
            return prepare_micro_batches(data, *args, **kwargs)
        return [index_select_tensor_dict(data, rows) for rows in members], members

    return prepare
