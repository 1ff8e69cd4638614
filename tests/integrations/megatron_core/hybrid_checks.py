"""Models with recurrent layers take stock Megatron's step on each document alone.

Stock's layers run on the token-by-token stand-ins for their kernels.
"""

import dataclasses
import shutil
import tempfile
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import context_parallel, dist_checkpointing, parallel_state

from te_cp_attention import shard
from te_cp_attention.integrations.megatron import disable, enable, shard_packed_batch
from te_cp_attention.te import boundaries
from tests.integrations.megatron_core.layout_checks import (
    BOUND,
    RECOMPUTE,
    experts_without_te,
    multi_token_prediction_without_te,
)
from tests.support.megatron_core import hybrids, packs, token_by_token
from tests.support.megatron_core.hybrids import config_for, local_mixer, model_for
from tests.support.megatron_core.packs import PACKS, documents_of
from tests.support.megatron_core.steps import announcements, parameters

token_by_token.install()

EVEN = ([8, 40, 16], [56, 8])  # which zigzag can cut on four ranks
EXPERTS = {"num_moe_experts": 4, "moe_token_dispatcher_type": "allgather"}
EXPERTS["moe_router_load_balancing_type"] = "none"
GROUPED = {"linear_num_value_heads": 6, "linear_value_head_dim": 4}


def _by_us(documents, _):
    return packs.cut_by_us(documents)


def _as_in_pretrain_hybrid(documents, chunk):
    """A middle stage has only the offsets."""
    batch = packs.as_loaded(documents)
    if not (chunk.pre_process or chunk.post_process):
        batch = {key: x for key, x in batch.items() if "seqlen" in key}
    group = parallel_state.get_context_parallel_group()
    views = context_parallel.get_batches_on_this_cp_rank(
        batch, "zigzag", False, group, use_per_sequence_balancing=True
    )
    return views.get_batch(), views.get_packed_seq_params()


def _by_the_caller_in_zigzag(documents, _):
    batch = packs.as_loaded(documents)
    how = {"seq_dim": 1, "cu_seqlens_padded": batch["cu_seqlens_padded"][0]}
    for key in documents[0]:
        batch[key] = shard(batch[key], *packs.place(), **how)
    return batch, packs.params_of(batch)


def _errors(pattern, sizes, cut=_by_us, lengths=PACKS[:2], layout="balanced", own=None, **fields):
    """`sizes` has the fields that only the run under CP gets."""
    disable()
    expected = hybrids.on_each_document(
        pattern, config_for(pattern, **fields), lengths, **own or {}
    )
    enable({"layout": layout})
    chunks = model_for(pattern, config_for(pattern, **fields | sizes), **own or {})
    assert all(hybrids.served(chunks))
    found = hybrids.step(chunks, [documents_of(each) for each in lengths], cut)
    return packs.errors(found, expected)


def _assert_matches_stock(*arguments, **fields):
    errors = _errors(*arguments, **fields)
    assert all(error < BOUND for error in errors.values()), errors


def check_all_three_mixers_on_more_ranks_than_they_have_heads():
    with announcements() as lines:
        _assert_matches_stock("GKM*", {"cp": 4})
    report = "convolve and recur: 1 x GatedDeltaNet; 1 x KimiDeltaAttention; 1 x MambaMixer"
    assert dist.get_rank() != 0 or report in lines[1]


def check_the_comparison_sees_a_lost_state():
    """These models have no attention either, which the switch must take for a success."""
    for pattern in "GKM":
        with hybrids.losing_states():
            assert max(_errors(pattern, {"cp": 4}, lengths=[[29, 3]]).values()) > 1000 * BOUND


def check_a_gpt_with_gated_delta_layers_a_pipeline_and_recompute():
    _assert_matches_stock("gpt:G*", {"cp": 2, "pp": 2, **RECOMPUTE}, **GROUPED)


def check_a_gpt_with_kda_layers():
    _assert_matches_stock("gpt:K*", {"cp": 4})


def check_a_gpt_with_experts_and_multi_token_prediction():
    fields = EXPERTS | GROUPED | {"mtp_num_layers": 2, "mtp_loss_scaling_factor": 1.0}
    with multi_token_prediction_without_te(), experts_without_te():
        _assert_matches_stock("gpt:G*", {"cp": 2, "pp": 2, **RECOMPUTE}, **fields)


def check_a_hybrid_with_experts_and_multi_token_prediction():
    fields = EXPERTS | {"mtp_num_layers": 2, "mtp_loss_scaling_factor": 1.0}
    with multi_token_prediction_without_te(), experts_without_te():
        _assert_matches_stock("ME|*K/MG/MG", {"cp": 2, "pp": 2, **RECOMPUTE}, **fields)


def check_megatrons_slicer_and_interleaved_stages_that_have_only_offsets():
    for layout, lengths in ("balanced", PACKS[:2]), ("zigzag", EVEN):
        sizes = {"cp": 2, "pp": 2, "vpp": 2}
        _assert_matches_stock("G|M|K|*", sizes, _as_in_pretrain_hybrid, lengths, layout)


def check_tensor_and_sequence_parallelism():
    def cut(documents, _):
        whole, offsets = packs.joined(documents)
        return shard_packed_batch(whole, offsets, *packs.place(), multiple=2, layout="balanced")

    heads = {"linear_num_key_heads": 6, "linear_num_value_heads": 6, "mamba_num_groups": 2}
    heads |= {"mamba_num_heads": 6, "tensor_model_parallel_size": 2}
    for is_split in True, False:
        sizes = {"cp": 2, "sequence_parallel": is_split}
        _assert_matches_stock("GKM*", sizes, cut, PACKS[:1], **heads)


