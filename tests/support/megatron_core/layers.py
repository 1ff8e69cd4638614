"""What the checks share. Imported only inside the ranks."""

import contextlib
import dataclasses
import functools
import re
from unittest import SkipTest

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.dot_product_attention import DotProductAttention as LocalAttention
from megatron.core.transformer.enums import AttnMaskType

from te_cp_attention import shard
from te_cp_attention.integrations.megatron import CoreAttention

TOKENS, BATCH, HEADS, KV_HEADS, HEAD_SIZE = 32, 2, 8, 4, 16
CAUSAL = AttnMaskType.causal


@contextlib.contextmanager
def raises(kind, pattern):
    """pytest.raises fails with a BaseException, which would end the rank."""
    try:
        yield
    except kind as error:
        assert re.search(pattern, str(error)), f"{error} does not match {pattern}"
    else:
        raise AssertionError(f"{kind.__name__} was not raised")


def make_config(config_class=TransformerConfig, **fields):
    absent = fields.keys() - {field.name for field in dataclasses.fields(config_class)}
    if absent:
        raise SkipTest(f"this release has no {min(absent)}")
    defaults = {
        "num_layers": 4,
        "hidden_size": HEADS * HEAD_SIZE,
        "num_attention_heads": HEADS,
        "num_query_groups": KV_HEADS,
        "attention_dropout": 0.0,
        "use_cpu_initialization": True,
    }
    return config_class(**defaults | fields)


def use_tp2_cp2():
    """Megatron's global groups: TP {0, 1} {2, 3}, and CP {0, 2} {1, 3}."""
    use_layout(tp=2, cp=2)


def _parallel_globals():
    return {name: value for name, value in vars(parallel_state).items() if name.isupper()}


_NO_LAYOUT = _parallel_globals()


def forget_layout():
    vars(parallel_state).update(_NO_LAYOUT)


@functools.cache
def _layout(tp, cp, pp, vpp):
    forget_layout()
    parallel_state.initialize_model_parallel(
        tp, pp, vpp, context_parallel_size=cp, create_gloo_process_groups=False
    )
    return _parallel_globals()


def use_layout(tp=1, cp=1, pp=1, vpp=None):
    """Forming groups takes longer than a check does, so each layout is formed once."""
    vars(parallel_state).update(_layout(tp, cp, pp, vpp))
    tensor_parallel.model_parallel_cuda_manual_seed(0)


@functools.cache
def _own_groups():
    alone, pairs = (dist.new_subgroups(size)[0] for size in (1, 2))
    return alone, pairs, dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])[0]


def groups(cp_size):
    """A collection without tensor parallelism."""
    from megatron.core.process_groups_config import ProcessGroupCollection  # from 0.15 on

    use_tp2_cp2()
    alone, pairs, across = _own_groups()
    cp = {1: alone, 2: pairs, 4: dist.group.WORLD}[cp_size]
    return ProcessGroupCollection(tp=alone, cp=cp, hcp=[pairs, across] if cp_size == 4 else None)


def ours(cp_size=4, layer_number=1, arguments=(), **fields):
    config = make_config(context_parallel_size=cp_size, **fields)
    defaults = {
        "attn_mask_type": CAUSAL,
        "attention_type": "self",
        "pg_collection": groups(cp_size),
    }
    return CoreAttention(config=config, layer_number=layer_number, **defaults | dict(arguments))


def local(layer_number=1, **fields):
    """Megatron's own attention on one rank, as a function of q, k and v."""
    module = LocalAttention(
        make_config(**fields), layer_number, CAUSAL, "self", pg_collection=groups(1)
    )
    return lambda q, k, v: module(q, k, v, None, attn_mask_type=CAUSAL)


def scores(q, k):
    k = k.repeat_interleave(q.size(2) // k.size(2), 2)
    return torch.einsum("qbhd,kbhd->bhqk", q, k) * q.size(3) ** -0.5


def causal_bias(tokens):
    return torch.full((tokens, tokens), -torch.inf).triu(1)


def by_formula(q, k, v, bias=0):
    """For what Megatron's own attention refuses."""
    v = v.repeat_interleave(q.size(2) // v.size(2), 2)
    return torch.einsum("bhqk,kbhd->qbhd", (scores(q, k) + bias).softmax(-1), v).flatten(2)


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def draw_qkv(batch=BATCH, keys=TOKENS, kv_heads=KV_HEADS, v_size=HEAD_SIZE, seed=0):
    return (
        draw(TOKENS, batch, HEADS, HEAD_SIZE, seed=seed),
        draw(keys, batch, kv_heads, HEAD_SIZE, seed=seed + 1),
        draw(keys, batch, kv_heads, v_size, seed=seed + 2),
    )


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


def assert_matches(attend, reference, inputs, cp_size, cp_rank=None, **sharding):
    """`attend` on this rank's tokens gives its share of `reference`'s output and gradients."""
    cp_rank = dist.get_rank() % cp_size if cp_rank is None else cp_rank

    def mine(x):
        return shard(x.detach(), cp_size, cp_rank, **sharding)

    whole = [x.clone().requires_grad_() for x in inputs]
    expected = reference(*whole)
    upstream = draw(*expected.shape, seed=9)
    expected.backward(upstream)
    parts = [mine(x).requires_grad_() for x in inputs]
    actual = attend(*parts)
    actual.backward(mine(upstream))
    close(actual, mine(expected))
    for part, x in zip(parts, whole, strict=True):
        close(part.grad, mine(x.grad))


def calling(module, mask=None, **arguments):
    """Call the module as Megatron's attention layer does."""
    arguments = {"attn_mask_type": CAUSAL, "packed_seq_params": None} | arguments
    return lambda q, k, v: module(q, k, v, mask, **arguments)
