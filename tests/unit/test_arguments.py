"""Every public argument, with wrong types and values: it is named, never ignored or misread."""

import inspect
import random
import re

import numpy as np
import pytest
import torch

from te_cp_attention import (
    DotProductAttention,
    Layout,
    Mask,
    attend,
    gather,
    load_config,
    pad_packed,
    shard,
    unshard,
)
from te_cp_attention.config import Config
from te_cp_attention.integrations import megatron, transformer_engine, transformers

Q, TOKENS = torch.randn(8, 1, 2, 4), torch.arange(8)[None]
QKV = {"query_layer": Q, "key_layer": Q, "value_layer": Q}
MASK = Mask.documents([0, 8])
ALIBI = {"core_attention_bias_type": "alibi"}


def fresh(method):
    return lambda **arguments: method(DotProductAttention(2, 4), **arguments)


# Each function, and a call of it that works.
ENTRIES = {
    DotProductAttention: {"num_attention_heads": 2, "kv_channels": 4},
    DotProductAttention.forward: QKV,
    DotProductAttention.set_context_parallel_group: {"cp_group": None},
    DotProductAttention.set_tensor_parallel_group: {"tp_group": None},
    attend: {"q": Q[:, 0], "k": Q[:, 0], "v": Q[:, 0], "mask": MASK},
    Mask.documents: {"cu_seqlens": [0, 8]},
    Layout.zigzag: {"mask": MASK, "cp_size": 2},
    Layout.contiguous: {"mask": MASK, "cp_size": 2},
    Layout.balanced: {"mask": MASK, "cp_size": 2},
    Layout.zigzag(MASK, 2).indices: {"cp_rank": 0},
    shard: {"x": Q, "cp_size": 2, "cp_rank": 0},
    unshard: {"parts": [Q, Q]},
    gather: {"x": Q, "cp_group": None},
    pad_packed: {"x": TOKENS[0], "cu_seqlens": [0, 3, 8], "cp_size": 2},
    load_config: {"source": {"enabled": True}},
    Config: {},
    megatron.enable: {"config": {"enabled": False}},
    megatron.shard_packed_batch: {
        "batch": {"tokens": TOKENS},
        "cu_seqlens": [0, 3, 8],
        "cp_size": 2,
        "cp_rank": 0,
    },
    transformers.register: {"config": {"enabled": False}},
    transformers.set_context_parallel_group: {"model": None, "group": None},
    transformers.shift_labels: {"labels": TOKENS},
    transformer_engine.swap_attention: {
        "model": torch.nn.Linear(1, 1),
        "config": {"enabled": False},
    },
}
ARGUMENTS = [
    (function, name)
    for function in ENTRIES
    for name in inspect.signature(function).parameters
    if name != "self"
]
# Arguments for which one of the wrong values below is a right one.
ACCEPTS = {
    "name": lambda value: isinstance(value, str),
    "ignore_index": lambda value: isinstance(value, int),
    "value": lambda value: isinstance(value, int),
    "cp_global_ranks": lambda value: isinstance(value, list) and not value,
    "spans": lambda value: isinstance(value, list) and not value,  # a batch without pictures
}


def wrong_values(rng):
    """None of these means anything for any argument, but for `ACCEPTS`."""
    return [
        object(),
        rng.choice(["false", "no", "0.1", "a", "True", "8"]),
        rng.choice([[], [None], ["a", "b"], [[1], [2, 3]], (0.5, 0.5), [Q, "x", 3]]),
        rng.choice([{1: object()}, {"x"}, b"\x00\xff\x00"]),
        rng.choice([float("nan"), float("-inf"), -rng.random() * 1e30, 3j]),
        -rng.randrange(5, 1000),
        np.full((rng.randrange(2, 9), 3, 5), 0.5),
    ]


