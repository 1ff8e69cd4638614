"""`layer_spec` replaces exactly the stock attention, in a copy of any kind of spec."""

import copy
import functools
import importlib
import importlib.util
import logging
import pickle
import sys
from unittest import TestCase, mock

from megatron.core.extensions.transformer_engine import TEDotProductAttention
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.models.T5 import t5_spec
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import distributed as dist

from te_cp_attention.integrations.megatron import CoreAttention, layer_spec
from tests.support.megatron_core.layers import LocalAttention, make_config, raises, use_tp2_cp2


class ModelsOwnAttention(LocalAttention):
    pass


def _slot(layer, owner="self_attention"):
    return getattr(layer.submodules, owner).submodules.core_attention


def _layer_with(attention):
    layer = gpt_layer_specs.get_gpt_layer_local_spec()
    layer.submodules.self_attention.submodules.core_attention = attention
    return layer


def check_each_way_to_name_a_stock_class_is_swapped_in_a_copy():
    slots = [
        (LocalAttention, {}),
        (TEDotProductAttention, {}),
        (ModuleSpec(module=(LocalAttention.__module__, LocalAttention.__name__)), {}),
        (ModuleSpec(LocalAttention, {"attention_dropout": 0.3}), {"attention_dropout": 0.3}),
        (functools.partial(LocalAttention, attention_dropout=0.3), {"attention_dropout": 0.3}),
    ]
    for slot, params in slots:
        stock = _layer_with(slot)
        swapped = _slot(layer_spec(stock, {"backend": "sdpa"}))
        assert _slot(stock) is slot
        assert swapped.module is CoreAttention
        assert swapped.params.pop("settings").backend == "sdpa"
        assert swapped.params == params


def check_wrapping_again_replaces_the_settings():
    twice = layer_spec(layer_spec(_layer_with(LocalAttention)), {"backend": "fused"})
    assert _slot(twice).params["settings"].backend == "fused"


def check_a_builder_cannot_put_the_local_attention_back():
    wrapped = layer_spec(_layer_with(LocalAttention))
    for spec in copy.deepcopy(wrapped), pickle.loads(pickle.dumps(wrapped)), wrapped:
        submodules = spec.submodules.self_attention.submodules
        submodules.core_attention = LocalAttention
        assert _slot(spec).module is CoreAttention
        submodules.core_attention = ModelsOwnAttention
        assert _slot(spec) is ModelsOwnAttention


def check_a_disabled_block_or_an_empty_stage_changes_nothing():
    stock, empty = _layer_with(LocalAttention), TransformerBlockSubmodules(layer_specs=[])
    assert layer_spec(stock, {"enabled": False}) is stock
    assert _slot(stock) is LocalAttention
    assert layer_spec(empty) is empty


def check_a_subclass_is_kept_and_named():
    own = _layer_with(ModelsOwnAttention)
    with raises(ValueError, "nothing was swapped.*only ModelsOwnAttention"):
        layer_spec(own)
    with raises(ValueError, "nothing was swapped.*function.*no core_attention slot"):
        layer_spec(gpt_layer_specs.get_gpt_layer_local_spec)
    if dist.get_rank() == 0:
        with TestCase().assertLogs("te_cp_attention", logging.INFO) as logs:
            block = layer_spec(TransformerBlockSubmodules([own, _layer_with(LocalAttention)]))
        assert _slot(block.layer_specs[0]) is ModelsOwnAttention
        assert _slot(block.layer_specs[1]).module is CoreAttention
        assert "DotProductAttention in 1 slot" in logs.output[0]
        assert "ModelsOwnAttention" in logs.output[1]


def check_cross_attention_is_swapped():
    decoder = layer_spec(t5_spec.decoder_model_with_local_spec())
    assert _slot(decoder).module is _slot(decoder, "cross_attention").module is CoreAttention


def check_moe_and_mtp_blocks_are_swapped():
    use_tp2_cp2()
    config = make_config(num_moe_experts=2, moe_layer_freq=2, mtp_num_layers=1)
    block = gpt_layer_specs.get_gpt_decoder_block_spec(config, use_transformer_engine=False)
    assert [_slot(layer).module for layer in layer_spec(block).layer_specs] == [CoreAttention] * 4
    mtp = gpt_layer_specs.get_gpt_mtp_block_spec(config, block, use_transformer_engine=False)
    inner = vars(layer_spec(mtp).layer_specs[0].submodules)
    assert _slot(inner.get("mtp_model_layer") or inner["transformer_layer"]).module is CoreAttention
    assert [_slot(layer) for layer in block.layer_specs] == [LocalAttention] * 4


def check_a_hybrid_stack_is_swapped():
    if not importlib.util.find_spec("triton"):  # the state-space mixers import it unguarded
        for mixer in ("mamba_mixer", "gated_delta_product"):
            sys.modules.setdefault(f"megatron.core.ssm.{mixer}", mock.MagicMock())
    kind = "hybrid" if importlib.util.find_spec("megatron.core.models.hybrid") else "mamba"
    specs = importlib.import_module(f"megatron.core.models.{kind}.{kind}_layer_specs")
    stock = getattr(specs, f"{kind}_stack_spec")
    swapped = layer_spec(stock)
    assert _slot(swapped.submodules.attention_layer).module is CoreAttention
    assert _slot(stock.submodules.attention_layer) is TEDotProductAttention
    assert swapped.submodules.mamba_layer is stock.submodules.mamba_layer
