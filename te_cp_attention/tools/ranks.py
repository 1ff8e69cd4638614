"""Run work on every rank: on torchrun's, or on processes started here, and leave none behind."""

import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

Result = TypeVar("Result")


@dataclass(frozen=True)
class Job:
    """One process group. Each rank runs `work(*args)`, and what that yields reaches the parent.

    Keep `args` small: past a pipe's capacity, spawned ranks start one after another.
    """

    name: str
    world_size: int
    work: Callable[..., Iterator[Any]]
    args: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Rank:
    job: Job
    number: int
    process: BaseProcess
    pipe: Connection

    def __str__(self) -> str:
        return f"rank {self.number} of {self.job.name}"


class RankFailedError(RuntimeError):
    """A rank raised, died or stayed silent. If it raised, `__cause__` has the traceback."""


def _join_group(rank: int, gpu: int, on_host: int, device: str, timeout: float, **how: Any) -> None:
    if device == "cuda":
        torch.cuda.set_device(gpu % torch.cuda.device_count())
        if on_host > torch.cuda.device_count():
            # NCCL refuses two ranks on one GPU, unless each claims to be on a host of its own.
            os.environ["NCCL_HOSTID"] = f"rank{rank}"
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=timedelta(seconds=timeout), rank=rank, **how)


def _exit_with_parent() -> None:
    """A rank that waits in a collective would otherwise outlive a killed parent."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _serve(job: Job, rank: int, device: str, timeout: float, store: str, pipe: Connection) -> None:
    watch = threading.Thread(target=_exit_with_parent, daemon=True)
    watch.start()
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, NCCL_IB_DISABLE="1")
    torch.set_num_threads(1)
    ending = None
    try:
        size = job.world_size
        _join_group(rank, rank, size, device, timeout, init_method=store, world_size=size)
        for message in job.work(*job.args):
            # Not `send`, which would leave a tensor in this process's shared memory.
            pipe.send_bytes(pickle.dumps((False, message)))
    except BaseException as error:
        ending = f"{type(error).__name__}: {error}", traceback.format_exc()
    sys.stdout.flush()
    pipe.send_bytes(pickle.dumps((True, ending)))
    # Until it is stopped. To leave sooner would fail the peers that still read from this rank.
    watch.join()


@contextmanager
def local_ranks(
    jobs: Sequence[Job], device: str, timeout: float, start_method: str = "spawn"
) -> Iterator[list[Rank]]:
    """The jobs' ranks, which run side by side until the block ends, and may share a GPU.

    A collective waits for `timeout` seconds. "fork" saves imports, but CUDA does not survive it.
    """
    context: Any = multiprocessing.get_context(start_method)
    ranks = []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for index, job in enumerate(jobs):
                for number in range(job.world_size):
                    ours, theirs = context.Pipe(duplex=False)
                    arguments = job, number, device, timeout, f"file://{folder}/{index}", theirs
                    process = context.Process(target=_serve, args=arguments)
                    process.start()
                    theirs.close()
                    ranks.append(Rank(job, number, process, ours))
            yield ranks
        finally:
            for rank in ranks:
                rank.process.kill()
            for rank in ranks:
                rank.process.join()


def _raise_death(rank: Rank) -> NoReturn:
    rank.process.join()
    code = rank.process.exitcode or 0
    cause = {-each: each.name for each in signal.Signals}.get(code, f"exit code {code}")
    raise RankFailedError(f"{rank} died with {cause}") from None


def messages_of(ranks: Sequence[Rank], patience: float | None = None) -> Iterator[tuple[Rank, Any]]:
    """What the ranks yield, as it comes, until all have finished or one has failed."""
    running = {rank.pipe: rank for rank in ranks}
    while running:
        ready: list[Any] = wait(running, patience)
        if not ready:
            raise RankFailedError(f"no rank has answered for {patience:g} seconds")
        rank = running[ready[0]]
        try:
            has_ended, message = pickle.loads(rank.pipe.recv_bytes())
        except (EOFError, OSError):
            _raise_death(rank)
        if not has_ended:
            yield rank, message
        elif message is None:
            del running[rank.pipe]
        else:
            # A death fails the peers too, and their word of it may come first.
            by_sentinel: dict[Any, Rank] = {each.process.sentinel: each for each in ranks}
            for sentinel in wait(by_sentinel, 0.2):
                _raise_death(by_sentinel[sentinel])
            raise RankFailedError(f"{rank} failed with {message[0]}") from Exception(message[1])


def launched_world() -> int | None:
    """The number of ranks, if a launcher such as torchrun started this process."""
    return int(os.environ["WORLD_SIZE"]) if {"RANK", "WORLD_SIZE"} <= set(os.environ) else None


def _once(work: Callable[[], Result], threads: int) -> Iterator[Result]:
    torch.set_num_threads(threads)
    yield work()


def run_on_ranks(work: Callable[[], Result], size: int, device: str, timeout: float) -> Result:
    """Under torchrun, this rank's result. Otherwise rank 0's, of `size` that are started here."""
    if launched_world() is None:
        job = Job("the run", size, _once, (work, max(1, torch.get_num_threads() // size)))
        with local_ranks([job], device, timeout) as ranks:
            return {rank.number: result for rank, result in messages_of(ranks)}[0]
    rank, variable = int(os.environ["RANK"]), os.environ.get
    try:
        on_host = int(variable("LOCAL_WORLD_SIZE", "1"))
        _join_group(rank, int(variable("LOCAL_RANK", "0")), on_host, device, timeout)
        result = work()
        dist.destroy_process_group()
    except Exception as error:
        raise RankFailedError(f"rank {rank} failed with {type(error).__name__}: {error}") from error
    return result
