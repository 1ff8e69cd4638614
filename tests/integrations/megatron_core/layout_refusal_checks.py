"""What cannot follow `layout: balanced` is refused by name, on every rank."""

import copy
import sys
from unittest import SkipTest, mock

import torch
from megatron.core import __version__, parallel_state, utils
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.T5 import T5Model
from megatron.core.transformer import attention, multi_token_prediction

from te_cp_attention import shard
from te_cp_attention.integrations.megatron import (
    SwitchError,
    disable,
    enable,
    layer_spec,
    shard_packed_batch,
)
from tests.integrations.megatron_core.family_checks import hybrid
from tests.support.megatron_core import packs
from tests.support.megatron_core.layers import LocalAttention, ours, raises
from tests.support.megatron_core.steps import all_ours, announcements, gpt, slots, small_config
from tests.support.snippets import run_snippet

BALANCED = {"layout": "balanced"}
EVEN = [8, 40, 16]  # which zigzag can cut too, so that no shape gives a wrong layout away


def _model(**fields):
    enable(BALANCED)
    return gpt(small_config(cp=2, num_layers=1, **fields))


def _cut_in_zigzag_by_the_caller():
    batch = packs.as_loaded(packs.documents_of(EVEN))
    how = {"seq_dim": 1, "cu_seqlens_padded": batch["cu_seqlens_padded"][0]}
    for key in "tokens", "labels", "loss_mask", "position_ids":
        batch[key] = shard(batch[key], *packs.place(), **how)
    return batch, packs.params_of(batch)


def check_a_caller_that_slices_zigzag_itself():
    model = _model()
    with raises(SwitchError, "layout is balanced, but this batch was not cut by.*slices zigzag"):
        packs.call(model, *_cut_in_zigzag_by_the_caller())


def check_the_first_and_the_last_stage_each_refuse_it():
    enable(BALANCED)
    stage = gpt(small_config(cp=2, pp=2))
    with raises(SwitchError, "slices zigzag itself"):
        packs.call(stage, *_cut_in_zigzag_by_the_caller())


def check_tokens_must_be_those_that_were_cut_with_the_offsets():
    model, documents = _model(), packs.documents_of(EVEN)
    batch, params = packs.cut_by_us(documents)
    expected = packs.call(model, batch, params)
    copies = {key: x.clone() for key, x in batch.items()}
    assert torch.equal(packs.call(model, copies, params), expected)
    with raises(SwitchError, "input_ids are not the tokens that were cut"):
        packs.call(model, _cut_in_zigzag_by_the_caller()[0], params)
    with raises(SwitchError, r"cut with .*\[0, 20, 64\], and the model needs .*\[0, 8, 48, 64\]"):
        packs.call(model, packs.cut_by_us(packs.documents_of([20, 44]))[0], params)


def check_offsets_that_were_changed_after_the_cut():
    model = _model()
    batch, params = packs.cut_by_us(packs.documents_of(EVEN))
    params.cu_seqlens_q_padded[1] = 12
    with raises(SwitchError, r"the model needs .*\[0, 12, 48, 64\]"):
        packs.call(model, batch, params)


def check_a_pack_that_was_cut_for_another_layout_or_rank():
    model, documents = _model(), packs.documents_of(EVEN)
    with raises(SwitchError, "cut with layout='zigzag'.*needs layout='balanced'"):
        packs.call(model, *packs.cut_by_us(documents, layout="zigzag"))
    size, rank = packs.place()
    others = shard_packed_batch(*packs.joined(documents), size, 1 - rank, layout="balanced")
    with raises(SwitchError, f"cut with .* rank {1 - rank} of 2.*needs .* rank {rank} of 2"):
        packs.call(model, *others)


def check_a_balanced_pack_without_the_key():
    enable({})
    model = gpt(small_config(cp=2, num_layers=1))
    with raises(ValueError, "sharded with layout='balanced', but this layer's is 'zigzag'"):
        packs.call(model, *packs.cut_by_us(packs.documents_of(EVEN)))


