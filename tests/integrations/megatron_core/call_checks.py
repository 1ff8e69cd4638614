"""CoreAttention computes what Megatron's config asks for, forward and backward."""

import itertools
import warnings
from types import SimpleNamespace

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import MLATransformerConfig, multi_latent_attention
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.spec_utils import build_module

from te_cp_attention import gather, shard
from te_cp_attention.integrations.megatron import CoreAttention, layer_spec, shard_packed_batch
from tests.support.megatron_core.layers import (
    BATCH,
    CAUSAL,
    HEAD_SIZE,
    HEADS,
    TOKENS,
    LocalAttention,
    assert_matches,
    by_formula,
    calling,
    causal_bias,
    close,
    draw,
    draw_qkv,
    groups,
    local,
    make_config,
    ours,
    raises,
    scores,
    use_tp2_cp2,
)


def check_each_layer_runs_its_own_window_and_cp_comm_type():
    types = ["p2p", "all_gather", "a2a", "a2a+p2p"]
    for skip, (number, kind) in itertools.product((2, [0, 1, 0, 1]), enumerate(types, 1)):
        window = {"window_size": (5, 0), "window_attn_skip_freq": skip}
        module = ours(4, number, {"settings": {"cp_comm_type": types}}, **window)
        assert module.cp_comm_type == kind
        assert_matches(calling(module), local(number, **window), draw_qkv(), 4)


def check_the_dense_causal_mask_is_accepted_quietly():
    mask = shard(causal_bias(TOKENS).isinf()[None, None], 4, dist.get_rank(), seq_dim=2)
    attend = calling(ours(), mask)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*attention_mask")
        assert_matches(attend, local(), draw_qkv(), 4)


def check_the_dense_causal_mask_changes_nothing_on_a_window_or_a_pack():
    mask = shard(causal_bias(TOKENS).isinf()[None, None], 4, dist.get_rank(), seq_dim=2)
    window = {"window_size": (5, 0)}
    assert_matches(calling(ours(**window), mask), local(**window), draw_qkv(), 4)
    params, reference = _pack()
    inputs = [x[:, 0] for x in draw_qkv(batch=1)]
    attend = calling(ours(), mask, packed_seq_params=params)
    assert_matches(attend, reference, inputs, 4, cu_seqlens_padded=params.cu_seqlens_q_padded)


def check_a_tokenizers_mask_beside_a_causal_type_may_pad_only_the_end():
    keep = (torch.arange(TOKENS) < torch.tensor([[TOKENS], [19]])).long()
    assert_matches(calling(ours(1), keep), local(), draw_qkv(), 1)
    with raises(ValueError, "attention_mask hides keys that real tokens see"):
        calling(ours(1), keep.flip(1))(*draw_qkv())


def check_a_tokenizers_mask_is_refused():
    keep = torch.ones(BATCH, TOKENS, dtype=torch.bool)
    with raises(ValueError, "like a tokenizer's mask"):
        calling(ours(1), keep, attn_mask_type=AttnMaskType.padding)(*draw_qkv())


def check_layer_scaling_cancels_out():
    fields = {"apply_query_key_layer_scaling": True, "attention_softmax_in_fp32": True}
    assert_matches(calling(ours(4, 3, **fields)), local(3, **fields), draw_qkv(), 4)


def check_softmax_scale():
    stock = local()
    module = ours(arguments={"softmax_scale": 2 * HEAD_SIZE**-0.5})
    assert_matches(calling(module), lambda q, k, v: stock(2 * q, k, v), draw_qkv(), 4)


def check_softcap():
    cap = {"attn_logit_softcapping": 1.5}
    assert_matches(calling(ours(**cap)), local(**cap), draw_qkv(), 4)


def check_off_by_one_sinks():
    sinks = {"softmax_type": "off-by-one"}
    assert_matches(calling(ours(**sinks)), local(**sinks), draw_qkv(), 4)


def check_shares_of_the_sink_gradient_sum_to_the_whole():
    module = ours(softmax_type="learnable")
    config = make_config(softmax_type="learnable")
    stock = LocalAttention(config, 1, CAUSAL, "self", pg_collection=groups(1))
    for each in (module, stock):
        each.softmax_offset.data.copy_(draw(HEADS))
    assert_matches(calling(module), calling(stock), draw_qkv(), 4)
    dist.all_reduce(module.softmax_offset.grad)
    close(module.softmax_offset.grad, stock.softmax_offset.grad)


