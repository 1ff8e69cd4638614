"""Run one function on every rank: on torchrun's ranks, or on processes started here."""

import os
import pickle
import tempfile
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import (
    ProcessExitedException,
    ProcessRaisedException,
    start_processes,
)

from ..local_ranks import join_local_group

Result = TypeVar("Result")


class RankFailedError(RuntimeError):
    """A rank raised or died."""


def launched_world() -> int | None:
    """The number of ranks, if a launcher such as torchrun started this process."""
    return int(os.environ["WORLD_SIZE"]) if {"RANK", "WORLD_SIZE"} <= set(os.environ) else None


def _explain(rank: int | str, error: BaseException) -> str:
    return f"rank {rank} failed with {type(error).__name__}: {error}"


def run_launched(work: Callable[[], Result], device: str, timeout: float) -> Result:
    try:
        if device == "cuda":
            gpus = torch.cuda.device_count()
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % gpus)
            if int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > gpus:
                # NCCL refuses two ranks on one GPU, unless each claims a host of its own.
                os.environ.setdefault("NCCL_HOSTID", f"rank{os.environ['RANK']}")
        backend = "nccl" if device == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timedelta(seconds=timeout))
        result = work()
        dist.destroy_process_group()
    except Exception as error:
        raise RankFailedError(_explain(os.environ["RANK"], error)) from error
    return result


def _serve(
    rank: int, work: Callable[[], Any], world: int, device: str, timeout: float, folder: Path
) -> None:
    torch.set_num_threads(max(1, torch.get_num_threads() // world))
    try:
        join_local_group(rank, world, device, str(folder / "store"), timeout)
        result = work()
        dist.destroy_process_group()
    except Exception as error:
        (folder / f"failure{rank}").write_text(_explain(rank, error))
        os._exit(1)  # An orderly exit would wait for the transfers that are in flight.
    if rank == 0:
        (folder / "result").write_bytes(pickle.dumps(result))


def run_locally(work: Callable[[], Result], world: int, device: str, timeout: float) -> Result:
    """Rank 0's result. When one rank fails, the others are stopped."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            start_processes(_serve, (work, world, device, timeout, folder), world, daemon=True)
        except (ProcessExitedException, ProcessRaisedException) as error:
            # The first failure is the cause; the rest only lost their peer.
            notes = sorted(folder.glob("failure*"), key=lambda path: path.stat().st_mtime_ns)
            reasons = [path.read_text() for path in notes]
            if not (folder / f"failure{error.error_index}").exists():
                reasons.insert(0, f"rank {error.error_index} died: {str(error).strip()}")
            raise RankFailedError(reasons[0]) from None
        return pickle.loads((folder / "result").read_bytes())
