"""A pass as a flat list of steps, which cost the host little more than their launches.

Steps name buffers by *slot*: the place of an input, or of something that an earlier step made.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

Recipe = Callable[[list[Any]], Any]  # rebuilds an argument or a result from the slots
Layout = tuple[torch.dtype, torch.Size, tuple[int, ...], int]  # then the arguments of `as_strided`

ABSOLUTE = -1  # a slot whose address is 0, for pointers that never change


def layout_of(x: Tensor) -> Layout:
    return x.dtype, x.shape, x.stride(), int(x.storage_offset())


def leaves(value: Any) -> list[Any]:
    if isinstance(value, tuple | list):
        return [leaf for part in value for leaf in leaves(part)]
    return [value]


def allocator(device: torch.device) -> Callable[..., Tensor]:
    """A function of a shape, strides and a dtype. On a GPU, `device` must be the current one."""
    # The one that compiled graphs use takes a third of the time.
    direct = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
    if device.type == "cuda" and direct is not None:
        return direct
    return lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device=device
    )


class Allocate(NamedTuple):
    slot: int
    allocate: Callable[..., Tensor]
    arguments: tuple[tuple[int, ...], tuple[int, ...], torch.dtype]

    def play(self, slots: list[Any], addresses: list[int]) -> None:
        slot, allocate, arguments = self
        x = slots[slot] = allocate(*arguments)
        addresses[slot] = x.data_ptr()


class Launch(NamedTuple):
    kernel: Callable[..., object]
    pointers: list[tuple[int, int] | None]  # a slot, and bytes from the start of its storage
    constants: tuple[Any, ...]

    def play(self, slots: list[Any], addresses: list[int]) -> None:
        kernel, pointers, constants = self
        kernel(*[at and addresses[at[0]] + at[1] for at in pointers], *constants)


class Call(NamedTuple):
    function: Callable[..., Any]
    arguments: Recipe
    made: list[tuple[int, int, Layout | None]]  # a place among the result's leaves, and its slot

    def play(self, slots: list[Any], addresses: list[int]) -> None:
        function, arguments, made = self
        result = function(*arguments(slots))
        for place, slot, layout in made:
            x = slots[slot] = leaves(result)[place]
            if layout is None:
                continue
            if layout_of(x) != layout:  # Later steps would read the wrong elements.
                raise RuntimeError(
                    f"{function} returned the dtype, shape, strides and offset {layout_of(x)}, "
                    f"after {layout} for the same kind of input. Please report this."
                )
            addresses[slot] = x.untyped_storage().data_ptr()


Step = Allocate | Launch | Call


@dataclass(frozen=True)
class Tape:
    steps: list[tuple[Step, list[int]]]  # each with the slots that no later step reads
    result: Recipe
    made: int  # slots beyond the inputs
    tables: list[Tensor]  # behind the absolute pointers

    def play(self, inputs: Sequence[Any], input_addresses: list[int]) -> Any:
        slots = [*inputs, *[None] * self.made]
        addresses = input_addresses + [0] * (self.made + 1)
        for step, finished in self.steps:
            step.play(slots, addresses)
            for slot in finished:
                slots[slot] = None
        return self.result(slots)
