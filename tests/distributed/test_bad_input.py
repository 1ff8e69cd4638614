"""Bad input raises on every rank, before any message, with the value and the fix."""

import pytest
import torch
import torch.distributed as dist

from te_cp_attention import DotProductAttention


def offsets(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


def packed(*values, **more):
    arguments = {"qkv_format": "thd", "attn_mask_type": "padding_causal"}
    return arguments | {"cu_seqlens_q": offsets(*values), "cu_seqlens_kv": offsets(*values), **more}


def padded(*values):
    return {"cu_seqlens_q_padded": offsets(*values), "cu_seqlens_kv_padded": offsets(*values)}


def hiding(*tokens):
    mask = torch.zeros(2, 1, 1, 16, dtype=torch.bool)
    mask[1, 0, 0, list(tokens)] = True
    return {"attn_mask_type": "padding", "attention_mask": mask}


def dense(tokens=8, heads=4, dim=8, dtype=torch.float32):
    return torch.zeros(tokens, 2, heads, dim, dtype=dtype)


POST = {"core_attention_bias_type": "post_scale_bias"}
ALIBI = {"core_attention_bias_type": "alibi"}
# Each is called on two ranks of 8 tokens: the arguments, then words that the error must have.
CALLS = {
    "odd length": ({"query_layer": dense(5)}, "5 tokens per rank", "multiple of 4", "Pad it to 12"),
    "odd document": (packed(0, 6, 16), "document 0 has 6 tokens", "multiple of 4", "pad_packed"),
    "seven tokens": (packed(0, 15), "15 tokens", "multiple of 4"),
    "unsorted": (packed(0, 12, 8, 16), "cu_seqlens_q is not sorted", "8, after 12"),
    "unsorted padded": (packed(0, 4, 8, **padded(0, 20, 16)), "cu_seqlens_q_padded is not sorted"),
    "not from zero": (packed(4, 16), "[4, 16]", "starts at 0"),
    "too short": (packed(0, 12), "ends at 12", "16 tokens"),
    "too long": (packed(0, 32), "ends at 32", "16 tokens"),
    "local": (packed(0, 4, 8), "[0, 4, 8]", "cu_seqlens are global"),
    "swapped": (packed(0, 8, 16, **padded(0, 5, 11)), "room for only 5", "swapped"),
    "padded count": (packed(0, 4, 8, **padded(0, 16)), "3 entries", "has 2"),
    "document count": (packed(0, 8, 16, cu_seqlens_kv=offsets(0, 16)), "2 documents", "has 1"),
    "float offsets": (
        packed(0, 16, cu_seqlens_q=offsets(0, 16, dtype=torch.float32)),
        "float32",
        "int32",
    ),
    "batched offsets": (packed(0, 16, cu_seqlens_q=offsets(0, 16)[None]), "(1, 2)", "1-D"),
    "too many documents": (
        packed(0, 16, cu_seqlens_q=torch.zeros(300_000, dtype=torch.int32)),
        "299999",
        "262144",
    ),
    "local max_seqlen": (packed(0, 16, max_seqlen_q=8), "max_seqlen_q=8", "global"),
    "denied gaps": (
        packed(0, 5, 9, **padded(0, 8, 16), pad_between_seqs=False),
        "pad_between_seqs=False",
    ),
    "thd without padding": (packed(0, 16, attn_mask_type="causal"), "'causal'", "padding_causal"),
    "thd without offsets": (packed(0, 16, cu_seqlens_kv=None), "cu_seqlens_kv", "not both"),
    "thd with a bias": (
        packed(0, 16, **POST, core_attention_bias=dense()),
        "no meaning for qkv_format='thd'",
    ),
    "documents in sbhd": (
        {"cu_seqlens_q": offsets(0, 4, 9, 16)},
        "[0, 4, 9, 16]",
        "qkv_format='thd'",
    ),
    "lengths with causal": ({"cu_seqlens_q": offsets(0, 16, 25)}, "[16, 9]", "padding mask type"),
    "no lengths": ({"attn_mask_type": "padding"}, "'padding'", "attention_mask", "cu_seqlens_q"),
    "a hole": (hiding(7), "middle of sequence 1", "arbitrary"),
    "two lengths": (hiding(15) | {"cu_seqlens_q": offsets(0, 16, 32)}, "[16, 16]", "[16, 15]"),
    "local mask": (
        hiding() | {"attention_mask": torch.zeros(2, 1, 1, 8).bool()},
        "[2, 1, 1, 16]",
        "2 CP ranks",
    ),
    "float mask": (hiding() | {"attention_mask": torch.zeros(2, 1, 1, 16)}, "float32", "bool"),
    "no arbitrary mask": ({"attn_mask_type": "arbitrary"}, "attention_mask=None", "bool tensor"),
    "mixed dtypes": (
        {"key_layer": dense(heads=2, dtype=torch.float16)},
        "query_layer torch.float32",
        "key_layer torch.float16",
        "autocast",
    ),
    "query heads": ({"query_layer": dense(heads=6)}, "6 heads", "are 4 and 2"),
    "repeated kv heads": (
        {"key_layer": dense(), "value_layer": dense()},
        "key_layer has 4",
        "repeat no heads",
    ),
    "head size": ({"value_layer": dense(heads=2, dim=4)}, "value_layer 4", "kv_channels=("),
    "wrong layout": ({"query_layer": dense()[0]}, "(2, 4, 8)", "[tokens, batch, heads, size]"),
    "too many tokens": (
        {"query_layer": dense(1).expand(1 << 24, -1, -1, -1)},
        "33554432 tokens",
        "16777216",
    ),
    "mask name": ({"attn_mask_type": "casual"}, "'casual'", "Did you mean 'causal'"),
    "format name": ({"qkv_format": "sbdh"}, "'sbdh'", "sbhd, bshd, thd"),
    "bias name": ({"core_attention_bias_type": "postscale_bias"}, "Did you mean 'post_scale_bias'"),
    "window": ({"window_size": 128}, "window_size=128", "pair"),
    "window ahead": ({"window_size": (-1, 3)}, "(-1, 3)", "causal"),
    "negative cap": ({"softcap": -1}, "softcap=-1", "0 for no cap"),
    "infinite cap": ({"softcap": torch.inf}, "softcap=inf"),
    "bias without type": ({"core_attention_bias": dense()}, "'no_bias'", "post_scale_bias"),
    "type without bias": (POST, "core_attention_bias is None"),
    "local bias keys": (
        POST | {"core_attention_bias": torch.zeros(1, 4, 8, 8)},
        "(1, 4, 8, 8)",
        "[2, 4, 8, 16]",
    ),
    "slopes without type": ({"alibi_slopes": torch.ones(4)}, "core_attention_bias_type='alibi'"),
    "slope count": (ALIBI | {"alibi_slopes": torch.ones(3)}, "(3,)", "[4]"),
    "learned slopes": (ALIBI | {"alibi_slopes": torch.ones(4, requires_grad=True)}, "Detach"),
    "both q and qkv": ({"qkv_layer": dense()}, "'qkv_layer'", "or qkv_layer"),
    "offsets in a list": (
        packed(0, 16, cu_seqlens_q=[0, 16]),
        "cu_seqlens_q=[0, 16]",
        "int32 tensor",
    ),
    "num_splits": ({"num_splits": 4}, "num_splits=4"),
    "policies": ({"thd_attention_policies": [{}]}, "thd_attention_policies"),
}


def error_of(place, device, name):
    q, k = (
        (dense(), dense(heads=2))
        if "qkv_format" not in CALLS[name][0]
        else (dense()[:, 0], dense(heads=2)[:, 0])
    )
    arguments = {"query_layer": q, "key_layer": k, "value_layer": k} | CALLS[name][0]
    if name != "too many tokens":
        arguments = {n: x.to(device) if torch.is_tensor(x) else x for n, x in arguments.items()}
    module = DotProductAttention(4, 8, 2, cp_group=place.group)
    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises((ValueError, TypeError, NotImplementedError)) as caught,
    ):
        patch.setattr(dist, "all_to_all_single", lambda *_, **__: pytest.fail("a message was sent"))
        module(**arguments)
    return str(caught.value)