def call(function, **changes):
    arguments = ENTRIES[function] | changes
    if function is transformers.set_context_parallel_group and "model" not in changes:
        hf = pytest.importorskip("transformers")
        sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
        arguments["model"] = hf.LlamaModel(
            hf.LlamaConfig(vocab_size=8, intermediate_size=8, **sizes)
        )
    is_method = "self" in inspect.signature(function).parameters
    return (fresh(function) if is_method else function)(**arguments)


@pytest.mark.parametrize(
    ("function", "name"), ARGUMENTS, ids=lambda x: getattr(x, "__qualname__", x)
)
def test_a_wrong_value_is_refused_by_name(function, name):
    if function is megatron.shard_packed_batch:
        pytest.importorskip("megatron.core")
    call(function)
    rng, is_config = random.Random(name), name in ("source", "config")
    for value in [value for _ in range(6) for value in wrong_values(rng)]:
        if name in ACCEPTS and ACCEPTS[name](value):
            continue
        with pytest.raises((TypeError, ValueError, NotImplementedError)) as caught:
            call(function, **{name: value})
            pytest.fail(f"{name}={value!r} was accepted")
        message = str(caught.value)
        # A config's errors name its file or its key.
        assert is_config or re.search(rf"\b{name}\b", message), (value, message)
        assert "te_cp_attention" in str(caught.traceback[-1].path), (value, message)
        assert message.rstrip().endswith((".", "?")), (value, message)  # a sentence of ours


@pytest.mark.parametrize(
    ("function", "changes", "words"),
    [
        (DotProductAttention, {"softcap": True}, "softcap=True cannot be used. Pass a finite"),
        (DotProductAttention, {"deterministic": "false"}, "='false' cannot be used. Pass True or"),
        (DotProductAttention, {"follow_nvte": 2}, "follow_nvte=2"),
        (DotProductAttention, {"kv_channels": True}, "kv_channels=True"),
        (
            DotProductAttention.forward,
            {"query_layer": Q.numpy()},
            "ndarray (8, 1, 2, 4) of float32",
        ),
        (
            DotProductAttention.forward,
            ALIBI | {"alibi_slopes": torch.tensor([1, torch.nan])},
            "NaN",
        ),
        (DotProductAttention.forward, {"core_attention_bias": 0.5}, "core_attention_bias=0.5"),
        (
            shard,
            {"seq_dim": 5},
            "seq_dim=5 cannot be used. Pass an axis of the (8, 1, 2, 4) tensor",
        ),
        (shard, {"cp_rank": 2}, "from 0 to 1"),
    ],
)
def test_the_error_has_the_value_and_the_fix(function, changes, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        call(function, **changes)


@pytest.mark.parametrize(
    ("name", "plain", "others"),
    [
        ("return_max_logit", True, [1, np.True_, np.int32(1), torch.tensor(True)]),
        ("deterministic", False, [0, np.False_]),
        ("softcap", 0.0, [0, False, np.float32(0)]),
        ("softmax_scale", 0.25, [np.float32(0.25), torch.tensor(0.25), np.array(0.25)]),
        ("attention_dropout", 0.0, [0, np.float64(0)]),
        ("window_size", (3, 0), [[3, 0], (np.int64(3), np.int8(0))]),
        ("num_gqa_groups", 2, [np.int64(2)]),
    ],
)
def test_other_spellings_of_a_value_mean_the_same(name, plain, others):
    wanted = call(DotProductAttention, **{name: plain})
    for value in others:
        module = call(DotProductAttention, **{name: value})
        assert getattr(module, name) == getattr(wanted, name)
        torch.testing.assert_close(module(**QKV), wanted(**QKV), atol=0, rtol=0)


def test_the_helpers_take_numpys_integers():
    two, one, offsets = np.int64(2), np.int32(1), np.array([0, 4, 8], np.uint8)
    found = shard(TOKENS, two, one, seq_dim=-one, cu_seqlens_padded=offsets)
    assert found.tolist() == [[1, 2, 5, 6]]
