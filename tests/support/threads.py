"""A stand-in for process groups, with threads as ranks, for CP sizes beyond the process pool."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

from tests.support.ranks import Place

# Held unless a rank waits for the others. flash-attn 4 aborts if two threads compile at once.
_turn = threading.Lock()


class _Done(dist.Work):
    def __init__(self):
        super().__init__()
        self.copied = torch.cuda.is_initialized() and torch.cuda.current_stream().record_event()

    def wait(self, timeout=None):
        if self.copied:
            self.copied.wait()
        return True


class _Meeting:
    def __init__(self, size):
        self.barrier, self.offers = threading.Barrier(size, timeout=300), [None] * size

    def wait(self):
        _turn.release()
        try:
            self.barrier.wait()
        finally:
            _turn.acquire()


class ThreadGroup(dist.ProcessGroup):
    def __init__(self, meeting, rank):
        super().__init__(rank, len(meeting.offers))
        self.meeting, self.own_rank = meeting, rank

    def _meet(self, offer, use):
        self.meeting.offers[self.own_rank] = offer
        self.meeting.wait()
        use(self.meeting.offers)
        self.meeting.wait()
        self.meeting.offers[self.own_rank] = None
        return _Done()

    def alltoall_base(self, arrived, message, receive_counts, send_counts, options=None):
        def parts(x, counts):
            return x.split(counts or [len(x) // self.size()] * self.size())

        def use(offers):
            for target, offer in zip(parts(arrived, receive_counts), offers, strict=True):
                source = offer[self.own_rank]
                assert (target.shape, target.dtype) == (source.shape, source.dtype)
                target.copy_(source)

        assert message.is_contiguous() and arrived.is_contiguous()
        return self._meet(parts(message, send_counts), use)

    all_to_all_single = alltoall_base

    def allreduce(self, tensors, options):
        assert options.reduceOp == dist.ReduceOp.MAX
        return self._meet(
            tensors[0].clone(), lambda all: tensors[0].copy_(torch.stack(all).amax(0))
        )


class Threads:
    """Has `ranks.Pool`'s interface."""

    def __init__(self, a2a_size=None):
        self.a2a_size = a2a_size

    def run(self, size, function, *arguments):
        inner = self.a2a_size or next((n for n in range(2, size) if size % n == 0), size)
        flat = _Meeting(size)
        a2a = [_Meeting(inner) for _ in range(size // inner)]
        p2p = [_Meeting(size // inner) for _ in range(inner)]
        failures = []

        def as_rank(rank):
            ring, block = divmod(rank, inner)
            pair = [ThreadGroup(a2a[ring], block), ThreadGroup(p2p[block], ring)]
            try:
                # GPU backwards would otherwise queue on one thread, and wait for each other.
                with _turn, torch.autograd.set_multithreading_enabled(False):
                    return function(Place(size, rank, ThreadGroup(flat, rank), pair), *arguments)
            except BaseException as error:
                failures.append(error)
                for meeting in (flat, *a2a, *p2p):
                    meeting.barrier.abort()

        deterministic = torch.are_deterministic_algorithms_enabled()
        with ThreadPoolExecutor(size) as pool:
            results = list(pool.map(as_rank, range(size)))
        torch._C._set_deterministic_algorithms(deterministic)  # Ranks restore it in any order.
        if failures:
            raise failures[0]
        return results
