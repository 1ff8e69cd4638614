"""What a program asks of one rank, counted from its steps."""

from dataclasses import dataclass

from ..plan.cost import bytes_of, crossing_bytes, flops_per_pair
from ..plan.program import Attend, AttendBackward, Post, Program


@dataclass(frozen=True)
class Load:
    """For one layer's forward and backward."""

    calls: int  # in the forward
    pairs: int  # of a query and a key that it sees, over all heads and the batch
    flops: int
    sent_bytes: int  # to other ranks
    saved_bytes: int  # from the forward to the backward
    buffer_bytes: int  # of the largest message, on top of that


def load_of(program: Program, rank: int) -> Load:
    size = program.tensors.element_size
    among_keys, among_heads = divmod(rank, program.strategy.head_ranks)
    calls = pairs = flops = sent = largest = 0
    for step in program.forward + program.backward:
        if isinstance(step, Post):
            sent += crossing_bytes(step, among_heads if step.by_heads else among_keys, size)[0]
            largest = max(largest, bytes_of(step.message, size), bytes_of(step.arrived, size))
        elif isinstance(step, Attend | AttendBackward):
            in_tile = int(step.call.tile.slices.pairs.sum())
            flops += in_tile * flops_per_pair(step)
            if isinstance(step, Attend):
                calls += 1
                pairs += in_tile * step.q.heads * step.q.batch * step.call.rows.copies
    saved = sum(bytes_of(place, size) for place in program.saved)
    return Load(calls, pairs, flops, sent, saved, largest)
