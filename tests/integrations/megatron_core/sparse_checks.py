"""Models with sparse attention take stock Megatron's step on each document alone.

Each comparison covers the loss, every gradient, the indexer's too, and the indexer's logged loss.
"""

import contextlib
import os
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.transformer.experimental_attention_variant import dsa
from megatron.core.transformer.identity_op import IdentityOp

from te_cp_attention import Mask, Partition
from te_cp_attention.dealing import AttentionWork
from te_cp_attention.integrations.megatron import (
    disable,
    enable,
    shard_masked_batch,
    shard_packed_batch,
)
from te_cp_attention.integrations.megatron.steps.work import work_of
from tests.integrations.megatron_core.layout_checks import (
    BOUND,
    RECOMPUTE,
    multi_token_prediction_without_te,
)
from tests.support.megatron_core import dealt, hybrids, packs, sparse, token_by_token
from tests.support.megatron_core.packs import PACKS, documents_of
from tests.support.megatron_core.steps import announcements

token_by_token.install()

FULL = ([3, 38, 1, 9, 2, 1, 10], [11, 6, 13, 7, 10, 5, 12])  # without padding
ROWS = [64], [64], [64]
SELECTIVE = {"recompute_granularity": "selective", "recompute_modules": ["core_attn"]}
SHARED = {"dsa_indexer_topk_freq": 2}
DENSE_LOSS = {"dsa_indexer_use_sparse_loss": False}
POOLED = {"dsa_indexer_kpool": 3, "dsa_indexer_loss_coeff": 0.0}


def _by_us(layout, total=packs.TOTAL, **options):
    def cut(documents, _):
        whole, offsets = packs.joined(documents)
        how = {"pad_to": total, "layout": layout, **options}
        return shard_packed_batch(whole, offsets, *packs.place(), **how)

    return cut


def _by_megatron(**options):
    def cut(documents, chunk):
        """A middle stage has only the offsets."""
        batch = packs.as_loaded(documents)
        if chunk.pre_process or chunk.post_process:
            batch = packs.cut_dense(batch, **options)
        return batch, packs.params_of(batch)

    return cut


def _dense(documents, _):
    """Each document is a row of the batch."""
    rows = {key: torch.cat([each[key] for each in documents]) for key in documents[0]}
    return packs.cut_dense(rows), None


def _microbatches(lengths):
    """Packs of equal lengths would otherwise have equal tokens."""
    found = [documents_of(each) for each in lengths]
    for turn, documents in enumerate(found):
        for document in documents:
            document["tokens"] = document["tokens"].roll(turn, 1)
    return found


def _errors(pattern, sizes, cut=None, lengths=PACKS[:2], layout="balanced", **fields):
    """`sizes` has the fields that only the run under the switch gets."""
    microbatches = _microbatches(lengths)
    expected = sparse.on_each_document(pattern, microbatches, **fields)
    chunks = sparse.model_for(pattern, layout, **fields | sizes)
    found = sparse.step(chunks, microbatches, cut or _by_us(layout))
    return packs.errors(found, expected)


def _assert_matches_stock(*arguments, **fields):
    errors = _errors(*arguments, **fields)
    assert all(error < BOUND for error in errors.values()), errors
    return errors


def check_the_balanced_layout_on_four_ranks():
    with announcements() as lines:
        errors = _assert_matches_stock("gpt:DD", {"cp": 4})
    assert sparse.LOGGED in errors
    assert "layer2.self_attention.core_attention.indexer.linear_wk.weight" in errors
    assert dist.get_rank() != 0 or "2 x DSAttention -> select_keys and attend_selected" in lines[0]


def check_the_comparison_sees_wrong_positions_and_a_missing_key():
    with packs.wrong_positions():
        assert max(_errors("gpt:D", {"cp": 4}).values()) > 1000 * BOUND
    assert max(_errors("gpt:D", {"cp": 4, "dsa_indexer_topk": 5}).values()) > 1000 * BOUND


def check_zigzag_with_the_dense_loss_and_yarn():
    fields = DENSE_LOSS | {"rope_type": "yarn", "mscale_all_dim": 1.0}
    _assert_matches_stock("gpt:D", {"cp": 4}, _by_us("zigzag", 112), layout="zigzag", **fields)


def check_shared_keys_with_a_pipeline_and_recompute():
    _assert_matches_stock("gpt:DDDD", {"cp": 2, "pp": 2, **RECOMPUTE}, **SHARED)


