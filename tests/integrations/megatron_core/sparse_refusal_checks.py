"""Sparse attention that is not ours is left to Megatron in zigzag, and else refused by name."""

import copy
from unittest import mock

import torch
from megatron.core import package_info
from megatron.core.transformer import MegatronModule
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.experimental_attention_variant import csa, dsa, dsa_gqa
from megatron.core.transformer.multi_latent_attention import MLASelfAttention

from te_cp_attention import Mask, unshard
from te_cp_attention.integrations.megatron import (
    SwitchError,
    disable,
    enable,
    shard_masked_batch,
    shard_packed_batch,
    verify,
)
from te_cp_attention.mixers.kernels import sparse_cudnn
from tests.integrations.megatron_core.layout_checks import BOUND, RECOMPUTE
from tests.support.megatron_core import hybrids, packs, sparse, token_by_token
from tests.support.megatron_core.layers import raises, use_layout

token_by_token.install()

DOCUMENTS = packs.documents_of([24, 40])


class OwnAttention(dsa.DSAttention):
    pass


class OwnIndexer(dsa.DSAIndexer):
    pass


def _assert_named(build, reason):
    for layout, what in ("zigzag", "nothing was swapped"), ("balanced", "layout is balanced"):
        enable({"layout": layout})
        with raises(SwitchError, f"{what}.*{reason}"):
            build()
            verify()
        disable()


def _model(spec=None, pattern="D", **fields):
    config = sparse.config_for(pattern, cp=2)
    vars(config).update(fields)  # Their validation asks for a GPU.
    return hybrids.model_for(pattern, config, D=spec or hybrids.local_mixer("D"))


def check_settings_that_ask_for_other_kernels():
    _assert_named(lambda: _model(dsa_kernel_backend="tilelang"), "dsa_kernel_backend='tilelang'")
    _assert_named(lambda: _model(dsa_kernel_backend="cudnn"), "ours would run on plain torch")
    with mock.patch.object(sparse_cudnn, "_objections_of_device", lambda _: []):
        fields = {"dsa_kernel_backend": "cudnn", "params_dtype": torch.bfloat16}
        _assert_named(lambda: _model(**fields, dsa_indexer_use_sparse_loss=False), "chosen keys")
        enable({})
        assert sparse.served(_model(**fields)) == [True]
        disable()
    _assert_named(lambda: _model(cuda_graph_impl="transformer_engine"), "in a CUDA graph")


def check_other_classes():
    spec = hybrids.local_mixer("D")
    spec.submodules.core_attention.module = OwnAttention
    _assert_named(lambda: _model(spec), "a subclass of DSAttention")
    spec = hybrids.local_mixer("D")
    spec.module = MLASelfAttention
    _assert_named(lambda: _model(spec), "MLASelfAttention is no AbsorbedMLASelfAttention")
    with mock.patch.object(dsa.DSAttention, "forward", lambda *_, **__: None):
        _assert_named(_model, "DSAttention.forward is patched with tests")
    spec = hybrids.local_mixer("D")
    spec.submodules.core_attention.submodules.indexer.module = OwnIndexer
    enable({"layout": "balanced"})
    with raises(SwitchError, "indexer is a OwnIndexer, which may assume zigzag"):
        _model(spec)


def check_deepseek_v4_and_the_gqa_form():
    """They need TE, so empty instances of Megatron's classes stand in for them."""
    use_layout(cp=2)
    kinds = {csa.CompressedSparseAttention: "dsv4_hybrid", dsa_gqa.DSGQACoreAttention: "over GQA"}
    for kind, reason in kinds.items():

        def build(kind=kind):
            owner, layer = MegatronModule(sparse.config_for("D", cp=2)), kind.__new__(kind)
            torch.nn.Module.__init__(layer)
            owner.core_attention = layer

        _assert_named(build, reason)
    enable({"layout": "balanced"})
    with raises(SwitchError, "experimental_attention_variant='dsv4_hybrid'"):
        _model(experimental_attention_variant="dsv4_hybrid")


def check_another_release():
    with mock.patch.object(package_info, "MINOR", 20):
        _assert_named(lambda: _model(pattern="gpt:D"), "megatron-core 0.21")


def check_a_layer_that_is_left_alone_runs_beside_ours():
    """In zigzag, on Megatron's own CP. It takes no `Mask`."""
    expected = sparse.on_each_document("gpt:D*", [DOCUMENTS])
    enable({})
    chunks = _model(pattern="gpt:D*", dsa_kernel_backend="reference")
    assert sparse.served(chunks) == [False]
    found = sparse.step(chunks, [DOCUMENTS], lambda x, _: packs.cut_by_us(x, layout="zigzag"))
    assert max(packs.errors(found, expected).values()) < BOUND
    whole, offsets = packs.joined(DOCUMENTS)
    batch, params = shard_masked_batch(whole, Mask.documents(offsets), *packs.place())
    with raises(SwitchError, "DSAttention was left alone"):
        packs.call(chunks[0], batch, params)


def check_a_batch_that_was_cut_before_the_model_was_built():
    use_layout(cp=2)
    how = (*packs.joined(DOCUMENTS), *packs.place())
    early = shard_packed_batch(*how, layout="balanced")
    told = shard_packed_batch(*how, layout="balanced", top_k=6)
    (model,) = sparse.model_for("gpt:D", cp=2)
    with raises(SwitchError, "cut for top_k=None, and the model needs top_k=6"):
        packs.call(model, *early)
    assert packs.call(model, *copy.deepcopy(told)).equal(
        packs.call(model, *packs.cut_by_us(DOCUMENTS))
    )
    with raises(ValueError, "top_k"):
        shard_packed_batch(*how, layout="balanced", top_k=0)
    # The name would put this model's outputs in another order.
    with raises(ValueError, "top_k=6"):
        unshard([torch.arange(4)] * 2, cu_seqlens_padded=[0, 8], layout="balanced")


def check_a_mask_that_is_not_causal():
    (model,) = sparse.model_for("gpt:D", cp=2)
    model.decoder.layers[0].self_attention.attn_mask_type = AttnMaskType.padding
    with raises(ValueError, "attn_mask_type=AttnMaskType.padding"):
        packs.call(model, *packs.cut_by_us(DOCUMENTS))


def check_a_recompute_that_would_get_another_microbatchs_keys():
    """They travel on the parameters, so those may serve the next microbatch only after backward."""
    (model,) = sparse.model_for("gpt:DD", cp=2, dsa_indexer_topk_freq=2, **RECOMPUTE)
    microbatch = packs.cut_by_us(DOCUMENTS)
    for _ in range(2):
        packs.call(model, *microbatch).sum().backward()
    first, _ = (packs.call(model, *microbatch) for _ in range(2))
    with raises(RuntimeError, "another microbatch's keys"):
        first.sum().backward()