def check_max_logit_is_a_detached_running_maximum():
    modules = [ours(qk_clip=True), ours(log_max_attention_logit=True)]
    for module in modules:
        assert module.current_max_attn_logits is None
        maxima = []
        for seed in (0, 10):
            q, k, v = draw_qkv(seed=seed)
            assert_matches(calling(module), local(), (q, k, v), 4)
            maxima.append((scores(q, k) + causal_bias(TOKENS)).amax((0, 2, 3)))
        assert not module.current_max_attn_logits.requires_grad
        dist.all_reduce(module.current_max_attn_logits, dist.ReduceOp.MAX)
        close(module.current_max_attn_logits, torch.maximum(*maxima))


def check_bias_is_added_after_scaling():
    bias = draw(1, HEADS, TOKENS, TOKENS, seed=5)
    attend = calling(ours(), attention_bias=shard(bias, 4, dist.get_rank(), seq_dim=2))
    bias = bias + causal_bias(TOKENS)
    assert_matches(attend, lambda *qkv: by_formula(*qkv, bias), draw_qkv(), 4)


def check_a_padding_mask_is_read():
    hidden = (torch.arange(TOKENS) >= torch.tensor([[TOKENS], [19]]))[:, None, None]
    bias = torch.zeros(hidden.shape).masked_fill(hidden, -torch.inf)
    real = ~hidden.view(BATCH, TOKENS).T[..., None]
    attend = calling(ours(), hidden, attn_mask_type=AttnMaskType.padding)
    assert_matches(attend, lambda *qkv: by_formula(*qkv, bias) * real, draw_qkv(), 4)


