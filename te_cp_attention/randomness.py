"""Dropout's seeds.

A call takes one draw from the current generator, whatever its plan, so restoring that generator
replays it. Kernel calls then get seeds of their own, which also depend on the CP rank: Megatron
gives all CP ranks the same stream.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from hashlib import blake2b
from typing import Any

import torch
from torch import Tensor

from .capture import is_capturing

SEEDS = 1 << 62  # Two of them add up within an int64.
_CALLS_PER_RANK = 1 << 20
_STEP = (
    0x9E3779B97F4A7C15  # odd, so distinct calls differ even in the 32 bits a CPU generator reads
)


def _default_generator(device: torch.device) -> torch.Generator:
    on_gpu = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator


def _hashed(numbers: tuple[int, int]) -> Tensor:
    digest = blake2b(repr(numbers).encode(), digest_size=8).digest()
    return torch.tensor(int.from_bytes(digest, "little") % SEEDS, device="cpu")


def draw_seed(device: torch.device, tracker: Callable[[], Any] | None) -> Tensor:
    """An int64 scalar on the host; in a CUDA graph, one on the device that each replay draws."""
    with tracker().fork() if tracker else nullcontext():
        if device.type != "cuda":
            return torch.randint(SEEDS, (), device="cpu")
        if is_capturing():
            return torch.randint(SEEDS, (), device=device)
        # Reading the generator's position, and moving it on, needs no wait for the device.
        generator = _default_generator(device)
        position = generator.initial_seed(), generator.get_offset()
        generator.set_offset(position[1] + 4)
    return _hashed(position)


def with_tracker(seed: Tensor, device: torch.device, tracker: Callable[[], Any] | None) -> Tensor:
    """Make a seed drawn outside the tracker depend on its stream, without moving that stream on."""
    if is_capturing():
        raise RuntimeError(
            "Compiled attention with dropout cannot be captured in a CUDA graph: every replay "
            "would drop the same weights. Capture it without torch.compile, or leave it out."
        )
    if tracker is None:
        return seed
    with tracker().fork():
        return _hashed((_default_generator(device).initial_seed(), int(seed)))


def seed_of_rank(seed: Tensor, cp_rank: int) -> int | Tensor:
    return seed_of_call(seed if seed.is_cuda else int(seed), cp_rank * _CALLS_PER_RANK)


def seed_of_call(seed: int | Tensor, number: int) -> int | Tensor:
    return (seed + number * _STEP % SEEDS) % SEEDS


@contextmanager
def default_generator_at(device: torch.device, seed: int) -> Iterator[None]:
    """For kernels that take no seed. Leaves the generator as it was."""
    generator = _default_generator(device)
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)