def check_shared_keys_of_dense_batches_that_a_pipeline_recomputes():
    for recompute in SELECTIVE, RECOMPUTE:
        _assert_matches_stock("gpt:DDDD", {"cp": 2, "pp": 2, **recompute}, _dense, ROWS, **SHARED)


def check_dense_batches_of_two_rows():
    for layout, length in ("zigzag", 32), ("balanced", 28):
        _assert_matches_stock("gpt:D", {"cp": 4}, _dense, [[length, length]], layout)


def check_without_cp():
    _assert_matches_stock("gpt:D", {}, _by_us("zigzag", 80), layout="zigzag")
    _assert_matches_stock("gpt:D", {}, _dense, [[19, 19]], **DENSE_LOSS)


def check_the_contiguous_layout():
    _assert_matches_stock("gpt:D", {"cp": 4}, _by_megatron(), FULL, "contiguous")


def check_megatrons_slicer_and_interleaved_stages_that_have_only_offsets():
    _assert_matches_stock("gpt:DDDD", {"cp": 2, "pp": 2, "vpp": 2}, _by_megatron(), FULL)


def check_a_pack_that_megatron_cuts_as_a_whole_row():
    cut = _by_megatron(use_per_sequence_balancing=True)
    _assert_matches_stock("gpt:D", {"cp": 4}, cut, FULL, "zigzag")


def check_rows_that_a_script_marks_as_padding():
    def cut(documents, chunk):
        batch, params = _by_megatron()(documents, chunk)
        offsets = params.cu_seqlens_q_padded
        part = Partition.of_rank(Mask.documents(offsets), *packs.place(), top_k=6)
        params.real_token_mask_q = part.indices < packs.joined(documents)[1][-1]
        return batch, params

    for fields in {}, DENSE_LOSS:
        _assert_matches_stock("gpt:D", {"cp": 4}, cut, [PACKS[2]], **fields)


def check_a_batch_that_carries_a_mask():
    def cut(documents, _):
        whole, offsets = packs.joined(documents)
        return shard_masked_batch(whole, Mask.documents(offsets), *packs.place(), layout="balanced")

    _assert_matches_stock("gpt:D", {"cp": 4}, cut, FULL)


def check_tensor_and_sequence_parallelism():
    fields = {"tensor_model_parallel_size": 2, "sequence_parallel": True}
    lengths = [[4, 38, 10, 6]]  # Stock's documents must divide by the TP size.
    for loss in {}, DENSE_LOSS:
        cut = _by_us("balanced", multiple=2)
        _assert_matches_stock("gpt:D", {"cp": 2}, cut, lengths, **fields | loss)


def check_dense_and_recurrent_layers_beside_sparse_ones():
    _assert_matches_stock("gpt:D*", {"cp": 4})
    _assert_matches_stock("GD", {"cp": 4})


def check_dealing_a_step_between_two_replicas():
    expected = sparse.on_each_document("gpt:D", map(documents_of, dealt.EVERY_PACK))
    del expected[sparse.LOGGED]
    enable({"layout": "balanced", "balance_microbatches": True})
    chunks = hybrids.model_for("gpt:D", sparse.config_for("gpt:D", cp=2))
    with dealt.packs_trained_on(chunks[0]) as seen:
        found = dealt.run(chunks, [dealt.loader(dealt.own_packs())])
    dealt.assert_traded(seen)
    errors = packs.errors(dealt.over_replicas(found), expected)
    assert all(error < BOUND for error in errors.values()), errors


def check_multi_token_prediction():
    fields = {"mtp_num_layers": 2, "mtp_loss_scaling_factor": 1.0}
    with multi_token_prediction_without_te():
        _assert_matches_stock("gpt:D", {"cp": 4}, **fields)
        _assert_matches_stock("gpt:DD", {"cp": 4, **RECOMPUTE}, **fields | SHARED)


def check_an_indexer_without_relu():
    for loss in {}, DENSE_LOSS:
        _assert_matches_stock("gpt:D", {"cp": 4}, dsa_indexer_scoring_relu=False, **loss)


def check_a_frozen_indexer_and_no_query_latent():
    spec = hybrids.local_mixer("D")
    spec.submodules.q_layernorm = spec.submodules.kv_layernorm = IdentityOp
    fields = {"dsa_indexer_loss_coeff": 0.0, "q_lora_rank": None, "qk_layernorm": False}
    _assert_matches_stock("D", {"cp": 4}, own={"D": spec}, **fields)


