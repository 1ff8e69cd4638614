"""A recurrent layer that is not ours is left to Megatron in zigzag, and else refused by name."""

import dataclasses
import sys
import types
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import package_info
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.ssm import gated_delta_net as delta
from megatron.core.transformer import MegatronModule, TransformerConfig

from te_cp_attention import Mask, shard
from te_cp_attention.adapters import megatron as adapter
from te_cp_attention.integrations.megatron import (
    SwitchError,
    disable,
    enable,
    shard_masked_batch,
)
from tests.support.megatron_core import hybrids, packs, token_by_token
from tests.support.megatron_core.hybrids import config_for, local_mixer, model_for
from tests.support.megatron_core.layers import raises, use_layout
from tests.support.megatron_core.steps import announcements

token_by_token.install()

BALANCED = {"layout": "balanced"}
# Megatron's own trade of heads needs these to divide by the CP size.
HEADS = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
HEADS |= {"mamba_num_heads": 4, "mamba_num_groups": 2}


def _model(pattern, own=None, cp=2, **fields):
    (model,) = model_for(pattern, config_for(pattern, cp=cp, **HEADS | fields), **own or {})
    return model


def _of_class(kind, letter="G"):
    return {letter: dataclasses.replace(local_mixer(letter), module=kind)}


class OwnGate(delta.GatedDeltaNet):
    pass


def check_settings_that_ask_for_other_kernels():
    enable(BALANCED)
    for pattern, field, value in [
        ("G", "gdn_kernel_backend", "torch"),
        ("K", "deterministic_mode", True),
        ("M", "mamba_kernel_backend", "cudnn"),
        ("M", "cuda_graph_impl", "transformer_engine"),
        ("G", "linear_cp_layout", "contiguous"),
    ]:
        config = config_for(pattern, cp=2, **HEADS)
        setattr(config, field, value)  # Their validation asks for TE.
        with raises(SwitchError, f"layout is balanced.*assumes zigzag: .*{field}={value!r}"):
            model_for(pattern, config)


def check_an_fla_whose_kernels_would_give_way_to_plain_torch():
    enable(BALANCED)
    config, why = config_for("G", cp=2, **HEADS), mock.Mock(return_value="fla-core 0.5.1 cannot")
    with mock.patch.object(adapter.fla, "why_unavailable", why):
        on_a_gpu = types.SimpleNamespace(cuda=types.SimpleNamespace(is_available=lambda: True))
        machine = mock.patch.multiple(adapter, torch=on_a_gpu, find_spec=bool)
        with machine, raises(SwitchError, "fla-core 0.5.1"):
            model_for("G", config)


def check_boundaries_that_only_megatrons_mamba_would_read():
    enable({})
    mixer, x = _model("M").decoder.layers[0].mixer, torch.randn(32, 1, 32)
    offsets = torch.tensor([0, 24, 64], dtype=torch.int32)

    def mixed(*arguments, **keywords):
        return mixer(x, packed_seq_params=PackedSeqParams(*arguments, **keywords))[0]

    with raises(ValueError, "qkv_format=None"):
        mixed(None, offsets, offsets)
    with raises(ValueError, "seq_idx that Megatron did not derive"):
        mixed("thd", offsets, offsets, seq_idx=torch.zeros(1, 64).int())
    assert mixed("thd", offsets).equal(mixed("thd", offsets, offsets, total_tokens=64))


def check_heads_that_do_not_fit_are_named_as_given():
    enable(BALANCED)
    with raises(AssertionError, r"\(6\) must be a multiple of linear_num_key_heads \(4\)"):
        config_for("gpt:G", cp=4, linear_num_key_heads=4, linear_num_value_heads=6)


def check_other_mixers():
    enable(BALANCED)
    for kind in OwnGate, delta.GatedDeltaNet2:
        kernel = mock.patch.multiple(delta.gdn2, HAVE_FLA_GDN2=True, chunk_gdn2=print)
        with kernel, raises(SwitchError, f"has a {kind.__name__}.*only the GatedDeltaNet, "):
            _model("G", _of_class(kind))
    with raises(SwitchError, "experimental_attention_variant='gdn2'"):
        _model("gpt:G*", experimental_attention_variant="gdn2")
    with raises(SwitchError, "the model's mixer is a Identity"):
        _model("M", _of_class(torch.nn.Identity, "M"))


def check_a_mixer_that_another_library_has_patched():
    enable(BALANCED)
    patch = mock.patch.object(delta.GatedDeltaNet, "pre_gated_delta_rule", lambda *_: None)
    with patch, raises(SwitchError, "its pre_gated_delta_rule is patched with tests"):
        _model("G")


def check_a_stack_that_would_convert_its_rows():
    enable(BALANCED)
    with raises(SwitchError, "converts its rows to contiguous.*Make linear_cp_layout and"):
        _model("*-", linear_cp_layout="contiguous")


def check_in_zigzag_megatron_keeps_its_own_conversions():
    def cut(documents, _):
        return packs.cut_dense(dict(documents[0]), use_contiguous_cp=True), None

    expected = hybrids.on_each_document("M*", config_for("M*", **HEADS), [[32]])
    enable({})
    model = _model("M*", linear_cp_layout="contiguous")
    assert hybrids.served([model]) == [False]
    found = hybrids.step([model], [packs.documents_of([32])], cut)
    assert max(packs.errors(found, expected).values()) < 1e-4