@pytest.mark.parametrize("name", CALLS)
def test_a_bad_call_raises_alike_on_every_rank(ranks, target, name):
    first, second = ranks.run(2, error_of, target.device, name)
    assert first == second
    for words in CALLS[name][1:]:
        assert words in first


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"num_gqa_groups": 3}, "num_gqa_groups=3 must divide num_attention_heads=4"),
        ({"num_gqa_groups": 2, "tp_size": 4}, "tp_size=4 must divide num_gqa_groups=2"),
        ({"kv_channels": 0}, "kv_channels=0"),
        ({"attention_dropout": 1.0}, "attention_dropout=1.0"),
        ({"softmax_scale": 0.0}, "softmax_scale=0.0"),
        ({"softmax_scale": torch.nn.Parameter(torch.ones(()))}, "constant"),
        ({"link_gb_per_s": -1}, "link_gb_per_s=-1"),
        ({"backend": "cudnn"}, "backend='cudnn' is unknown. Use one of: auto, fused, flash, sdpa"),
        ({"cp_comm_type": "allgather"}, "Did you mean 'all_gather'"),
        ({"softmax_type": "off_by_one"}, "Did you mean 'off-by-one'"),
        ({"attention_type": "encoder"}, "attention_type='encoder'"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_bad_constructor_argument_raises(options, words):
    with pytest.raises(ValueError, match=words):
        DotProductAttention(**{"num_attention_heads": 4, "kv_channels": 8} | options)


def bad_groups(place):
    module, everyone = DotProductAttention(4, 8), [0, 1, 2, 3]
    module.set_context_parallel_group(place.pair, everyone, None, "a2a+p2p")
    for arguments, words in (
        ((place.group, everyone, None, "a2a+p2p"), r"needs cp_group=\[a2a_group, p2p_group\]"),
        ((place.pair, everyone, None, "p2p"), "list of 2 with cp_comm_type='p2p'"),
        ((place.pair[::-1], everyone, None, "a2a+p2p"), "the a2a group comes first"),
        ((place.group, everyone[::-1], None, "p2p"), r"cp_global_ranks=\[3, 2, 1, 0\]"),
        ((place.group, everyone, None, "p2p", "striped"), "load_balancing_strategy='striped'"),
    ):
        with pytest.raises(ValueError, match=words):
            module.set_context_parallel_group(*arguments)
    return module.cp_group is place.pair


def test_a_bad_group_raises_and_leaves_the_old_one(ranks):
    assert all(ranks.run(4, bad_groups))


def test_padded_offsets_on_one_side_only_are_refused():
    q, module = torch.zeros(16, 4, 8), DotProductAttention(4, 8)
    with pytest.raises(ValueError, match="Only one of cu_seqlens_q_padded"):
        module(q, q, q, **packed(0, 5, 9, cu_seqlens_q_padded=offsets(0, 8, 16)))


@pytest.mark.parametrize(
    ("mask_type", "given", "used"),
    [
        ("causal", (-1, -1), (-1, 0)),
        ("causal", (3, 5), (3, 0)),
        ("causal_bottom_right", (3, -1), (3, 0)),
    ],
)
def test_windows_are_reconciled_with_the_mask_as_in_transformer_engine(mask_type, given, used):
    module = DotProductAttention(4, 8, attn_mask_type=mask_type, window_size=given)
    assert module.window_size == used


def test_a_stored_window_survives_an_override_of_the_mask():
    q = torch.randn(8, 1, 4, 8)
    module, plain = DotProductAttention(4, 8, window_size=(2, 0)), DotProductAttention(4, 8)
    assert torch.equal(module(q, q, q, attn_mask_type="no_mask"), module(q, q, q))
    assert not torch.equal(plain(q, q, q, attn_mask_type="no_mask"), plain(q, q, q))
