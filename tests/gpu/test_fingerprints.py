"""Ranks that disagree on a GPU, where the host does not wait and a mismatch ends the process."""

import os
import time
from contextlib import nullcontext, suppress

import pytest
import torch
import torch.distributed as dist

from te_cp_attention import Mask, attend
from te_cp_attention.runtime import fingerprints
from te_cp_attention.runtime.fingerprints import LATE_ERROR, RankMismatchError
from te_cp_attention.tools.ranks import Job, RankFailedError, local_ranks, messages_of

A_SECOND = 2 * 10**9  # in the GPU's cycles, roughly


def forward(weight, group, first_document=256):
    mask = Mask.documents([0, first_document, 1024])
    q = weight.expand(1024 // group.size(), 4, 128).contiguous()
    return attend(q, q, q, mask, group=group, layout="zigzag", cp_comm_type="p2p")


def new_weight():
    return torch.ones(128, device="cuda", dtype=torch.bfloat16, requires_grad=True)


def step_that_disagrees(folder, slip, is_host_ahead):
    """A flag in pinned memory stands for the optimizer: its write is queued behind the step."""
    os.dup2(os.open(folder / f"errors {dist.get_rank()}", os.O_WRONLY | os.O_CREAT), 2)
    weight, group, rank = new_weight(), dist.group.WORLD, dist.get_rank()
    for first_document in 256, 768:  # Everything is compiled and connected.
        forward(weight, group, first_document).sum().backward()
    stepped, one = torch.zeros(1).pin_memory(), torch.ones(1, device="cuda")
    stepped.copy_(one * 0, non_blocking=True)
    torch.cuda.synchronize()
    dist.barrier()
    torch.cuda._sleep(A_SECOND * is_host_ahead)
    try:
        if slip == "skips backward":
            out = forward(weight, group)
            out.sum().backward() if rank else forward(weight, group)
        else:
            forward(weight, group, 768 if rank else 256).sum().backward()
        stepped.copy_(one, non_blocking=True)
        if not is_host_ahead:
            time.sleep(0.5)
            forward(weight, group)
        torch.cuda.synchronize()
    except RuntimeError as error:
        yield type(error), bool(stepped)
    else:
        yield None, bool(stepped)


@pytest.mark.parametrize(
    ("slip", "is_host_ahead"),
    [("mask", False), ("skips backward", False), ("mask", True), ("skips backward", True)],
)
def test_a_mismatch_stops_every_rank_before_its_optimizer(tmp_path, slip, is_host_ahead):
    job, found = Job("the pair", 2, step_that_disagrees, (tmp_path, slip, is_host_ahead)), []
    with local_ranks([job], "cuda", 100, "forkserver") as ranks:
        # Once the device has stopped, NCCL's watchdog may end a rank before it can answer.
        with suppress(RankFailedError) if is_host_ahead else nullcontext():
            for _, message in messages_of(ranks, 200):
                found.append(message)
        time.sleep(2 * is_host_ahead)  # The other rank's device stops a moment later.
    assert all(kind is not None and not has_stepped for kind, has_stepped in found)
    if is_host_ahead:
        assert all(LATE_ERROR in (tmp_path / f"errors {rank}").read_text() for rank in range(2))
    else:
        assert found == 2 * [(RankMismatchError, False)]


def returns_while_the_device_is_busy(place):
    weight = new_weight()
    forward(weight, place.group).sum().backward()
    torch.cuda.synchronize()
    torch.cuda._sleep(2 * A_SECOND)
    busy_until = torch.cuda.current_stream().record_event()
    forward(weight, place.group).sum().backward()
    return not busy_until.query()


def test_the_host_does_not_wait_for_the_verdict(ranks):
    assert all(ranks.run(2, returns_while_the_device_is_busy))


@pytest.mark.parametrize(
    ("words", "numbers", "expected"),
    [
        ("aaa", [None, None, None], True),
        ("aaa", [7, None, 7], True),
        ("aaa", [7, None, 8], False),
        ("aab", [7, 7, 7], False),
    ],
)
def test_the_kernel_and_its_twin_give_one_verdict(monkeypatch, words, numbers, expected):
    from te_cp_attention.runtime import verdict

    monkeypatch.setattr(verdict, "HOLD_NANOSECONDS", 1000)
    found = torch.tensor(list(map(fingerprints.fingerprint_of, words, numbers)), device="cuda")
    alarm = torch.zeros(1, dtype=torch.int32).pin_memory()
    assert bool(verdict.verdict(alarm, fingerprints.TAG_BITS, found)) == expected
    assert bool(fingerprints._all_match(found)) == expected
    assert bool(alarm) != expected
