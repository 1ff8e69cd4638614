"""Join processes on one machine into a group, even when they have to share a GPU."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist


def join_local_group(rank: int, world: int, device: str, store_file: str, timeout: float) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        if torch.cuda.device_count() < world:
            # NCCL refuses two ranks on one GPU, unless each claims to be on a host of its own.
            os.environ.update(
                NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1"
            )
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(
        backend, f"file://{store_file}", timedelta(seconds=timeout), world, rank
    )
