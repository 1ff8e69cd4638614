"""With `layout: balanced`, a GPT on packs takes stock Megatron's step on each document alone."""

import contextlib
import itertools
import pickle
import random
import sys
from unittest import SkipTest, mock

import torch
from megatron.core import __version__, parallel_state
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.transformer import (
    MLATransformerConfig,
    multi_latent_attention,
    multi_token_prediction,
)
from megatron.core.transformer.moe import moe_utils
from torch.nn.functional import pad

from te_cp_attention.integrations.megatron import disable, enable, shard_packed_batch
from tests.support.megatron_core import dealt, packs
from tests.support.megatron_core.layers import draw, raises, use_layout
from tests.support.megatron_core.packs import PACKS, config_for, documents_of, model_for
from tests.support.megatron_core.steps import all_ours

BOUND = 1e-4
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform"}
RECOMPUTE |= {"recompute_num_layers": 1}
EXPERTS = {"num_moe_experts": 4, "moe_token_dispatcher_type": "allgather", "num_layers": 2}
LATENT = {"config_class": MLATransformerConfig, "num_layers": 2, "num_query_groups": 4}
LATENT |= {"q_lora_rank": None, "kv_lora_rank": 16, "qk_head_dim": 16, "v_head_dim": 8}
LATENT |= {"qk_pos_emb_head_dim": 8}


def _by_us(documents, _):
    return packs.cut_by_us(documents)


def _by_megatron(documents, chunk):
    """As in pretrain_gpt.py, a middle stage has only the offsets, which go through no slicer."""
    if chunk.pre_process or chunk.post_process:
        return packs.cut_by_megatron(documents)
    return {}, packs.params_of(packs.as_loaded(documents))


def _step(config, cut=_by_us, lengths=PACKS, layout="balanced", **model):
    disable()
    enable({"layout": layout})
    chunks = model_for(config, **model)
    assert all_ours(*chunks)
    return packs.step(chunks, [documents_of(each) for each in lengths], cut)


def _assert_close(found, expected):
    errors = packs.errors(found, expected)
    assert all(error < BOUND for error in errors.values()), errors


def _assert_matches_stock(sizes, cut=_by_us, lengths=PACKS, positions="rope", **fields):
    expected = packs.on_each_document(config_for(**fields), lengths, positions=positions)
    found = _step(config_for(**sizes, **fields), cut, lengths, positions=positions)
    _assert_close(found, expected)


def check_a_rope_gpt_with_a_pipeline_and_recompute():
    _assert_matches_stock({"cp": 2, "pp": 2, **RECOMPUTE}, num_layers=2)


def check_megatron_cuts_each_document_in_zigzag_without_te():
    """As for `pretrain_gpt.py --sft`. The last document is followed by padding."""
    lengths = [[8, 40, 13]]
    expected = packs.on_each_document(config_for(num_layers=2), lengths)
    found = _step(config_for(cp=2, pp=2, num_layers=2), _by_megatron, lengths, "zigzag")
    _assert_close(found, expected)
    with raises(ValueError, "divisible|multiple"):
        packs.cut_by_megatron(documents_of([3, 61]))


def check_the_comparison_sees_wrong_positions():
    expected = packs.on_each_document(config_for(num_layers=1), PACKS[:1])
    with packs.wrong_positions():
        found = _step(config_for(cp=2, num_layers=1), lengths=PACKS[:1])
    assert max(packs.errors(found, expected).values()) > 1000 * BOUND


def check_megatrons_own_slicer_and_middle_stages_that_have_only_offsets():
    sizes = {"cp": 2, "pp": 2, "vpp": 2, "recompute_granularity": "selective"}
    _assert_matches_stock(sizes, _by_megatron, PACKS[:2])


def check_two_interleaved_ranks_with_batched_messages_are_right_or_refused():
    lengths = [*PACKS, [64]]
    expected = packs.on_each_document(config_for(), lengths)
    config = config_for(cp=2, pp=2, vpp=2)
    config.overlap_p2p_comm, config.batch_p2p_comm, config.batch_p2p_sync = False, True, False
    if __version__ < "0.20.1":
        with raises(ValueError, "batch_p2p_comm=True gives wrong gradients.*overlap_p2p_comm=True"):
            _step(config)
        config.batch_p2p_comm = False
    _assert_close(_step(config, lengths=lengths), expected)


