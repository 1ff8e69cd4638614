"""Rows as a tree of their shared prefixes."""

import numpy as np
import pytest
import torch

from te_cp_attention import Mask, Partition, attend, load_config
from te_cp_attention.config import ConfigError
from te_cp_attention.integrations.transformer_engine import swap_attention
from te_cp_attention.prefixes import prefix_tree


def tree_of(rows, **options):
    return prefix_tree(np.concatenate(rows).astype(int), [len(row) for row in rows], **options)


def test_the_last_shared_token_starts_each_answer():
    tree = tree_of([[1, 2, 3, 4, 5], [1, 2, 3, 6]], multiple=4)
    assert (tree.lengths.tolist(), tree.parents.tolist()) == ([2, 3, 2, 1], [-1, 0, 0, -1])
    assert tree.sources.tolist() == [0, 1, 2, 3, 4, 7, 8, 0]
    assert tree.places.tolist() == [0, 1, 2, 3, 4, 0, 1, 5, 6]
    assert tree.counts.tolist() == [2, 2, 1, 1, 1, 1, 1, 0]
    assert tree.is_shared


@pytest.mark.parametrize("seed", range(30))
def test_each_row_gets_its_own_results_and_targets_from_the_fewest_tokens(seed):
    random = np.random.default_rng(seed)
    rows = [random.integers(2, size=random.integers(8)).tolist() for _ in range(9)]
    tree, ids = tree_of(rows, multiple=3), np.concatenate(rows).astype(int)
    targets = np.concatenate([[*row[1:], -1] for row in rows if row])
    positions = np.concatenate([range(len(row)) for row in rows])
    assert (targets[tree.sources][tree.places] == targets).all()
    assert (Partition(tree.mask).positions.numpy()[tree.places] == positions).all()
    stems = {(*row, -1)[: end + 2] for row in rows for end in range(len(row))}
    assert np.count_nonzero(tree.counts) == len(stems)
    assert tree.mask.tokens == len(tree.sources) == -(-len(stems) // 3) * 3

    x = torch.tensor(random.normal(size=(2, 8, 1, 8)))[ids, positions]
    alone = [
        torch.nn.functional.scaled_dot_product_attention(*[row[None, :, 0]] * 3, is_causal=True)[0]
        for row in x.split([len(row) for row in rows if row])
    ]
    shared = attend(*[x[tree.sources]] * 3, tree.mask)[tree.places, 0]
    torch.testing.assert_close(shared, torch.cat(alone))


def test_a_few_common_tokens_leave_plain_documents_in_their_order():
    rows = [[7, 7, 7, kind, *range(row, row + 200)] for row, kind in enumerate([9, 8, 9, 8])]
    tree = tree_of(rows)
    assert not tree.is_shared
    assert tree.sources.tolist() == tree.places.tolist() == list(range(816))
    assert torch.equal(tree.mask.encoded, Mask.documents(range(0, 817, 204)).encoded)


def test_answers_that_begin_alike_still_hang_from_their_prompt():
    starts = [[1, 1, 1], [1, 1, 2], [2, 2, 2]]
    tree = tree_of([[*range(300), *start, *range(50)] for start in starts])
    assert (tree.lengths.tolist(), tree.parents.tolist()) == ([299, 54, 54, 54], [-1, 0, 0, 0])


def test_another_picture_ends_a_prefix():
    rows = [[1, 2, 3, 9, 9, 4, 5]] * 3
    keys = np.concatenate([[0, 0, 0, picture, picture, 0, 0] for picture in (11, 12, 11)])
    tree = tree_of(rows, keys=keys)
    assert tree.counts.tolist() == [3, 3, 2, 2, 2, 2, 2, 1, 1, 1, 1, 1]
    assert (keys[tree.sources][tree.places] == keys).all()


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("tokens", [[1, 2], [3, 4]]),
        ("tokens", [0.5] * 4),
        ("lengths", [2, 3]),
        ("lengths", [5, -1]),
        ("keys", [1, 2]),
        ("multiple", 0),
    ],
)
def test_bad_input_is_refused_by_name(name, wrong):
    with pytest.raises(ValueError, match=f"^{name}="):
        prefix_tree(**{"tokens": [1, 2, 3, 4], "lengths": [2, 2], name: wrong})


def test_an_integration_that_cannot_share_refuses_the_key():
    assert load_config({"share_prefixes": "yes"}).share_prefixes is True
    with pytest.raises(ConfigError, match="share_prefixes is true, but swap_attention"):
        swap_attention(torch.nn.Identity(), {"share_prefixes": True})
