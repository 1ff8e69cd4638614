"""A mask and a layout come through all that happens to a batch on its way to the layers."""

import copy
import dataclasses
import io
import pickle

import pytest
import torch
from torch.distributed.utils import _apply_to_tensors
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader

from te_cp_attention import Layout, Mask, attend

PACKS = [0, 6, 16], [0, 3, 4, 9, 16], [0, 1, 2, 3, 5, 8, 16]


def batch_of(offsets):
    mask = Mask.documents(offsets)
    return {"mask": mask, "layout": Layout.contiguous(mask, 1)}


def saved(batch):
    file = io.BytesIO()
    torch.save(batch, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def off_the_host(x):
    return x.to("meta", torch.bfloat16)


def from_a_worker(batch):
    loader = DataLoader([batch], batch_size=None, num_workers=1, multiprocessing_context="fork")
    return next(iter(loader))


def in_inference_mode(batch):
    with torch.inference_mode():
        return copy.deepcopy(batch)


def each(function):
    return lambda batch: {name: function(value) for name, value in batch.items()}


JOURNEYS = {
    "pickle": lambda batch: pickle.loads(pickle.dumps(batch)),
    "copy": each(copy.copy),
    "deepcopy": copy.deepcopy,
    "inference mode": in_inference_mode,
    "torch.save": saved,
    "replace": each(dataclasses.replace),
    "to": each(off_the_host),
    "pytree": lambda batch: tree_map_only(torch.Tensor, off_the_host, batch),
    "FSDP's walk": lambda batch: _apply_to_tensors(off_the_host, batch),
    "a worker": from_a_worker,
    "a worker, then FSDP's walk": lambda x: _apply_to_tensors(off_the_host, from_a_worker(x)),
}


@pytest.mark.parametrize("journey", JOURNEYS)
def test_they_arrive_unchanged(journey):
    batch, q = batch_of(PACKS[1]), torch.randn(16, 2, 8, requires_grad=True)
    arrived = JOURNEYS[journey](batch)
    for name, sent in batch.items():
        assert type(arrived[name]) is type(sent)
        assert torch.equal(arrived[name].encoded, sent.encoded)
    out = attend(q, q, q, **arrived)
    out.sum().backward()
    assert torch.equal(out, attend(q, q, q, **batch))


@pytest.mark.fullgraph
def test_new_documents_do_not_recompile_after_a_journey():
    def step(q, mask, layout):
        return attend(q, q, q, dataclasses.replace(mask), layout=layout.to(q.device))

    torch._dynamo.reset()
    compiled, q = torch.compile(step, fullgraph=True, backend="aot_eager"), torch.randn(16, 2, 8)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for number, journey in enumerate([from_a_worker, dict, *JOURNEYS.values()]):
            batch = batch_of(PACKS[number % len(PACKS)])
            assert torch.equal(compiled(q, **journey(batch)), attend(q, q, q, **batch))


@pytest.mark.gpu
def test_they_come_through_pinning_and_a_map_location():
    batch, file = batch_of(PACKS[0]), io.BytesIO()
    torch.save(next(iter(DataLoader([batch], batch_size=None, pin_memory=True))), file)
    arrived = torch.load(io.BytesIO(file.getvalue()), map_location="cuda")
    q = torch.randn(16, 2, 64, device="cuda", dtype=torch.bfloat16)
    assert torch.equal(attend(q, q, q, **arrived), attend(q, q, q, **batch))
