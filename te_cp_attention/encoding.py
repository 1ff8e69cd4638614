"""Masks and layouts reach the operator as CPU tensors, so a compiled graph serves new ones too."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from .arguments import instance
from .plan.runs import Ints, exclusive_sum

Kind = TypeVar("Kind", bound="Encoded")


def encode(arrays: Sequence[Any], note: int = 0) -> Tensor:
    """A note, the number of arrays, their lengths, and their values. Zeros may follow.

    Ranks compare the note, but no plan depends on it.
    """
    lengths = [len(array) for array in arrays]
    values = np.concatenate([[note, len(arrays), *lengths], *arrays], dtype=np.int64)
    with torch.inference_mode(False):  # It may serve training later.
        tensor = torch.from_numpy(values)
    vars(tensor)["content"] = values[1:].tobytes()
    return tensor


def content_of(encoded: Tensor) -> bytes:
    """What caches are keyed by. A tensor that came out of a graph has to be read again."""
    if (content := vars(encoded).get("content")) is not None:
        return content
    values = encoded.numpy()[1:]
    return values[: 1 + values[0] + values[1 : 1 + values[0]].sum()].tobytes()


def decode(content: bytes) -> list[Ints]:
    values = np.frombuffer(content, np.int64)
    bounds = (1 + values[0] + exclusive_sum(values[1 : 1 + values[0]])).tolist()
    return [values[start:stop] for start, stop in pairwise(bounds)]


class Opaque:
    """Hides a tensor from whatever walks through a batch's containers and dataclasses.

    FSDP, DDP and trainers move or cast every tensor that they find, and this one must stay on the
    CPU, in int64.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def of_any_length(tensor: Tensor) -> Opaque:
    """So that new documents do not recompile."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return Opaque(tensor)


@dataclass(frozen=True, eq=False)
class Encoded:
    """What lets a `Mask` and a `Layout` travel in a batch, between processes and into files."""

    _opaque: Opaque

    MAKERS = ""

    def __post_init__(self) -> None:
        name = f"{type(self).__name__}'s argument"
        instance(name, self._opaque, Opaque, f"it to {self.MAKERS} instead")

    @property
    def encoded(self) -> Tensor:
        return self._opaque.tensor

    def to(self: Kind, *args: Any, **kwargs: Any) -> Kind:
        """Itself, as it serves every device. Loops over a batch call this on each value."""
        return self

    cuda = to

    def __getstate__(self) -> dict[str, Tensor]:
        """A copy, since a DataLoader's worker moves the tensor that it sends into shared memory."""
        return {"encoded": self.encoded.clone()}

    def __setstate__(self, state: dict[str, Tensor]) -> None:
        """A tensor may arrive without its attributes, or on the device of a `map_location`."""
        values = state["encoded"].cpu()
        vars(self)["_opaque"] = of_any_length(encode(decode(content_of(values)), int(values[0])))
