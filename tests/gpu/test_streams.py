"""A pack's tables are uploaded on the stream of its first call, and serve calls on any other."""

import gc

import torch

from te_cp_attention import Mask, attend
from te_cp_attention.runtime.plans import forget_plans

A_SECOND = 2 * 10**9  # in the GPU's cycles, roughly


def zero_free_memory():
    """A stale table then reads as lengths of 0, and not as wild offsets."""
    return [torch.zeros(size, dtype=torch.int64, device="cuda") for size in [64, 1024] * 2048]


def warm_streams(target):
    q = torch.randn(1536, 4, 128, device="cuda", dtype=target.dtype)
    streams = torch.cuda.Stream(), torch.cuda.Stream()
    for number, stream in enumerate(2 * streams):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            attend(q, q, q, Mask.documents([0, 300 + number, 900, 1536]), backend=target.backend)
            zero_free_memory()
    torch.cuda.synchronize()
    return streams, lambda mask: attend(q, q, q, mask, backend=target.backend)


def test_a_second_stream_waits_for_the_tables(target):
    (first, second), run = warm_streams(target)
    mask = Mask.documents([0, 100, 1200, 1536])
    with torch.cuda.stream(first):
        torch.cuda._sleep(A_SECOND)
        wanted = run(mask)
    with torch.cuda.stream(second):
        found = run(mask)
    torch.cuda.synchronize()
    assert torch.equal(found, wanted)


def test_tables_outlive_their_plan_until_a_second_stream_has_read_them(target):
    (first, second), run = warm_streams(target)
    mask = Mask.documents([0, 110, 1210, 1536])
    with torch.cuda.stream(first):
        wanted = run(mask)
    with torch.cuda.stream(second):
        torch.cuda._sleep(A_SECOND)
        found = run(mask)
    forget_plans()
    gc.collect()
    with torch.cuda.stream(first):
        zero_free_memory()
    torch.cuda.synchronize()
    assert torch.equal(found, wanted)
