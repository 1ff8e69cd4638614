"""A batch's parameters mean the same after whatever lies between a data set and the layers."""

import copy
import dataclasses
import pickle

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.data._utils.pin_memory import pin_memory

from te_cp_attention import Mask, tree_position_ids
from te_cp_attention.integrations.megatron import SwitchError, disable, enable, shard_masked_batch
from tests.support.megatron_core import packs
from tests.support.megatron_core.layers import close, groups, raises
from tests.support.megatron_core.steps import gpt, small_config

NODES = [8, 10, 10, 36], [-1, 0, 0, -1]


def _batches():
    """With a model for each. Every one gives another result if its parameters lose anything."""
    whole = packs.documents_of([packs.TOTAL])[0]
    tree = whole | {"position_ids": tree_position_ids(*NODES)[None]}
    for layout, batch, mask in [
        ("zigzag", whole | {"position_ids": None}, Mask.documents([0, 40, 64], chunk=8)),
        ("balanced", tree, Mask.tree(*NODES)),
        ("zigzag", packs.documents_of([5, 21]), None),  # Its padding rows come out as zeros.
    ]:
        disable()
        enable({"layout": layout})
        model = gpt(small_config(cp=2, num_layers=1, init_method_std=0.3))
        if mask is None:
            yield model, *packs.cut_by_us(batch, layout=layout)
        else:
            yield model, *shard_masked_batch(batch, mask, *packs.place(), layout=layout)


def _moved(batch, params):
    """As to another device: each tensor becomes a new one."""
    fields = {name: x.clone() for name, x in vars(params).items() if torch.is_tensor(x)}
    return copy.deepcopy(batch), dataclasses.replace(params, **fields)


def _rebuilt(batch, params):
    names = [field.name for field in dataclasses.fields(PackedSeqParams)]
    return batch, PackedSeqParams(**{name: getattr(params, name) for name in names})


def check_copies_mean_the_same():
    for model, batch, params in _batches():
        expected = packs.call(model, batch, params)
        for copied in [
            (batch, copy.copy(params)),
            (batch, dataclasses.replace(params)),
            (batch, pin_memory(params)),
            copy.deepcopy((batch, params)),
            pickle.loads(pickle.dumps((batch, params))),
            _moved(batch, params),
            _rebuilt(batch, params),
        ]:
            assert torch.equal(packs.call(model, *copied), expected)


def check_fsdp2_with_a_param_dtype():
    mesh = DeviceMesh.from_group(groups(1).cp, "cpu")
    for model, batch, params in _batches():
        expected = packs.call(model, batch, params)
        for part in *model.decoder.layers, model:
            fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.float32))
        close(packs.call(model, batch, params), expected)


def check_other_offsets_are_not_paired_with_the_old_mask():
    other = torch.tensor([0, 32, 64]).int()
    for model, batch, params in _batches():
        for name in "cu_seqlens_q", "cu_seqlens_kv_padded":
            with raises(SwitchError, r"the model needs .*\[0, 32, 64\]"):
                packs.call(model, batch, dataclasses.replace(params, **{name: other}))
