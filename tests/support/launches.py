"""Commands in processes of their own, with or without a real torchrun."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.support.snippets import DOCS

ROOT = DOCS.parent
# NCCL refuses two ranks on one GPU, unless each claims to be on a host of its own.
SHARING = 'NCCL_HOSTID=rank$RANK NCCL_IB_DISABLE=1 NCCL_SOCKET_IFNAME=lo LOCAL_RANK=0 exec "$@"'


def on_two_ranks(device, *command):
    launcher = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    sharing = ["--no-python", "sh", "-c", SHARING, "sh", sys.executable] if device == "cuda" else []
    return [*launcher.split(), *sharing, *command]


def _errors_of(device, command):
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    variables = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    variables["PYTHONPATH"] = os.pathsep.join([str(ROOT), *sys.path[1:]])
    variables["CUDA_VISIBLE_DEVICES"] = first_gpu if device == "cuda" else ""
    command = [sys.executable, *map(str, command)]
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-8000:]
    return done.stderr


def side_by_side(device, *commands):
    """Each is Python's arguments, and must succeed. Returns what each wrote to stderr."""
    with ThreadPoolExecutor() as threads:
        return list(threads.map(partial(_errors_of, device), commands))