def check_a_dense_batch_needs_megatrons_slicer_unless_zigzag_is_the_same():
    model = _model()
    model(torch.zeros(1, 16, dtype=torch.long), None, None)
    with raises(SwitchError, "slices zigzag itself"):
        model(torch.zeros(1, 15, dtype=torch.long), None, None)


def check_a_loss_that_is_not_per_token():
    with raises(SwitchError, "calculate_per_token_loss=False.*Set it to True"):
        _model(calculate_per_token_loss=False)
    gpt(small_config(calculate_per_token_loss=False))  # Without CP there is no layout.


def check_hybrids_need_the_release_whose_mixers_are_known():
    enable(BALANCED)
    if __version__.startswith("0.21"):
        assert all_ours(hybrid(small_config(cp=2), "*-*-"))
        return
    with raises(SwitchError, "the model has a (Mamba|Hybrid)Model.*state-space layers"):
        hybrid(small_config(cp=2), "*-*-")


def check_encoders():
    enable(BALANCED)
    config, spec = small_config(cp=2), get_gpt_layer_local_spec()
    with raises(SwitchError, "the model has a T5Model"):
        T5Model(config, config, spec, spec, 64, 64)


def check_megatrons_own_setting_must_not_disagree():
    enable(BALANCED)
    with raises(SwitchError, "layout is balanced, but attention_cp_layout='contiguous'"):
        ours(arguments={"settings": BALANCED}, attention_cp_layout="contiguous")


def check_features_that_assume_zigzag():
    enable(BALANCED)
    plain = small_config(cp=2, num_layers=1)
    features = {
        "hybrid_context_parallel": True,
        "dynamic_context_parallel": True,
        "sequence_packing_scheduler": "dp_balanced",
        "experimental_attention_variant": "dsv4_hybrid",
        "mtp_hsm": True,
        "mrope_section": [2, 1, 1],
    }
    plain.mtp_num_layers = 2  # which mtp_hsm needs
    known = [name for name in features if hasattr(plain, name)]
    assert len(known) >= 3
    for name in known:
        config = copy.copy(plain)
        setattr(config, name, features[name])  # Their validation asks for TE.
        with raises(SwitchError, f"layout is balanced, but {name}="):
            gpt(config)


def check_an_attention_class_of_the_models_own():
    class OwnAttention(attention.SelfAttention):
        pass

    class OwnCore(LocalAttention):
        def __init__(self, **_):
            torch.nn.Module.__init__(self)

    enable(BALANCED)
    config, outer, inner = small_config(cp=2), *(get_gpt_layer_local_spec() for _ in range(2))
    outer.submodules.self_attention.module = OwnAttention
    inner.submodules.self_attention.submodules.core_attention = OwnCore
    with raises(SwitchError, "self_attention is a OwnAttention"):
        gpt(config, outer)
    with raises(SwitchError, "core_attention is a OwnCore"):
        gpt(config, inner)


def check_routes_that_patch_nothing():
    with raises(SwitchError, "RoPE would still assume zigzag.*enable"):
        gpt(small_config(cp=2), layer_spec(get_gpt_layer_local_spec(), BALANCED))
    model = _model()
    disable()
    with raises(SwitchError, "the switch is not on with it"):
        packs.call(model, *packs.cut_by_us(packs.documents_of(EVEN)))


def check_a_layer_whose_own_settings_lack_the_key():
    spec = layer_spec(get_gpt_layer_local_spec())
    earlier = gpt(small_config(cp=2, num_layers=1), spec)
    enable(BALANCED)
    with raises(SwitchError, "settings of its own, under which its layout is zigzag"):
        gpt(small_config(cp=2), spec)
    with raises(SwitchError, "settings of its own, under which its layout is zigzag"):
        packs.call(earlier, *packs.cut_by_megatron(packs.documents_of(EVEN)))


