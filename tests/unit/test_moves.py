"""The host knows the values of int32 tensors that it has seen move to a device."""

import pytest
import torch

from te_cp_attention.integrations.megatron.steps.moves import Moves

DEVICE = "cuda" if torch.cuda.is_available() else "meta"  # The second stands in for a GPU.


def loaded():
    return torch.tensor([[0, 3, 8, 8], [0, 5, 6, 8]], dtype=torch.int32)


@pytest.mark.parametrize("source", [loaded(), loaded().long(), loaded().T.contiguous().T])
def test_views_hold_what_was_moved_then(source):
    with Moves() as moves:
        moved = source.to(DEVICE, torch.int32)
    source.zero_()
    assert moves.values_of(moved[1, 1:].unsqueeze(0)).tolist() == [[5, 6, 8]]


@pytest.mark.gpu
def test_cuda_is_followed_and_a_result_is_not():
    with Moves() as moves:
        moved = loaded().pin_memory().cuda(non_blocking=True)
    assert moves.values_of(moved[0, :3]).tolist() == [0, 3, 8]
    assert moves.values_of(moved + 1) is None


def test_a_write_through_any_view_ends_it():
    with Moves() as moves:
        moved = loaded().to(DEVICE)
    moved[1].add_(1)
    assert moves.values_of(moved[0]) is None


def test_it_does_not_leave_in_place_of_a_later_mode():
    outer = Moves().__enter__()
    with Moves() as inner:
        outer.leave()
        assert inner.values_of(loaded().to(DEVICE)) is not None
    outer.leave()
    assert not torch.overrides.has_torch_function([loaded()])
