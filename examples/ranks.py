"""Run ranks as real processes on this machine, and leave none behind."""

import logging
import multiprocessing
import os
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import (
    ProcessExitedException,
    ProcessRaisedException,
    start_processes,
)

from examples import megatron_on_cpu

TIMEOUT = timedelta(minutes=3)


@dataclass(frozen=True)
class Job:
    """One process group. Each rank runs `work(*args)`, and what that yields reaches the parent.

    Keep `args` small: past a pipe's capacity, spawned ranks start one after another.
    """

    name: str
    world_size: int
    work: Callable[..., Iterator[Any]]
    args: tuple[Any, ...] = ()


class RankFailed(Exception):
    """A rank raised or died. All the others have been stopped."""


def run_jobs(jobs: Sequence[Job], device: str) -> Generator[tuple[Job, Any], None, None]:
    """Run the jobs side by side, and yield their ranks' messages as they come."""
    # Forking saves each rank its imports, but CUDA does not survive it.
    method = "fork" if device == "cpu" and sys.platform == "linux" else "spawn"
    if method == "fork":
        import_megatron(device)
    seats = [(job, rank) for job in jobs for rank in range(job.world_size)]
    shared = multiprocessing.get_context(method)
    messages, all_done = shared.SimpleQueue(), shared.Barrier(len(seats))
    with tempfile.TemporaryDirectory() as folder:
        arguments = (seats, device, folder, messages, all_done)
        context = start_processes(_run_rank, arguments, len(seats), join=False, start_method=method)
        assert context is not None
        try:
            finished = False
            while not finished:
                finished = context.join(timeout=0.05)
                while not messages.empty():
                    seat, message = messages.get()
                    yield seats[seat][0], message
        except (ProcessRaisedException, ProcessExitedException) as error:
            job, rank = seats[error.error_index]
            raise RankFailed(f"rank {rank} of {job.name} failed: {str(error).strip()}") from None
        finally:
            for process in context.processes:
                process.kill()
                process.join()


def import_megatron(device: str) -> None:
    # Megatron warns, on every rank, about each optional library that is missing.
    warnings.filterwarnings("ignore", module=r"megatron\.")
    logging.getLogger("megatron").setLevel(logging.ERROR)
    # These runs are too short to repay compiling its small fused functions.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    if device == "cpu":
        megatron_on_cpu.install()
    import megatron.core.models.gpt.gpt_layer_specs  # noqa: F401


def _run_rank(
    seat: int, seats: list[tuple[Job, int]], device: str, folder: str, messages: Any, all_done: Any
) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    job, rank = seats[seat]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, NCCL_IB_DISABLE="1")
    torch.set_num_threads(1)
    if device == "cuda":
        if torch.cuda.device_count() < job.world_size:
            # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
            os.environ["NCCL_HOSTID"] = f"rank{seat}"
        torch.cuda.set_device(rank % torch.cuda.device_count())
    import_megatron(device)
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo",
        f"file://{folder}/store{seat - rank}",
        TIMEOUT,
        world_size=job.world_size,
        rank=rank,
    )
    for message in job.work(*job.args):
        messages.put((seat, message))
    # No rank may close its connections while another still reads from them.
    if device == "cuda":
        torch.cuda.synchronize()
    all_done.wait()
    # Nothing is in flight now, so Megatron's many groups need no orderly teardown.
    sys.stdout.flush()
    os._exit(0)


def _exit_with_parent() -> None:
    """A rank that waits in a collective would otherwise outlive a killed parent."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
