"""Masks and layouts reach the operator as CPU tensors, so a compiled graph serves new ones too."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .arguments import refusal
from .plan.runs import Ints, exclusive_sum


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


def check_encoded(kind: str, encoded: Any, makers: str) -> None:
    if "content" not in getattr(encoded, "__dict__", ()):
        raise refusal(f"{kind}'s argument", encoded, f"it to {makers} instead")


def of_any_length(encoded: Tensor) -> Tensor:
    torch._dynamo.maybe_mark_dynamic(encoded, 0)
    return encoded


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
