"""A pool of real processes, reused across tests: gloo on CPU, NCCL on the GPU."""

import multiprocessing
import pickle
import warnings
from contextlib import ExitStack
from itertools import islice
from typing import NamedTuple

import torch
import torch.distributed as dist

from te_cp_attention.tools.ranks import Job, local_ranks, messages_of
from tests.support.tuning import skip_tuning

# Imported once, and not in each rank.
multiprocessing.set_forkserver_preload(["torch._dynamo", "te_cp_attention"])


class Place(NamedTuple):
    size: int
    rank: int
    group: object
    pair: list  # [a2a group, p2p group] over the same ranks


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


def _serve(inboxes):
    warnings.filterwarnings("error", ".*failed its trial")
    if torch.cuda.is_initialized():
        skip_tuning()
    rank = dist.get_rank()
    places = {size: _place(size, rank) for size in range(2, len(inboxes) + 1)}
    while True:
        size, function, arguments = pickle.loads(inboxes[rank].recv_bytes())
        yield function(places.get(size), *arguments)


class Pool:
    def __init__(self, world=4, device="cpu", timeout=120):
        self.world, self.device, self.timeout = world, device, timeout
        self.ranks, self.stack = [], ExitStack()

    def _send(self, size, function, arguments):
        if not self.ranks:
            pipes = [multiprocessing.Pipe(duplex=False) for _ in range(self.world)]
            inboxes, self.outboxes = zip(*pipes, strict=True)
            job = Job("the pool", self.world, _serve, (inboxes,))
            started = local_ranks([job], self.device, self.timeout, "forkserver")
            self.ranks = self.stack.enter_context(started)
        for outbox in self.outboxes[:size]:
            outbox.send_bytes(pickle.dumps((size, function, arguments)))

    def run_until_exit(self, function, *arguments):
        """For a `function` that ends its process: the exit codes, None for a rank that hangs."""
        self._send(self.world, function, arguments)
        for rank in self.ranks:
            rank.process.join(2 * self.timeout)
        return [rank.process.exitcode for rank in self.ranks]

    def run(self, size, function, *arguments):
        """`function(place, *arguments)` on the first `size` ranks; their results in rank order."""
        self._send(size, function, arguments)
        try:
            results = dict(islice(messages_of(self.ranks, self.timeout), size))
        except BaseException:
            self.close()  # The others may be waiting in a collective.
            raise
        return [results[rank] for rank in self.ranks[:size]]

    def close(self):
        self.stack.close()
        self.ranks = []
