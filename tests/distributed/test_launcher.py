"""The launcher names the rank that failed first, and leaves no process behind."""

import multiprocessing
import os
import time

import pytest
import torch.distributed as dist

from te_cp_attention.tools.ranks import Job, RankFailedError, local_ranks, messages_of


def fail_on_rank_1(how):
    yield dist.get_rank()
    dist.barrier()
    if dist.get_rank() == 1:
        {"raise": lambda: 1 / 0, "exit": lambda: os._exit(3), "hang": lambda: time.sleep(600)}[
            how
        ]()
    dist.barrier()


@pytest.mark.parametrize(
    ("how", "patience", "words"),
    [
        ("raise", 100, "rank 1 of the job failed with ZeroDivisionError"),
        ("exit", 100, "rank 1 of the job died with exit code 3"),
        ("hang", 0.5, "no rank has answered for 0.5 seconds"),
    ],
)
def test_a_failure_is_reported_and_stops_every_rank(how, patience, words):
    with local_ranks(
        [Job("the job", 2, fail_on_rank_1, (how,))], "cpu", 100, "forkserver"
    ) as ranks:
        assert [next(messages_of([rank]))[1] for rank in ranks] == [0, 1]
        with pytest.raises(RankFailedError, match=words) as caught:
            list(messages_of(ranks, patience))
    assert ("in fail_on_rank_1" in str(caught.value.__cause__)) == (how == "raise")
    assert not {rank.process for rank in ranks} & set(multiprocessing.active_children())
