"""A Hugging Face model's tie to its CP group: copies, lifetimes, and ranks that disagree."""

import copy
import gc
import os
import weakref
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from te_cp_attention import gather, shard
from te_cp_attention.integrations.transformers import register, set_context_parallel_group
from te_cp_attention.runtime.fingerprints import RankMismatchError
from tests.support.hugging_face import refused, small_model


def calls(place, device):
    """A whole row, and this rank's shard of a pack that has to be moved between the ranks."""
    ids = torch.arange(16, device=device)[None]
    whole = {"input_ids": ids, "position_ids": ids % 9}
    own = {name: shard(x, 2, place.rank, seq_dim=1) for name, x in whole.items()}
    targets = own["input_ids"] + 1
    return whole, own, {"labels": targets, "shift_labels": targets, "num_items_in_batch": 16}


def copies_stand_alone(place, device):
    model, (whole, own, labels) = small_model("llama").to(device), calls(place, device)
    expected, attributes = model(**whole).logits, set(vars(model))

    def check(each, is_on):
        with refused("shifted inside each shard") if is_on else nullcontext():
            each.forward(**whole, labels=whole["input_ids"])
        logits = each(**own, **labels).logits if is_on else each(**whole).logits
        logits = gather(logits, place.group if is_on else None, seq_dim=1)
        torch.testing.assert_close(logits, expected, atol=5e-4, rtol=1e-4)

    set_context_parallel_group(model, place.group)
    check(model, True)
    kept, turned_off = copy.deepcopy(model), copy.deepcopy(model)
    set_context_parallel_group(turned_off, None)
    check(turned_off, False)
    check(model, True)
    set_context_parallel_group(model, None)
    assert set(vars(model)) == attributes
    later = copy.deepcopy(model)
    originals = [weakref.ref(x) for x in (*model.modules(), *model.parameters())]
    expected = expected.detach()
    del model
    gc.collect()
    assert not any(x() is not None for x in originals)
    check(kept, True)
    check(later, False)


def test_a_copy_keeps_the_group_and_has_no_tie_to_the_original(ranks, target):
    ranks.run(2, copies_stand_alone, target.device)


def interrupted_call_is_forgotten(place, device):
    model, (_, own, labels) = small_model("llama").to(device), calls(place, device)
    set_context_parallel_group(model, place.group)
    with (
        patch.object(model.lm_head, "forward", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        model(**own, **labels)
    loss = model(**own, **labels).loss
    tensors = [weakref.ref(x) for x in (loss, *own.values())]
    del loss, own, labels
    gc.collect()
    assert not any(x() is not None for x in tensors)


def test_no_tensor_outlives_its_call(ranks, target):
    ranks.run(2, interrupted_call_is_forgotten, target.device)


def one_rank_differs(place, device, by_variable):
    model, (_, own, labels) = small_model("llama").to(device), calls(place, device)
    set_context_parallel_group(model, place.group)
    register({"check_ranks": None if by_variable else True})
    plain_loss = model.loss_function
    faults = {
        "shape of the input": ({name: x.repeat(2, 1) for name, x in own.items()}, None),
        "position_ids is required": ({"position_ids": None}, None),
        "shifted inside each shard": ({"labels": own["input_ids"]}, None),
        "cu_seq_lens_q=": ({"cu_seq_lens_q": "0, 16"}, None),
        "later tokens": ({"is_causal": False}, None),  # in the mask
        "output_attentions": ({"output_attentions": True}, None),  # in attention
        "changes the result": (labels, lambda *a, **k: plain_loss(*a, **k) + 1),  # after the last
    }
    with patch.dict(os.environ, {"TE_CP_CHECK_RANKS": str(int(by_variable))}):
        for match, (changes, loss_function) in faults.items():
            model.loss_function = (place.rank and loss_function) or plain_loss
            with pytest.raises(RankMismatchError, match=match):
                model(**own | (changes if place.rank else {}))
            model.loss_function = plain_loss
        with refused("position_ids is required"):  # An error on all ranks stays what it is.
            model(own["input_ids"])
        model(**own, **labels).loss.backward()  # No rank is left a step behind.
    register()
    with patch.object(dist, "all_gather_object", side_effect=AssertionError):
        model(**own, **labels)


@pytest.mark.parametrize("by_variable", [False, True])
def test_check_ranks_turns_one_ranks_fault_into_an_error_on_all(ranks, target, by_variable):
    ranks.run(2, one_rank_differs, target.device, by_variable)