def check_a_padding_mask_with_a_row_per_query_is_read():
    hidden = (torch.arange(TOKENS) >= torch.tensor([[TOKENS], [19]]))[:, None, None]
    bias = torch.zeros(hidden.shape).masked_fill(hidden, -torch.inf)
    mask = hidden.expand(-1, -1, TOKENS // 4, -1)
    attend = calling(ours(), mask, attn_mask_type=AttnMaskType.padding)
    assert_matches(attend, lambda *qkv: by_formula(*qkv, bias), draw_qkv(), 4)


def check_a_sharded_pack_hides_its_padding_and_must_have_the_layers_layout():
    whole, module = {"tokens": torch.ones(1, 5)}, ours()
    batch, params = shard_packed_batch(whole, [0, 5], 4, dist.get_rank())
    q, k, _ = (x[:2, 0] for x in draw_qkv())
    real = batch["tokens"][0, :, None]
    out = module(q, k, real[..., None].expand_as(k), None, AttnMaskType.no_mask, None, params)
    close(out, real.expand_as(out))
    _, params = shard_packed_batch(whole, [0, 5], 4, dist.get_rank(), layout="contiguous")
    with raises(ValueError, "layout='contiguous', but this layer's is 'zigzag'"):
        module(q, k, k, None, CAUSAL, None, params)


def check_cross_attention_with_more_keys_than_queries():
    arguments = {"attention_type": "cross", "attn_mask_type": AttnMaskType.no_mask}
    module = ours(arguments=arguments, num_query_groups=HEADS)
    attend = calling(module, attn_mask_type=AttnMaskType.no_mask)
    assert_matches(attend, by_formula, draw_qkv(keys=48, kv_heads=HEADS), 4)


def check_a_decoding_step_sees_the_end_of_its_window():
    q, k, v = draw_qkv()
    attend = calling(ours(1, window_size=(5, 0)), attn_mask_type=AttnMaskType.no_mask)
    close(attend(q[-1:], k, v), by_formula(q[-1:], k[-6:], v[-6:]))


def _pack():
    """Documents of 5 and 21 tokens, stored in 8 and 24; and their attention, one by one."""
    real, padded = (torch.tensor(x, dtype=torch.int32) for x in ([0, 5, 26], [0, 8, 32]))

    def reference(q, k, v):
        out = q.new_zeros(TOKENS, HEADS * v.size(2))
        for rows in (slice(0, 5), slice(8, 29)):
            qkv = [x[rows, None] for x in (q, k, v)]
            out[rows] = by_formula(*qkv, causal_bias(len(qkv[0])))[:, 0]
        return out

    return PackedSeqParams("thd", real, real, padded, padded, 24, 24), reference


def check_packed_input_takes_the_value_width_from_the_tensor():
    params, reference = _pack()
    module = ours(arguments={"k_channels": HEAD_SIZE, "v_channels": 8})
    for v_size in (8, HEAD_SIZE):
        inputs = [x[:, 0] for x in draw_qkv(batch=1, v_size=v_size)]
        attend = calling(module, packed_seq_params=params)
        assert_matches(attend, reference, inputs, 4, cu_seqlens_padded=params.cu_seqlens_q_padded)


def check_the_contiguous_layout_survives_rebinding():
    module = ours(attention_cp_layout="contiguous")
    assert_matches(calling(module), local(), draw_qkv(), 4, layout="contiguous")
    module.set_context_parallel_group(groups(2).cp, None, None, "all_gather")
    params, reference = _pack()
    inputs = [x[:, 0] for x in draw_qkv(batch=1)]
    attend = calling(module, packed_seq_params=params)
    assert_matches(attend, reference, inputs, 2, layout="contiguous")


def check_a_microbatch_brings_its_own_group():
    for layer_size, size in [(4, 2), (1, 2), (4, 1)]:
        module = ours(layer_size)
        whole = torch.tensor([0, TOKENS], dtype=torch.int32)
        lengths = (whole, whole, whole, whole, TOKENS, TOKENS)
        params = PackedSeqParams("sbhd", *lengths, local_cp_size=size, cp_group=groups(size).cp)
        assert_matches(calling(module, packed_seq_params=params), local(), draw_qkv(), size)
        assert_matches(calling(module), local(), draw_qkv(), layer_size)
    # megatron-core 0.16.1 says "no CP" without a group.
    no_group = SimpleNamespace(qkv_format="sbhd", local_cp_size=1, cp_group=None)
    assert_matches(calling(ours(), packed_seq_params=no_group), local(), draw_qkv(), 1)
    no_group.local_cp_size = 2
    with raises(ValueError, "local_cp_size=2, but its cp_group is not set"):
        calling(ours(), packed_seq_params=no_group)(*draw_qkv())
    params = PackedSeqParams("sbhd", local_cp_size=2, cp_group=groups(2).cp)
    module = ours(arguments={"cp_comm_type": "a2a+p2p"})
    with raises(ValueError, "needs two groups"):
        calling(module, packed_seq_params=params)(*draw_qkv())


def check_an_encoder_without_cp_ignores_the_group_it_holds():
    module = ours(1, arguments={"pg_collection": groups(4)})
    assert_matches(calling(module), local(), draw_qkv(), 1)


def check_a_reassigned_group_takes_effect():
    module = ours(4)
    module.cp_group = groups(2).cp
    assert_matches(calling(module), local(), draw_qkv(), 2)


def check_dropout_draws_from_the_tracker_and_replays_under_recompute():
    use_tp2_cp2()
    config = make_config(
        tensor_model_parallel_size=2, context_parallel_size=2, attention_dropout=0.5
    )
    module = CoreAttention(config, 1, CAUSAL, "self")
    attend = calling(module, attn_mask_type=AttnMaskType.no_mask)

    def run(function):
        use_tp2_cp2()
        inputs = [x.chunk(2, 2)[0].clone().requires_grad_() for x in draw_qkv()]
        default_state = torch.get_rng_state()
        out = function(*inputs)
        out.square().sum().backward()
        assert torch.equal(torch.get_rng_state(), default_state)
        return [out.detach(), *(x.grad for x in inputs)]

    plain = run(attend)
    recomputed = run(lambda *inputs: tensor_parallel.checkpoint(attend, False, *inputs))
    close(recomputed, plain)
    # All four ranks had the same input, so only their dropout masks tell them apart.
    outputs = gather(plain[0][None], dist.group.WORLD, layout="contiguous")
    assert not any(torch.allclose(a, b) for a, b in itertools.combinations(outputs, 2))


def check_megatrons_mla_layer():
    # Without TE these names are None or mocks, and Megatron passes them to isinstance.
    for name in ("TELinear", "TEColumnParallelLinear", "QuantizedTensor"):
        if not isinstance(getattr(multi_latent_attention, name, None), type):
            setattr(multi_latent_attention, name, type(name, (), {}))
    sizes = {"q_lora_rank": None, "kv_lora_rank": 16, "qk_head_dim": 16, "qk_pos_emb_head_dim": 8}

    def build(cp_size):
        config = make_config(
            MLATransformerConfig,
            tensor_model_parallel_size=2,
            context_parallel_size=cp_size,
            num_query_groups=HEADS,
            v_head_dim=8,
            rope_type="rope",
            init_method_std=0.1,
            **sizes,
        )
        spec = layer_spec(get_gpt_layer_local_spec(multi_latent_attention=True))
        collection = groups(1)
        collection.tp = parallel_state.get_tensor_model_parallel_group()
        if cp_size > 1:
            collection.cp = parallel_state.get_context_parallel_group()
        torch.manual_seed(0)
        layer = build_module(
            spec.submodules.self_attention, config=config, layer_number=1, pg_collection=collection
        )
        assert isinstance(layer.core_attention, CoreAttention)
        return lambda hidden: layer(hidden, None)[0]

    hidden = draw(TOKENS, BATCH, HEADS * HEAD_SIZE)
    assert_matches(build(2), build(1), [hidden], 2, parallel_state.get_context_parallel_rank())
