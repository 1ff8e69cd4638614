"""What a program's steps would take on one rank, for a forward and a backward."""

from typing import NamedTuple

from .program import Attend, AttendBackward, Copy, Fill, Merge, Place, Post, Program, Spread, Wait
from .survey import work_of

# An H100 with cuDNN. Only their ratios to each other and to the link speed matter.
FLOPS = 620e12
MEMORY_BYTES_PER_S = 2.7e12
KEPT_BYTES_PER_S = 350e9  # NCCL copies a rank's message to itself with a few SMs.
TAIL_SECONDS = 0.075e-3  # Each kernel call ends on a half-empty GPU.
HOST_SECONDS = {Post: 0.12e-3, Attend: 0.08e-3, AttendBackward: 0.1e-3}
HOST_SECONDS_PER_STEP, HOST_SECONDS_PER_CALL = 0.01e-3, 0.3e-3


class Estimate(NamedTuple):
    compute: float  # seconds
    copies: float
    exposed_transfer: float
    host: float

    @property
    def seconds(self) -> float:
        """The slower of the device and the host, which never overlap perfectly."""
        device = self.compute + self.copies + self.exposed_transfer
        return max(device, self.host) + 0.1 * min(device, self.host)


def bytes_of(x: Place, element_size: int) -> int:
    size = {"sum": max(4, element_size), "bool": 1}.get(x.dtype, element_size)
    return x.selected * x.batch * x.heads * (x.dim or 1) * size


def crossing_bytes(post: Post, rank: int, element_size: int) -> tuple[int, int]:
    """To and from the others. `rank` is the one inside the group of `post`."""
    kept, row = post.sent[rank], bytes_of(post.message._replace(tokens=1), element_size)
    return (post.message.tokens - kept) * row, (post.arrived.tokens - kept) * row


def flops_per_pair(step: Attend | AttendBackward) -> int:
    """Two matrix products in the forward, and five in the backward."""
    q, v = step.q, step.v
    width = q.dim + v.dim if isinstance(step, Attend) else 3 * q.dim + 2 * v.dim
    return 2 * width * q.heads * q.batch * step.call.rows.copies


def estimate(program: Program, link_gb_per_s: float) -> Estimate:
    """Play the steps on a clock."""
    size, arrivals = program.tensors.element_size, dict[int, float]()
    compute = copies = exposed = link_free = 0.0
    host = HOST_SECONDS_PER_CALL
    for step in program.forward + program.backward:
        host += HOST_SECONDS.get(type(step), HOST_SECONDS_PER_STEP)
        now = compute + copies + exposed
        match step:
            case Attend() | AttendBackward():
                work = float(work_of(step.call.tile.slices).sum())
                compute += work * flops_per_pair(step) / FLOPS + TAIL_SECONDS
                if isinstance(step, AttendBackward):
                    # It clears and converts an fp32 dQ, and writes dK and dV for each query head.
                    per_head = 4 * bytes_of(step.k, size) * step.q.heads / step.k.heads
                    compute += (6 * bytes_of(step.q, size) + per_head) / MEMORY_BYTES_PER_S
            case Post():  # It holds up the kernels behind it until the transfer before it is done.
                exposed += max(0, link_free - now)
                seconds = max(crossing_bytes(step, 0, size)) / (link_gb_per_s * 1e9)
                kept = bytes_of(step.message._replace(tokens=step.sent[0]), size)
                seconds = max(seconds, kept / KEPT_BYTES_PER_S)
                link_free = arrivals[step.transfer] = max(now, link_free) + seconds
            case Wait():
                exposed += max(0, arrivals[step.transfer] - now)
            case Copy(target, source, add):
                copies += (
                    (1 + add) * bytes_of(target, size) + bytes_of(source, size)
                ) / MEMORY_BYTES_PER_S
            case Merge(out, _, other, _):
                copies += (2 * bytes_of(out, size) + bytes_of(other, size)) / MEMORY_BYTES_PER_S
            case Spread(message):
                copies += 2 * bytes_of(message, size) / MEMORY_BYTES_PER_S
            case Fill(target):
                copies += bytes_of(target, size) / MEMORY_BYTES_PER_S
    return Estimate(compute, copies, exposed, host)