def check_a_layer_that_was_bound_to_the_layout_by_hand():
    enable({})
    model = gpt(small_config(cp=2, num_layers=1))
    (slot,) = slots(model)
    slot.set_context_parallel_group(slot.cp_group, None, None, None, "balanced")
    with raises(SwitchError, "RoPE would still assume zigzag"):
        packs.call(model, *packs.cut_by_us(packs.documents_of(EVEN)))


def check_rebinding_keeps_the_layout():
    (slot,) = slots(_model())
    slot.set_context_parallel_group(slot.cp_group)
    assert slot.load_balancing_strategy == "balanced"
    with raises(ValueError, "load_balancing_strategy='dual_chunk_swap'.*layout is balanced"):
        slot.set_context_parallel_group(slot.cp_group, None, None, None, "dual_chunk_swap")


def check_going_round_the_patched_rope():
    _model()
    offsets, group = torch.tensor([0, 8]), parallel_state.get_context_parallel_group()
    with raises(SwitchError, "_apply_rotary_pos_emb_thd was called, which assumes zigzag"):
        rope_utils._apply_rotary_pos_emb_thd(
            torch.ones(4, 1, 8), offsets, torch.ones(8, 1, 1, 8), cp_group=group
        )


def check_samples_that_the_router_would_regroup():
    model = _model()
    batch, params = packs.cut_by_us(packs.documents_of(EVEN))
    if not hasattr(params, "tokens_per_sample"):
        raise SkipTest("this release does not regroup")
    params.tokens_per_sample = 16
    model.config.num_moe_experts, model.config.moe_router_load_balancing_type = 2, "seq_aux_loss"
    with raises(SwitchError, "seq_aux_loss would take each tokens_per_sample=16"):
        packs.call(model, batch, params)


def _patched_names():
    functions = utils.get_batch_on_this_cp_rank, attention.apply_rotary_pos_emb, GPTModel.forward
    return [*functions, multi_token_prediction.roll_tensor, LocalAttention.__init__]


def check_a_release_that_has_moved_something():
    def roll_tensor(tensor, shifts, dims, cp_group, packed_seq_params, novelty):
        raise AssertionError

    before = _patched_names()
    for change, message in [
        (mock.patch.object(multi_token_prediction, "roll_tensor", roll_tensor), "gained.*novelty"),
        (mock.patch.object(attention, "apply_rotary_pos_emb", print), "attention does not use"),
        (mock.patch.dict(sys.modules, {rope_utils.__name__: None}), "rope_utils.* is missing"),
    ]:
        with change, raises(SwitchError, f"{message}.*Use megatron-core 0.16 to 0.21"):
            enable(BALANCED)
        assert _patched_names() == before


def check_names_that_were_imported_earlier_follow_until_disable():
    before, script = _patched_names(), type(sys)("a_script")
    script.slicer = utils.get_batch_on_this_cp_rank
    with mock.patch.dict(sys.modules, a_script=script):
        enable(BALANCED)
        assert script.slicer is utils.get_batch_on_this_cp_rank
        assert not set(before) & set(_patched_names())
        disable()
    assert _patched_names() == before and script.slicer is before[0]


def check_the_manuals_example_runs_and_reports_its_layout():
    small_config(cp=2)
    whole, offsets = packs.joined(packs.documents_of(packs.PACKS[0]))
    size, rank = packs.place()
    given = {"whole": whole, "cu_seqlens": offsets, "cp_size": size, "cp_rank": rank}
    given |= {"seq_length": 62, "build_model": lambda: gpt(small_config(cp=2, num_layers=1))}
    with announcements() as lines:
        names = run_snippet("megatron-batches.md", "build_model()", **given)
    assert names["losses"].shape == (1, 31)
    assert torch.distributed.get_rank() != 0 or "layout=balanced" in lines[0]
