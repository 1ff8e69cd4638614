"""Steps of two replicas whose script loads packs on the CPU, as `pretrain_gpt.py` does."""

import contextlib
import functools
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.pipeline_parallel import get_forward_backward_func

from examples import packed_step
from tests.support.megatron_core import packs

# For each replica. The first has the long documents, so a good deal must trade some.
STEP = (
    ([64], [5, 59], [20, 23, 21], [50, 14]),
    ([9, 13, 11, 15, 16], [30, 34], [16, 17, 15, 16], [8, 40, 16]),
)
EVERY_PACK = [lengths for replica in STEP for lengths in replica]


def own_packs():
    return STEP[parallel_state.get_data_parallel_rank()]


def loaded(lengths):
    whole, _ = packs.joined(packs.documents_of(lengths))
    return whole | packed_step.offsets_as_loaded(lengths)


def loader(lengths_of_packs):
    return map(loaded, lengths_of_packs)


def run(chunks, iterators, turns=4, total=packs.TOTAL, forward=None, rows=1, **options):
    """This rank's share of the loss and of each gradient. The first TP ranks get `iterators`."""
    for chunk in chunks:
        chunk.zero_grad()
    is_reader = parallel_state.get_tensor_model_parallel_rank() == 0
    losses = get_forward_backward_func()(
        forward_step_func=forward
        or functools.partial(packed_step.forward_step, shape=(rows, total)),
        data_iterator=[each if is_reader else None for each in iterators],
        model=chunks,
        num_microbatches=turns,
        seq_length=total,
        micro_batch_size=rows,
        **{"forward_only": False} | options,
    )
    return packs.outcome(chunks, losses)


def over_replicas(found, device="cpu"):
    flat = torch.cat([x.flatten() for x in found.values()]).to(device)
    dist.all_reduce(flat, group=parallel_state.get_data_parallel_group())
    parts = flat.cpu().split([x.numel() for x in found.values()])
    return {name: part.view_as(found[name]) for name, part in zip(found, parts, strict=True)}


@contextlib.contextmanager
def packs_trained_on(chunk):
    """Afterwards, the list holds the lengths of each pack that reached this chunk, in order."""
    lengths, offsets, forward = [], [], GPTModel.forward

    def noting(model, *args, packed_seq_params, **kwargs):
        if model is chunk:
            offsets.append(packed_seq_params.cu_seqlens_q)
        return forward(model, *args, packed_seq_params=packed_seq_params, **kwargs)

    with mock.patch.object(GPTModel, "forward", noting):
        yield lengths
    lengths += [x.diff().tolist() for x in offsets]


def assert_traded(seen, step=STEP):
    """Each pack ran once, and some in the other replica."""
    both = [None, None]
    dist.all_gather_object(both, seen, group=parallel_state.get_data_parallel_group())
    assert sorted(both[0] + both[1]) == sorted(step[0] + step[1]), both
    assert sorted(both[0]) != sorted(step[0]), both
