"""Replay of the dropout mask for the releases that return no seed."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


def generator_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


@contextmanager
def generator_rewound(state: Tensor, device: torch.device) -> Iterator[None]:
    current = generator_state(device)
    _set_state(state, device)
    try:
        yield
    finally:
        _set_state(current, device)


def _set_state(state: Tensor, device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_rng_state(state, device)
    else:
        torch.set_rng_state(state)
