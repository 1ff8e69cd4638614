"""A stand-in for the other ranks and the link to them, so that one GPU can replay one rank.

Collectives are replaced at `torch.distributed`'s public functions. A transfer fills its output with
this rank's own data on a side stream, and lasts as long as its bytes need on the link. Unlike NCCL,
it keeps no SMs busy while it waits.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import cycle
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from ...adapters import transformer_engine
from .timing import cycles_per_second, milliseconds


class _Device(NamedTuple):
    wire: torch.cuda.Stream
    copied_bytes_per_second: float
    noise: Tensor  # stands for arriving data where a rank receives more than it sends
    events: Iterator[torch.cuda.Event]  # reused, as NCCL's are; more than can be in flight


@cache
def _device() -> _Device:
    noise = torch.randn(1 << 27, device="cuda", dtype=torch.bfloat16)
    copy = torch.empty_like(noise)
    copy_rate = 1e3 * noise.nbytes / milliseconds(lambda: copy.copy_(noise), 10)
    events = cycle([torch.cuda.Event() for _ in range(64)])
    return _Device(torch.cuda.Stream(priority=-1), copy_rate, noise, events)


class _Transfer:
    """A new pack waits for the host, so this should take it no longer than NCCL's call does."""

    def __init__(self, target: Tensor, source: Tensor, seconds: float, is_async: bool) -> None:
        device = _device()
        compute, self._done = (
            torch.cuda.current_stream(device.wire.device_index),
            next(device.events),
        )
        self._alive: Any = target, source
        self._done.record(compute)
        self._done.wait(device.wire)
        torch.cuda.set_stream(device.wire)
        target.copy_(source)
        seconds -= target.nbytes / device.copied_bytes_per_second
        if seconds > 0:
            torch.cuda._sleep(int(seconds * cycles_per_second()))
        self._done.record(device.wire)
        torch.cuda.set_stream(compute)
        if not is_async:
            self.wait()

    def wait(self) -> None:
        self._done.wait(torch.cuda.current_stream(_device().wire.device_index))
        self._alive = None


def _filling(target: Tensor, message: Tensor) -> tuple[Tensor, Tensor]:
    count = target.numel()
    source = message if message.numel() >= count else _device().noise
    if source.numel() < count:
        return target.view(len(target), -1), source[: count // len(target)]
    return target.view(-1), source.view(-1)[:count]


def _collectives(size: int, rank: int, bytes_per_second: float) -> dict[str, Callable[..., Any]]:
    remote = (size - 1) / size

    def crossing(x: Tensor, counts: Sequence[int] | None) -> float:
        return x.nbytes * (1 - counts[rank] / max(1, sum(counts)) if counts else remote)

    def all_to_all_single(
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int] | None = None,
        input_split_sizes: Sequence[int] | None = None,
        group: Any = None,
        async_op: bool = False,
    ) -> _Transfer:
        most = max(crossing(output, output_split_sizes), crossing(input, input_split_sizes))
        return _Transfer(*_filling(output, input), most / bytes_per_second, async_op)

    def all_gather(output: Tensor, x: Tensor, group: Any = None, async_op: bool = False) -> Any:
        seconds = output.nbytes * remote / bytes_per_second
        if x.untyped_storage().data_ptr() == output.untyped_storage().data_ptr():  # as in FSDP2
            x = x.clone()
        return _Transfer(output.view(size, -1), x.reshape(1, -1), seconds, async_op)

    def reduce_scatter(
        output: Tensor, input: Tensor, op: Any = None, group: Any = None, async_op: bool = False
    ) -> Any:
        seconds = input.nbytes * remote / bytes_per_second
        return _Transfer(output.view(-1), input.view(size, -1)[rank], seconds, async_op)

    return {
        "all_to_all_single": all_to_all_single,
        "all_gather_into_tensor": all_gather,
        "reduce_scatter_tensor": reduce_scatter,
    }


@contextmanager
def replayed_rank(size: int, rank: int, gb_per_s: float) -> Iterator[dist.ProcessGroup]:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def ring_step(sent: Tensor, received: Tensor) -> list[_Transfer]:
        return [_Transfer(received, sent, sent.nbytes / (gb_per_s * 1e9), is_async=True)]

    _device()
    cycles_per_second()
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    with ExitStack() as stack:
        stack.callback(dist.destroy_process_group)
        for name, stand_in in _collectives(size, rank, gb_per_s * 1e9).items():
            stack.enter_context(mock.patch.object(dist, name, stand_in))
        stack.enter_context(transformer_engine.ring_step_replaced(ring_step))
        assert dist.group.WORLD is not None
        yield dist.group.WORLD
