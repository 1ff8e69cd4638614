"""A copy of a batch that can wait for its turn, or travel to another replica.

An iterator may fill the same tensors again for its next batch, so a reference would not do.
"""

import io
import pickle
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from te_cp_attention.integrations.megatron.layouts.cuts import Tag, tag_on
from te_cp_attention.integrations.megatron.steps.objections import cannot_deal


class _Packer(pickle.Pickler):
    """It finds tensors inside any object, and takes them out."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: dict[int, Tensor] = {}
        self.has_tag = False

    def persistent_id(self, x: Any) -> int | None:
        self.has_tag |= isinstance(x, Tag)
        if not isinstance(x, Tensor):
            return None
        self.tensors[id(x)] = x
        return id(x)


@dataclass(frozen=True)
class Parcel:
    structure: bytes
    tensors: dict[int, Tensor]  # on the CPU
    pinned: frozenset[int]
    on_gpu: frozenset[int]

    @staticmethod
    def of(batch: Any) -> "Parcel":
        packer = _Packer(file := io.BytesIO())
        try:
            packer.dump(batch)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            what = f"a batch cannot be pickled for another replica ({error})"
            raise cannot_deal(what, "Add that part in the forward step") from error
        found = packer.tensors
        # Our own helpers put their tag into a field. One that is only on memory would be lost.
        if not packer.has_tag and any(tag_on(x) for x in found.values() if not x.is_sparse):
            what = "the data iterator gives batches that Megatron's slicer has cut already"
            raise cannot_deal(what, "Cut them in the forward step, or with shard_packed_batch")
        return Parcel(
            file.getvalue(),
            {key: x.detach().to("cpu", copy=True) for key, x in found.items()},
            frozenset(key for key, x in found.items() if x.is_pinned()),
            frozenset(key for key, x in found.items() if x.is_cuda),
        )

    def on_cpu(self) -> Any:
        return self._with(self.tensors)

    def opened(self) -> Any:
        """With each tensor in the kind of memory that it came from."""
        pinned = {key: self.tensors[key].pin_memory() for key in self.pinned | self.on_gpu}
        on_gpu = {key: pinned[key].cuda(non_blocking=True) for key in self.on_gpu}
        return self._with(self.tensors | pinned | on_gpu)

    def _with(self, tensors: dict[int, Tensor]) -> Any:
        class Opener(pickle.Unpickler):
            def persistent_load(self, key: int) -> Tensor:
                return tensors[key]

        return Opener(io.BytesIO(self.structure)).load()
