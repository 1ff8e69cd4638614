"""Show a trainer each CP group as one data-parallel rank, a replica."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import IterableDataset


class Replica:
    """Stands in for a trainer's `Accelerator` wherever it counts ranks or gathers from them."""

    parallelism_config = None

    def __init__(self, accelerator: Any) -> None:
        self.of_process = accelerator
        self.num_processes = accelerator.num_processes // accelerator.parallelism_config.cp_size
        self.is_evaluating = False

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("of_process"), name)

    @cached_property
    def _peers(self) -> dist.ProcessGroup:
        """One rank of each replica."""
        return self.torch_device_mesh["dp"].get_group()

    def _count_with_examples(self) -> int:
        """The last batch of an evaluation may not reach every replica. The others repeat one."""
        state = self.gradient_state
        if not (self.is_evaluating and state.end_of_dataloader and state.remainder > 0):
            return self.num_processes
        return -(-state.remainder * self.num_processes // state.active_dataloader.total_batch_size)

    def note_size(self, batch: Any) -> None:
        """An iterable dataset's last batch may be short. Only accelerate's dispatcher notes it."""
        from accelerate.utils import find_batch_size

        loader = self.gradient_state.active_dataloader
        is_last = self.is_evaluating and self.gradient_state.end_of_dataloader
        if is_last and isinstance(loader.dataset, IterableDataset):
            loader.remainder = find_batch_size(batch)

    def _gather_rows(self, x: Tensor) -> Tensor:
        x = torch.atleast_1d(x)
        if self.num_processes == 1:
            return x
        shapes = [tuple(x.shape)] * self.num_processes
        if self.is_evaluating:
            dist.all_gather_object(shapes, tuple(x.shape), group=self._peers)
        if len({shape[1:] for shape in shapes}) > 1:
            raise ValueError(
                f"The data-parallel replicas gather tensors of shapes {shapes} for the metrics. "
                "Have preprocess_logits_for_metrics return ones that differ only in their rows."
            )
        counts = [shape[0] for shape in shapes]
        own = torch.cat([x, x.new_zeros(max(counts) - len(x), *x.shape[1:])])
        parts = [torch.empty_like(own) for _ in counts]
        dist.all_gather(parts, own, group=self._peers)
        kept = counts[: self._count_with_examples()]
        return torch.cat([part[:count] for part, count in zip(parts, kept, strict=False)])

    def gather(self, tensors: Any) -> Any:
        from accelerate.utils import recursively_apply

        return recursively_apply(self._gather_rows, tensors, error_on_other_type=True)

    def gather_for_metrics(self, input_data: Any) -> Any:
        """Tensors stay tensors, as on one process, where `eval_use_gather_object` does nothing."""
        from accelerate import Accelerator

        if not all(isinstance(x, Tensor) for x in tree_leaves(input_data)):
            # Objects are gathered from every process, and not through `gather`.
            is_first = self.torch_device_mesh["cp"].get_local_rank() == 0
            return Accelerator.gather_for_metrics(self, input_data if is_first else [], True)
        if not self.is_evaluating:
            # In an epoch's last step accelerate would drop ranks' counts, as if they were examples.
            return self.gather(input_data)
        return Accelerator.gather_for_metrics(self, input_data)


class _WithoutRepeats:
    """accelerate fills the last batches up with the first examples, which would count in a loss."""

    def __init__(self, shard: Any) -> None:
        self.shard = shard

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("shard"), name)

    def __len__(self) -> int:
        return len(self.shard)

    def __iter__(self) -> Iterator[list[int]]:
        left = len(self.batch_sampler.sampler)
        for batch in self.shard:
            # A replica that has none left must still join the collectives, with any one example.
            yield batch[: max(1, left - self.process_index * len(batch))]
            left -= self.num_processes * len(batch)


def drop_repeats(dataloader: Any) -> None:
    from accelerate.data_loader import BatchSamplerShard

    if isinstance(dataloader.dataset, IterableDataset):
        raise NotImplementedError(
            "eval_dataset is an IterableDataset, whose last batches accelerate would fill with "
            "repeats or deal unevenly to the data-parallel replicas. Give a Dataset."
        )
    if isinstance(shard := getattr(dataloader, "batch_sampler", None), BatchSamplerShard):
        # A DataLoader forbids assigning it, and one built anew would lose the script's options.
        vars(dataloader.base_dataloader)["batch_sampler"] = _WithoutRepeats(shard)