def check_four_ranks_with_a_window_and_a_batch_from_a_loaders_worker():
    def pickled(documents, _):
        return pickle.loads(pickle.dumps(packs.cut_by_us(documents)))

    _assert_matches_stock({"cp": 4}, pickled, num_layers=1, window_size=(5, 0))


def check_learned_positions():
    _assert_matches_stock({"cp": 2}, positions="learned_absolute", num_layers=1)


def check_the_contiguous_layout_is_followed_too():
    expected = packs.on_each_document(config_for(num_layers=1), PACKS)
    found = _step(config_for(cp=4, num_layers=1), _by_megatron, layout="contiguous")
    _assert_close(found, expected)


def check_dense_batches_of_a_length_that_zigzag_could_not_cut():
    def cut(documents, _):
        return packs.cut_dense(dict(documents[0])), None

    with multi_token_prediction_without_te():
        _assert_matches_stock({"cp": 4}, cut, [[28], [32]], num_layers=1, mtp_num_layers=1)


def _without_the_ranks_ratio():
    """Megatron 0.18 to 0.20 weigh this loss by a ratio of each rank's own token counts.

    That differs between any two ways to cut a batch. 0.21 has a setting against it.
    """
    scaler = multi_token_prediction.MTPLossAutoScaler
    attach = scaler.apply

    def unweighted(hidden, loss):
        caller = sys._getframe(1).f_locals
        if "num_tokens_safe" in caller:
            loss = caller["mtp_loss_scale"] * caller["mtp_loss"]
        return attach(hidden, loss)

    return mock.patch.object(scaler, "apply", unweighted)


@contextlib.contextmanager
def multi_token_prediction_without_te():
    needs_te = {"is_inference_column_parallel_linear": lambda _: False}
    multi_token_prediction.MTPLossLoggingHelper.tracker.clear()  # The first model sizes it.
    with mock.patch.dict(vars(multi_token_prediction), needs_te), _without_the_ranks_ratio():
        yield
    multi_token_prediction.MTPLossLoggingHelper.tracker.clear()


def check_multi_token_prediction():
    fields = {"num_layers": 2, "mtp_num_layers": 2, "mtp_loss_scaling_factor": 1.0}
    # With any attention, 0.16 to 0.18 fail to recompute all of such a layer on packed input.
    recompute = {"recompute_granularity": "selective"} if __version__ < "0.19" else RECOMPUTE
    with multi_token_prediction_without_te():
        _assert_matches_stock({"cp": 2, "pp": 2, **recompute}, **fields)


def check_each_token_gets_its_successor_and_gradients_go_back():
    enable({"layout": "balanced"})
    use_layout(cp=4)
    group, generator = parallel_state.get_context_parallel_group(), random.Random(0)
    for _ in range(20):
        lengths = generator.choices([1, 2, 3, 7, 30, 90], k=generator.randint(1, 9))
        lengths[-1] += -sum(lengths) % 4
        whole = draw(1, sum(lengths), 3).requires_grad_()
        rolled = torch.cat([pad(x[:, 1:], (0, 0, 0, 1)) for x in whole.split(lengths, 1)], 1)
        upstream = draw(*whole.shape, seed=1)
        rolled.backward(upstream)
        tensors = {"x": whole.detach(), "rolled": rolled, "upstream": upstream, "grad": whole.grad}
        offsets = [0, *itertools.accumulate(lengths)]
        mine, params = shard_packed_batch(tensors, offsets, *packs.place(), layout="balanced")
        x = mine["x"].requires_grad_()
        found, total = multi_token_prediction.roll_tensor(x, -1, 1, group, params)
        found.backward(mine["upstream"])
        assert torch.equal(found, mine["rolled"]) and torch.equal(x.grad, mine["grad"]), lengths
        assert total == found.sum()


