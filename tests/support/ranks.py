"""A pool of real processes, reused across tests: gloo on CPU, NCCL on the GPU."""

import multiprocessing
import pickle
import tempfile
import time
import traceback
import warnings
from multiprocessing.connection import wait
from typing import NamedTuple

import torch
import torch.distributed as dist

from te_cp_attention.local_ranks import join_local_group


class Place(NamedTuple):
    size: int
    rank: int
    group: object
    pair: list  # [a2a group, p2p group] over the same ranks


class RankError(Exception):
    pass


def _place(size, rank):
    """Every process must create every group, also those that it is not in."""
    inner = 2 if size % 2 == 0 else size
    made = {}

    def own(lists):
        for members in map(tuple, lists):
            if members not in made:
                made[members] = dist.new_group(list(members))
        return next((made[tuple(members)] for members in lists if rank in members), None)

    a2a = own([range(first, first + inner) for first in range(0, size, inner)])
    p2p = own([range(first, size, inner) for first in range(inner)])
    return Place(size, rank, own([range(size)]), [a2a, p2p])


def _serve(rank, world, device, store, timeout, pipe):
    torch.set_num_threads(1)
    warnings.filterwarnings("error", ".*failed its trial")
    join_local_group(rank, world, device, store, timeout)
    places = {size: _place(size, rank) for size in range(2, world + 1)}
    while job := pickle.loads(pipe.recv_bytes()):
        size, function, arguments = job
        try:
            reply = True, function(places[size], *arguments)
        except BaseException:
            reply = False, traceback.format_exc()
        pipe.send_bytes(pickle.dumps(reply))


class Pool:
    def __init__(self, world=4, device="cpu", timeout=120):
        self.world, self.device, self.timeout = world, device, timeout
        self.processes, self.pipes = [], []

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "te_cp_attention"])
        self.folder = tempfile.TemporaryDirectory()
        for rank in range(self.world):
            ours, theirs = context.Pipe()
            arguments = rank, self.world, self.device, f"{self.folder.name}/store", self.timeout
            self.processes.append(
                context.Process(target=_serve, args=(*arguments, theirs), daemon=True)
            )
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def _send(self, size, function, arguments):
        if not self.processes:
            self._start()
        for pipe in self.pipes[:size]:
            pipe.send_bytes(pickle.dumps((size, function, arguments)))

    def run_until_exit(self, function, *arguments):
        """For a `function` that ends its process: the exit codes, None for a rank that hangs."""
        self._send(self.world, function, arguments)
        for process in self.processes:
            process.join(2 * self.timeout)
        return [process.exitcode for process in self.processes]

    def run(self, size, function, *arguments):
        """`function(place, *arguments)` on the first `size` ranks; their results in rank order."""
        self._send(size, function, arguments)
        results, deadline = {}, time.monotonic() + self.timeout
        try:
            while len(results) < size:
                waiting = [pipe for pipe in self.pipes[:size] if pipe not in results]
                ready = wait(waiting, max(0, deadline - time.monotonic()))
                if not ready:
                    raise RankError(f"{len(waiting)} ranks hung")
                succeeded, value = pickle.loads(ready[0].recv_bytes())
                if not succeeded:
                    raise RankError(f"rank {self.pipes.index(ready[0])}:\n{value}")
                results[ready[0]] = value
        except BaseException:
            self.close()  # The others may be waiting in a collective.
            raise
        return [results[pipe] for pipe in self.pipes[:size]]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        if self.processes:
            self.folder.cleanup()
        self.processes, self.pipes = [], []
