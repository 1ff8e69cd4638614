"""The translation of transformers' masks, against the square tensors of its own."""

from types import SimpleNamespace

import pytest
import torch

from te_cp_attention import attend
from te_cp_attention.integrations.transformers.forwards import Tally
from te_cp_attention.integrations.transformers.markers import Documents
from te_cp_attention.integrations.transformers.masks import binding_of, describe_mask
from te_cp_attention.integrations.transformers.predicates import rule_of
from tests.support.hugging_face import refused

TOKENS = 24
LENGTHS = [[24], [9, 1, 14]]
# Two blocks touch, one is longer than the window, and two end with their documents.
BLOCKS = torch.tensor(
    [
        [0] * 7 + [1] * 3 + [-1] * 12 + [2] * 2,
        [-1] * 6 + [0] * 3 + [-1] * 3 + [1] * 8 + [-1] * 4,
    ]
)


def predicates(blocks):
    from transformers import masking_utils as m

    causal, window = m.causal_mask_function, m.sliding_window_causal_mask_function(4)
    spans = m.blockwise_overlay(blocks)
    return {
        "causal": causal,
        "window": window,
        "chunks": m.chunked_causal_mask_function(5, torch.zeros(2, dtype=torch.long)),
        "spans": m.or_masks(causal, spans),
        "spans beyond the window": m.or_masks(window, spans),
        "spans inside the window": m.and_masks(
            m.or_masks(causal, spans), m.sliding_window_overlay(4)
        ),
    }


def seen(predicate, position_ids):
    """`[rows, queries, keys]`, from attention whose values name the keys."""
    sizes = {
        "batch_size": 2,
        "q_length": TOKENS,
        "kv_length": TOKENS,
        "q_offset": 0,
        "kv_offset": 0,
    }
    described = describe_mask(
        **sizes, mask_function=predicate, attention_mask=None, config=SimpleNamespace()
    )
    binding = binding_of(described.request, Documents(position_ids, None, None, None, ()), Tally())
    values = torch.eye(TOKENS).repeat(2, 1)[:, None]
    out = attend(0 * values, 0 * values, values, binding.translation.mask)
    return out.view(2, TOKENS, TOKENS) > 0


POSITIONS = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in LENGTHS])
KINDS = "causal", "window", "chunks", "spans", "spans beyond the window", "spans inside the window"


@pytest.mark.parametrize("kind", KINDS)
def test_each_document_gets_the_mask_that_it_would_alone(kind):
    found = seen(predicates(BLOCKS)[kind], POSITIONS)
    for row, lengths in enumerate(LENGTHS):
        squares = []
        for blocks in BLOCKS[row].split(lengths):
            index = torch.arange(len(blocks))
            alone = predicates(blocks[None])[kind]
            squares.append(alone(torch.tensor(0), None, index[:, None], index[None]))
        assert torch.equal(found[row], torch.block_diag(*squares))


def test_a_block_with_a_gap_is_refused():
    blocks = BLOCKS.masked_fill(BLOCKS == 2, 0)
    with refused("across others that they do not see"):
        seen(predicates(blocks)["spans"], POSITIONS)


@pytest.mark.parametrize(
    "overlay",
    [
        lambda row, head, query, key: key < 4,
        lambda row, head, query, key: (query - key) % 2 == 0,
        lambda row, head, query, key: key <= query + 1,
        lambda row, head, query, key: key > query - head,
        lambda row, head, query, key: BLOCKS[row, key] >= 0,
        lambda row, head, query, key: BLOCKS[row, key] <= BLOCKS[row, query],
        lambda row, head, query, key: BLOCKS[row, key] == POSITIONS[row, query],
        lambda row, head, query, key: torch.abs(query - key) < 3,
        lambda row, head, query, key: ~(key <= query),
    ],
)
def test_any_other_predicate_is_not_taken_for_a_known_one(overlay):
    from transformers.masking_utils import and_masks, causal_mask_function, or_masks

    for join in and_masks, or_masks:
        assert rule_of(join(causal_mask_function, overlay)) == "a mask function of its own"