def check_selective_recompute_of_the_delta_rules():
    for module in "gdn", "gdn_norm_out":
        sizes = {"cp": 4, "recompute_granularity": "selective", "recompute_modules": [module]}
        _assert_matches_stock("GK", sizes, lengths=PACKS[:1])


def check_the_options_of_each_mixer():
    own = {kind: local_mixer(kind, conv_bias=True, use_qk_l2norm=False) for kind in "GK"}
    own["M"] = local_mixer("M", D_has_hdim=True, rmsnorm=False, d_conv=3)
    # The delta rule is unstable with long keys, so those that are not normalised must be narrow.
    narrow = {"linear_key_head_dim": 4, "linear_value_head_dim": 4, "linear_conv_kernel_dim": 2}
    for kind in own:
        _assert_matches_stock(kind, {"cp": 4}, lengths=PACKS[:1], own=own, **narrow)
    gates = {"kda_two_stage_gates": True, "kda_safe_gate": True, "kda_lower_bound": -0.1}
    _assert_matches_stock("K", {"cp": 4}, kda=gates)


def check_two_stage_execution_is_the_same():
    enable({"layout": "balanced"})
    (model,) = model_for("GM", config_for("GM", cp=4))
    delta, mamba = model.decoder.layers[0].self_attention, model.decoder.layers[1].mixer
    _, params = packs.cut_by_us(documents_of(PACKS[0]))
    x = torch.randn(packs.TOTAL // 4, 1, model.config.hidden_size)
    for mixer, given in (delta, (x, None)), (mamba, (x,)):
        first = mixer.forward_pre_attn_and_core_attn(*given, packed_seq_params=params)
        whole, _ = mixer(*given, packed_seq_params=params)
        assert torch.equal(mixer.forward_post_core_attn(first)[0], whole)


def check_packs_in_zigzag():
    def padded(documents, _):
        return packs.cut_by_us(documents, 96, "zigzag")

    _assert_matches_stock("GKM*", {"cp": 4}, padded, PACKS[:1], "zigzag")


def check_the_callers_own_zigzag_and_offsets_that_all_layers_read_once():
    """Offsets on the CPU stand for those on a GPU, of which alone a read is remembered."""
    with (
        mock.patch("te_cp_attention.host_values._is_remembered", lambda _: True),
        mock.patch.object(boundaries, "_to_host", wraps=boundaries._to_host) as read,
    ):
        _assert_matches_stock("GM*K", {"cp": 4}, _by_the_caller_in_zigzag, EVEN, "zigzag")
    assert read.call_count == len(EVEN)


def check_a_pack_that_megatron_cut_as_a_whole_row():
    def cut(documents, _):
        batch = packs.cut_dense(packs.as_loaded(documents), use_per_sequence_balancing=True)
        return batch, packs.params_of(batch)

    _assert_matches_stock("GM|K*", {"cp": 2, "pp": 2}, cut, layout="zigzag")


def check_dense_batches_of_two_rows():
    def cut(documents, _):
        rows = {key: torch.cat([each[key] for each in documents]) for key in documents[0]}
        return packs.cut_dense(rows), None

    _assert_matches_stock("GKM*", {"cp": 4}, cut, [[32, 32]], "zigzag")
    _assert_matches_stock("GKM*", {"cp": 4}, cut, [[28, 28]])


def check_the_contiguous_layout():
    def cut(documents, _):
        return packs.cut_by_megatron(documents)

    _assert_matches_stock("GKM*", {"cp": 4}, cut, layout="contiguous")


def check_a_group_for_one_microbatch():
    """Each rank takes the whole pack alone, so their sum is twice the step."""

    def alone(documents, _):
        batch = packs.as_loaded(documents)
        batch["loss_mask"] /= 2
        group = parallel_state.get_tensor_model_parallel_group()
        return batch, dataclasses.replace(packs.params_of(batch), local_cp_size=1, cp_group=group)

    _assert_matches_stock("GKM", {"cp": 2}, alone, layout="zigzag")


def _shared_folder():
    names = [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(names)
    return names[0]


def _state_of(model):
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    return model.sharded_state_dict(metadata={"dp_cp_group": group})


def check_checkpoints_cross_in_both_directions():
    def built(is_ours):
        disable()
        enable({"enabled": is_ours, "layout": "balanced"})
        sizes = {"cp": 2, "pp": 2} if is_ours else {}
        (model,) = model_for("GM|K*", config_for("GM|K*", **sizes))
        assert set(hybrids.served([model])) == {is_ours}
        return model

    for is_ours in True, False:
        folder = _shared_folder()
        dist_checkpointing.save(_state_of(built(is_ours)), folder)
        model = built(not is_ours)
        expected = {name: x.detach().clone() for name, x in parameters([model]).items()}
        for parameter in model.parameters():
            parameter.data.zero_()
        model.load_state_dict(dist_checkpointing.load(_state_of(model), folder, strict="raise_all"))
        assert all(torch.equal(x, expected[name]) for name, x in parameters([model]).items())
        dist.barrier()
        if dist.get_rank() == 0:
            shutil.rmtree(folder)
