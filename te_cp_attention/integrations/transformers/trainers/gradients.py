"""Refuse a loss that reads what one process would not give it: a shard, or padding's states."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..graphs import Edge, edge_of, edges_behind, operation_of, tensors_in
from .cuts import Cut
from .results import whole_fields


class GradientWatch:
    """Watches one step's calls on shards. Every rank builds the same graph, so all raise alike."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = group
        self._calls: list[range] = []  # Autograd numbers its nodes in the order of their making.
        self._whole_results: set[Edge] = set()  # rejoined ones, and such as a vision tower's
        self._reads_padding: Tensor | None = None

    @contextmanager
    def on_shards(self) -> Iterator[None]:
        first = torch.autograd._get_sequence_nr()
        yield
        self._calls.append(range(first, torch.autograd._get_sequence_nr()))

    def whole_fields(
        self, output: Mapping[str, Any], cut: Cut, skipped: set[str]
    ) -> dict[str, Any]:
        fields = whole_fields(output, cut, skipped)
        returned = set(map(id, tensors_in(output)))
        for x in tensors_in(fields):
            if not x.requires_grad or x.dim() == 0:
                continue
            self.as_whole(x)
            # TRL's `log_probs` have two dimensions, and are a constant 0 where there is no target.
            is_rejoined = id(x) not in returned and x.dim() > 2 and x.shape[:2] == cut.padding.shape
            if is_rejoined and cut.padding.any():
                if self._reads_padding is None:
                    self._reads_padding = torch.zeros((), dtype=torch.long, device=x.device)
                padding = cut.padding.to(x.device, non_blocking=True)
                x.register_hook(partial(_count_reads, self._reads_padding, padding))
        return fields

    def as_whole(self, x: Tensor) -> Tensor:
        """`x`, which a loss may read from now on."""
        self._whole_results.add(edge_of(x))
        return x

    def _is_whole(self, edge: Edge) -> bool:
        return edge in self._whole_results or operation_of(edge[0]) == "_AllGather"

    def check_loss(self, loss: Tensor) -> None:
        """Before the backward. Its gradient may enter a call on shards only through a gather."""
        for node, _ in edges_behind([loss] if self._calls else [], self._is_whole):
            if any(node._sequence_nr() in call for call in self._calls):
                raise NotImplementedError(
                    "The loss reads a tensor from inside the model, as a forward hook would take "
                    "it, and that covers one shard or a tree of prefixes. Read the model's "
                    "results instead, which are whole: output_hidden_states=True has each layer's."
                )

    def check_backward(self) -> None:
        """After the backward. The host waits once, and only if padding was gathered."""
        if self._reads_padding is None:
            return
        if self._group is not None:
            dist.all_reduce(self._reads_padding, group=self._group)
        if self._reads_padding.item():
            raise ValueError(
                "The loss reads the logits or hidden states of padding, which mean nothing. Leave "
                "the tokens whose attention_mask is 0 out of each of its terms."
            )


def _count_reads(count: Tensor, padding: Tensor, gradient: Tensor | None) -> None:
    """A NaN does not count: an overflow under loss scaling spreads it to unread tokens too."""
    if gradient is not None:
        by_token = gradient.reshape(*padding.shape, -1)
        is_read = (by_token.amax(2) > 0) | (by_token.amin(2) < 0)
        count += (is_read & padding).sum()