def experts_without_te():
    if logging := sys.modules.get("megatron.core.transformer.moe.moe_logging"):  # from 0.18
        logging.destroy_moe_metrics_tracker()  # The first model sizes it.
    return mock.patch.object(moe_utils, "te_general_gemm", None, create=True)  # unset without TE


def check_a_mixture_of_experts():
    with experts_without_te():
        _assert_matches_stock({"cp": 2, "pp": 2}, moe_router_load_balancing_type="none", **EXPERTS)


def check_the_experts_auxiliary_loss_is_as_in_zigzag():
    """It is no sum over documents, and 0.16 scales it by the CP size, so the reference has CP."""
    fields = EXPERTS | {"moe_router_load_balancing_type": "aux_loss", "moe_aux_loss_coeff": 1.0}
    unpadded = [[8, 40, 16], [12, 20, 4, 28]]

    def in_zigzag(documents, _):
        return packs.cut_by_us(documents, layout="zigzag")

    with experts_without_te():
        zigzag = _step(config_for(cp=2, **fields), in_zigzag, unpadded, "zigzag")
        found = _step(config_for(cp=2, **fields), _by_us, unpadded)
    _assert_close(found, packs.summed(zigzag, zigzag))


def allow_latent_attention_without_te():
    """These names are then None or mocks, and Megatron passes them to isinstance."""
    for name in ("TELinear", "TEColumnParallelLinear", "QuantizedTensor"):
        if not isinstance(getattr(multi_latent_attention, name, None), type):
            setattr(multi_latent_attention, name, type(name, (), {}))


def _latent_step_on_each_document(lengths=PACKS, **fields):
    """With our attention on one rank, since Megatron's local one takes no MLA."""
    allow_latent_attention_without_te()
    enable({})
    return packs.on_each_document(config_for(**LATENT, **fields), lengths)


def check_multi_latent_attention_with_yarn():
    expected = _latent_step_on_each_document(rope_type="yarn")
    _assert_close(_step(config_for(cp=2, pp=2, rope_type="yarn", **LATENT)), expected)


def check_fused_rope_gets_the_pack_as_one_dense_sequence():
    """TE's kernel needs a GPU, so Megatron's unfused one stands in for it."""

    def dense(t, freqs, interleaved):
        return rope_utils._apply_rotary_pos_emb_bshd(t, freqs, interleaved)

    expected = packs.on_each_document(config_for(num_layers=1), PACKS)
    config = config_for(cp=2, num_layers=1)
    config.apply_rope_fusion = True  # The constructor would look for TE.
    with mock.patch.object(rope_utils, "fused_apply_rotary_pos_emb", side_effect=dense) as kernel:
        _assert_close(_step(config), expected)
    assert kernel.call_count == 2 * len(PACKS)


def check_the_slicer_that_would_pad_each_document():
    try:
        from megatron.core import context_parallel
    except ImportError:
        raise SkipTest("this release has no get_batches_on_this_cp_rank") from None

    def cut(documents, _):
        batch = packs.as_loaded(documents)
        batch["loss_mask"][:, batch["cu_seqlens"][0, -1] :] = 1  # This slicer masks the padding.
        group = parallel_state.get_context_parallel_group()
        views = context_parallel.get_batches_on_this_cp_rank(
            batch, "zigzag", False, group, use_per_sequence_balancing=True
        )
        return views.batches_by_layout["zigzag"], views.packed_seq_params_by_layout["zigzag"]

    _assert_matches_stock({"cp": 2}, cut, num_layers=1)


def check_dealing_batches_that_our_helper_cut_in_the_iterator():
    expected = packs.on_each_document(config_for(num_layers=2), dealt.EVERY_PACK)
    enable({"layout": "balanced", "balance_microbatches": True})
    chunks = model_for(config_for(cp=2, num_layers=2))
    cut = [packs.cut_by_us(documents_of(lengths)) for lengths in dealt.own_packs()]
    with dealt.packs_trained_on(chunks[0]) as seen:
        found = packs.step(chunks, cut, lambda microbatch, _: microbatch)
    dealt.assert_traded(seen)
    _assert_close(dealt.over_replicas(found), expected)