def check_a_layer_type_of_the_models_own():
    class OwnLayer(MegatronModule):
        pass

    use_layout(cp=2)
    enable(BALANCED)
    config = config_for("-", cp=2)
    own = TransformerConfig.from_config(config)
    own.layer_type = OwnLayer
    with raises(SwitchError, "HybridModel, and the layers that its configs name by layer_type"):
        hybrids.HybridModel(config, hybrids.local_stack(), 64, 64, hybrid_layer_config_list=[own])


def check_another_release():
    with mock.patch.object(package_info, "MINOR", 22):
        enable(BALANCED)
        with raises(SwitchError, "has a HybridModel.*except in megatron-core 0.21"):
            _model("G*")


def check_a_model_that_was_built_before_the_switch():
    model = _model("M")
    enable(BALANCED)
    with raises(SwitchError, "nothing was swapped"):
        packs.call(model, *packs.cut_by_us(packs.documents_of([64])))
    _model("M")
    with raises(SwitchError, "has a MambaMixer.*built after the switch"):
        packs.call(model, *packs.cut_by_us(packs.documents_of([64])))


def check_a_model_that_outlives_the_switch():
    enable(BALANCED)
    model = _model("M")
    disable()
    with raises(SwitchError, "the switch is not on with it"):
        packs.call(model, *packs.cut_by_us(packs.documents_of([20, 44])))
    with raises(AssertionError, "linear_num_key_heads=3 must be a multiple"):
        config_for("gpt:G", cp=2)


def check_a_caller_that_slices_zigzag_itself():
    enable(BALANCED)
    model, batch = _model("M"), packs.as_loaded(packs.documents_of([8, 40, 16]))
    how = {"seq_dim": 1, "cu_seqlens_padded": batch["cu_seqlens_padded"][0]}
    for key in "tokens", "labels", "loss_mask", "position_ids":
        batch[key] = shard(batch[key], *packs.place(), **how)
    with raises(SwitchError, "slices zigzag itself"):
        packs.call(model, batch, packs.params_of(batch))


def check_in_zigzag_megatron_trades_the_heads_of_a_mixer_that_is_not_ours():
    own, lengths = _of_class(OwnGate), [[32]]
    expected = hybrids.on_each_document("G*", config_for("G*", **HEADS), lengths, **own)
    enable({})
    model = _model("G*", own)
    with announcements() as lines:
        batches = [packs.documents_of(lengths[0])]
        found = hybrids.step([model], batches, lambda x, _: (packs.cut_dense(dict(x[0])), None))
    assert max(packs.errors(found, expected).values()) < 1e-4
    assert dist.get_rank() != 0 or "left alone: 1 x OwnGate (only the " in lines[1]
    whole_row = packs.cut_dense(
        packs.as_loaded(packs.documents_of([21, 43])), use_per_sequence_balancing=True
    )
    with raises(SwitchError, "as a whole row.*has a OwnGate"):
        packs.call(model, whole_row, packs.params_of(whole_row))
    with raises(ValueError, "head count 3 must be positive and divisible"):
        _model(
            "gpt:G*", linear_num_key_heads=3, linear_num_value_heads=3, gdn_kernel_backend="torch"
        )


def check_masks_other_than_causal_documents():
    enable(BALANCED)
    whole, offsets = packs.joined(packs.documents_of([20, 44]))
    mask = Mask.documents(offsets, causal=False)
    for cp, kind, message in (2, ValueError, "causal"), (1, SwitchError, "MambaMixer was left"):
        model = _model("M", cp=cp)
        with raises(kind, message):
            packs.call(model, *shard_masked_batch(whole, mask, *packs.place(), layout="balanced"))
    plain = shard_masked_batch(whole, Mask.documents(offsets), 1, 0, layout="balanced")
    with raises(AssertionError, "packed sequences is not supported"):  # by Megatron's own path
        packs.call(model, *plain)
    model, tree = _model("M"), Mask.tree([20, 22, 22], [-1, 0, 0])
    with raises(SwitchError, "The batch has a tree"):
        packs.call(model, *shard_masked_batch(whole, tree, *packs.place(), layout="balanced"))


def check_generation_under_cp():
    enable({})
    layers, x = _model("KM").decoder.layers, torch.zeros(4, 1, 32)
    with raises(NotImplementedError, "KimiDeltaAttention got an inference context"):
        layers[0].self_attention(x, None, inference_context=object())
    with raises(NotImplementedError, "MambaMixer got an inference context"):
        layers[1].mixer(x, inference_context=object())


def check_megatron_finds_the_kernels_where_fla_0_6_has_them():
    names = "causal_conv1d", "l2norm", "rms_norm_gated", "chunk_gated_delta_rule", "chunk_kda"
    places = "modules.causal_conv1d", "modules.norm.l2norm", "modules.norm.fused_norm_gate"
    places += "ops.gated_delta_rule", "ops.kda"
    fla = {
        f"fla.{place}": types.SimpleNamespace(**{name: name})
        for name, place in zip(names, places, strict=True)
    }
    owners = delta, delta.common, delta.gdn, delta.gdn2, delta.kda
    before = [dict(vars(owner)) for owner in owners]
    try:
        delta.HAVE_FLA = delta.common.HAVE_FLA = False
        with mock.patch.dict(sys.modules, fla):
            adapter.find_moved_kernels()
        assert delta.common.HAVE_FLA and delta.gdn.causal_conv1d == "causal_conv1d"
        assert delta.kda.rms_norm_gated == "rms_norm_gated"
    finally:
        for owner, old in zip(owners, before, strict=True):
            vars(owner).update(old)
