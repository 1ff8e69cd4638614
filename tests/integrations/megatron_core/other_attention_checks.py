"""A library's patch is never dropped, and a model's own attention never drops a mask."""

from unittest import mock

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import dot_product_attention
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from te_cp_attention import Mask
from te_cp_attention.integrations.megatron import (
    SwitchError,
    enable,
    layer_spec,
    shard_masked_batch,
    shard_packed_batch,
)
from tests.integrations.megatron_core.switch_checks import _layer_with
from tests.support.megatron_core.layers import LocalAttention, raises
from tests.support.megatron_core.steps import gpt, small_config, step
from tests.support.other_library import wrapped

PATCHED = r"DotProductAttention\.forward is patched with other_library\.ulysses"


class TakesPacks(LocalAttention):
    """As TE's does. What it computes does not matter here."""

    def forward(self, query, *_, **__):
        return query.flatten(-2)


def _patch():
    return mock.patch.object(LocalAttention, "forward", wrapped(LocalAttention.forward))


def check_a_patched_stock_class_is_refused_on_each_route():
    with _patch(), raises(SwitchError, PATCHED):
        layer_spec(get_gpt_layer_local_spec())
    enable({})
    with _patch(), raises(SwitchError, PATCHED):
        gpt(small_config())
    model = gpt(small_config())
    with _patch(), raises(SwitchError, PATCHED):
        step(model)


def check_a_class_that_has_taken_the_stock_ones_name_is_refused():
    with mock.patch.object(dot_product_attention, "DotProductAttention", TakesPacks):
        enable({})
        with raises(SwitchError, "TakesPacks stands in for Megatron's class"):
            gpt(small_config(), _layer_with(TakesPacks))


def check_a_models_own_attention_takes_a_pack_but_no_mask():
    enable({})
    layers = [_layer_with(LocalAttention), _layer_with(TakesPacks)]
    model = gpt(small_config(num_layers=2), TransformerBlockSubmodules(layers))
    whole = {"tokens": torch.arange(16)[None]}
    batch, params = shard_packed_batch(whole, [0, 6, 16], 1, 0)
    model(batch["tokens"], None, None, packed_seq_params=params)
    batch, params = shard_masked_batch(whole, Mask.documents([0, 6, 16], chunk=4), 1, 0)
    with raises(SwitchError, "carries a Mask, but the model's TakesPacks was left alone"):
        model(batch["tokens"], None, None, packed_seq_params=params)
