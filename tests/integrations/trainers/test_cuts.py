"""How a trainer deals its batch, and that its model takes that deal without reading it again."""

from unittest.mock import patch

import numpy as np
import pytest
import torch

from te_cp_attention.integrations.transformers import calls
from te_cp_attention.integrations.transformers.rows import Row
from te_cp_attention.integrations.transformers.trainers.cuts import cut_of
from te_cp_attention.layout import ownership_named
from tests.support.trainers import Script, run

pytestmark = pytest.mark.cpu

ROWS, TOKENS = [[900, 40, 1300], [3001]], 4001


def own_work(place):
    lengths = np.concatenate(ROWS)
    starts = np.concatenate([n * TOKENS + np.cumsum([0, *row[:-1]]) for n, row in enumerate(ROWS)])
    seen = torch.zeros(len(ROWS) * TOKENS, dtype=torch.long)
    for start, length in zip(starts, lengths, strict=True):
        seen[start : start + length] = torch.arange(1, length + 1)
    seen = seen.view(len(ROWS), TOKENS)
    cut = cut_of(
        Row(ownership_named("contiguous", "", np.array([0, seen.numel()]), 1), starts, lengths),
        seen.shape,
        place.group,
        None,
    )
    assert cut.whole(cut.own(seen, 0)).equal(seen)
    return int(cut.own(seen, 0).sum())


def test_the_padding_of_packed_rows_weighs_nothing(four):
    work = four.run(4, own_work)
    assert max(work) <= 1.1 * np.mean(work)


def reads_of_shards(place):
    with patch.object(calls, "gather_batch", wraps=calls.gather_batch) as gather:
        assert run(place, Script(collator="flatten", actions=("evaluate",)))["logs"]
    return gather.call_count


def test_the_model_gathers_nothing_to_learn_the_layout(two):
    assert two.run(2, reads_of_shards) == [0, 0]