def check_pooled_keys():
    _assert_matches_stock("gpt:DD", {"cp": 4}, **POOLED | SHARED)
    others = {"dsa_indexer_kpool_always_select_tail": False, "qk_pos_emb_head_dim": 0}
    _assert_matches_stock("gpt:D", {"cp": 4}, _dense, [[32, 32]], "zigzag", **POOLED | others)


def _with_a_stand_in_for_hadamard():
    """For fast_hadamard_transform, which has to be compiled, and Megatron's demand for bf16."""

    def transform(x, scale):
        matrix = torch.ones(1, 1)
        while len(matrix) < x.size(-1):
            matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
        return x.float() @ matrix * scale

    stack = contextlib.ExitStack()
    stack.enter_context(mock.patch.object(dsa, "hadamard_transform", transform))
    stack.enter_context(mock.patch.object(dsa, "rotate_activation", lambda x: transform(x, 0.25)))
    return stack


def check_rotated_and_quantized_indexers():
    with _with_a_stand_in_for_hadamard():
        for fields in {}, POOLED, POOLED | {"dsa_indexer_kpool_use_quantization": True}:
            _assert_matches_stock("gpt:D", {"cp": 4}, dsa_indexer_rotate_activation=True, **fields)


def check_the_mean_loss_is_scaled_as_under_megatrons_own_cp():
    """That scale depends on the CP size, so stock runs at the same one."""
    fields = {"cp": 4, "calculate_per_token_loss": False}
    microbatches = _microbatches([[32, 32], [32, 32]])
    with mock.patch.dict(os.environ):
        stock = hybrids.model_for("gpt:D", sparse.config_for("gpt:D", **fields))
    expected = sparse.step(stock, microbatches, _dense)
    found = sparse.step(sparse.model_for("gpt:D", "zigzag", **fields), microbatches, _dense)
    errors = packs.errors(found, packs.summed(expected, expected))
    assert all(error < BOUND for error in errors.values()), errors


def check_the_mean_loss_leaves_out_padding():
    fields = {"calculate_per_token_loss": False}
    microbatches = _microbatches([[37]])
    expected = sparse.on_each_document("gpt:D", microbatches, **fields)
    chunks = sparse.model_for("gpt:D", "zigzag", cp=4, **fields)
    found = sparse.step(chunks, microbatches, _by_us("zigzag"))
    assert packs.errors(found, expected)[sparse.LOGGED] < BOUND


def check_the_layout_weighs_sparse_work():
    """A row attends to at most 256 keys, so the short documents count for more than they did."""
    lengths = [3000, 700, 500, *[300] * 8, *[8] * 199]
    whole = {"seen": torch.cat([torch.arange(n) + 1 for n in lengths])[None].clamp(max=256)}

    def busiest():
        how = whole, np.cumsum([0, *lengths]), 4
        shares = [shard_packed_batch(*how, n, layout="balanced")[0]["seen"] for n in range(4)]
        return 4 * max(x.sum() for x in shares) / whole["seen"].sum()

    sparse.model_for("gpt:D", cp=4, dsa_indexer_topk=256)
    assert busiest() < 1.1
    disable()
    assert busiest() > 1.2


def check_the_work_of_sparse_layers():
    def attention(**fields):
        return work_of(*sparse.model_for("gpt:DD", **SHARED | fields)).attention

    chosen, scores = AttentionWork(1, 4, 16, 12, most_keys=6), AttentionWork(1, 24, 4, 0)
    assert attention(dsa_indexer_loss_coeff=0.0) == (scores, chosen, chosen)
    for fields, keys in ({}, 6), (DENSE_LOSS, None):
        loss = AttentionWork(1, 4, 4, 0, keys), AttentionWork(1, 24, 12, 0, keys)
        assert attention(**fields) == (scores, *loss, chosen, chosen)
    # Two operations for each of 24 x 16 products, on the 55 pairs of 10 tokens.
    assert scores.flops(np.array([10.0])) == 2 * 24 * 16 * 55


def check_checkpoints_have_stocks_keys():
    with mock.patch.dict(os.environ):
        (stock,) = hybrids.model_for("gpt:DD", sparse.config_for("gpt:DD", cp=2, **SHARED))
    (model,) = sparse.model_for("gpt:DD", cp=2, **SHARED)
    assert list(model.state_dict()) == list(stock.state_dict())
    assert list(model.sharded_state_dict()) == list(stock.sharded_state_dict())
    assert repr(model) == repr(stock)
