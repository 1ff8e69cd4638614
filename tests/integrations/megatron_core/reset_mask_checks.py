"""The mask of `--reset-attention-mask` keeps documents apart, or is refused by that name."""

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

from te_cp_attention import Mask, shard
from te_cp_attention.integrations.megatron import disable, enable, layer_spec, shard_masked_batch
from tests.integrations.megatron_core import whole_row_checks
from tests.integrations.megatron_core.layout_checks import RECOMPUTE, _assert_close
from tests.support.megatron_core import packs
from tests.support.megatron_core.layers import raises
from tests.support.megatron_core.packs import config_for, documents_of, model_for
from tests.support.megatron_core.steps import gpt, small_config

# In the first, only rank 1 of 2 holds a row at which a document begins. The last has none.
ROWS = [[20, 44], [3, 37, 1, 23], [64]]


def _mask(lengths):
    document = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    future = torch.ones(packs.TOTAL, packs.TOTAL, dtype=torch.bool).triu(1)
    return (future | (document[:, None] != document))[None, None]


def _dense(lengths, _=None):
    whole = packs.joined(documents_of(lengths))[0]
    return packs.cut_dense(whole | {"attention_mask": _mask(lengths)}), None


def check_documents_stay_apart_with_and_without_cp():
    """RoPE is relative, so it does not matter that positions run on."""
    fields = {"num_layers": 2, "window_size": (8, 0), "window_attn_skip_freq": 2}
    expected = packs.on_each_document(config_for(**fields), ROWS)
    for block, sizes in [
        ({}, {}),
        ({}, {"cp": 2, "pp": 2, **RECOMPUTE}),
        ({"layout": "contiguous"}, {"cp": 4}),
    ]:
        disable()
        enable(block)
        chunks = model_for(config_for(**sizes, **fields))
        _assert_close(packs.step(chunks, ROWS, _dense), expected)


def check_middle_stages_would_get_no_mask():
    enable({})
    for chunk in model_for(config_for(cp=2, pp=2, vpp=2)):
        if chunk.pre_process:
            packs.call(chunk, *_dense([64]))
            with raises(ValueError, "--reset-attention-mask.* 4 pipeline stages.*inter-document"):
                packs.call(chunk, *_dense(ROWS[0]))


def check_rows_that_no_slicer_saw_are_refused():
    model = gpt(small_config(cp=2, num_layers=1), layer_spec(get_gpt_layer_local_spec()))
    with raises(ValueError, "--reset-attention-mask"):
        packs.call(model, *_dense(ROWS[1]))


def check_beside_a_mask_or_a_whole_row_it_must_hide_nothing_more():
    enable({})
    model = gpt(small_config(cp=2, num_layers=1))
    documents = documents_of(whole_row_checks.ODD)
    tokens = {"tokens": packs.joined(documents)[0]["tokens"]}
    chunks = shard_masked_batch(tokens, Mask.documents([0, 64], chunk=16), *packs.place())
    whole_row = whole_row_checks._as_the_script_does(documents)
    for (batch, params), lengths in (chunks, [32, 32]), (whole_row, whole_row_checks.ODD):
        *harmless, more = (
            shard(_mask(x), *packs.place(), seq_dim=2) for x in ([64], lengths, [2] * 32)
        )
        expected = model(batch["tokens"], None, None, packed_seq_params=params)
        for mask in harmless:
            found = model(batch["tokens"], None, mask, packed_seq_params=params)
            assert torch.equal(found, expected)
        with raises(ValueError, "attention_mask hides keys that real tokens see"):
            model(batch["tokens"], None, more, packed_seq_params=params)
