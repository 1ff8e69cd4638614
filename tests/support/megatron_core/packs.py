"""A step on packs under CP, and the step of stock Megatron on each of their documents alone."""

import inspect
import itertools
import os
import zlib
from unittest import SkipTest, mock

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state, utils
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func

from te_cp_attention.integrations.megatron import shard_packed_batch
from te_cp_attention.integrations.megatron.layouts.cuts import Cut
from tests.support.megatron_core.layers import draw, make_config
from tests.support.megatron_core.steps import SMALL, VOCABULARY_SIZE, chunks_of, parameters

# One document that must be spread, many that need not be, single tokens, and two uneven totals.
PACKS = ([3, 37, 1, 9, 2, 1, 8], [11, 6, 13, 7, 10, 5, 12], [57, 2])
TOTAL = 64


def config_for(cp=1, pp=1, vpp=None, **fields):
    sizes = {"context_parallel_size": cp, "pipeline_model_parallel_size": pp}
    if vpp:
        sizes |= {"virtual_pipeline_model_parallel_size": vpp}
        sizes |= {"overlap_p2p_comm": True, "batch_p2p_comm": False}
    config = make_config(**SMALL | sizes | fields)
    # Otherwise 0.21 weighs multi-token prediction by a ratio of each microbatch's token counts.
    config.mtp_normalize_loss_by_main_tokens = True
    return config


def model_for(config, device="cpu", positions="rope"):
    """This rank's chunks, with weights that do not depend on the parallel layout.

    A GPU gets TransformerEngine's layers.
    """

    def build(pre_process, post_process, vp_stage=None):
        how = {"use_transformer_engine": device == "cuda", "vp_stage": vp_stage}
        block, mtp = gpt_layer_specs.get_gpt_decoder_block_spec(config, **how), None
        if config.mtp_num_layers and post_process:
            mtp = gpt_layer_specs.get_gpt_mtp_block_spec(config, block, **how)
        ends = {"pre_process": pre_process, "post_process": post_process, "vp_stage": vp_stage}
        ends |= {"position_embedding_type": positions, "mtp_block_spec": mtp}
        return GPTModel(config, block, VOCABULARY_SIZE, TOTAL, **ends)

    chunks = [chunk.to(device, config.params_dtype) for chunk in chunks_of(config, build)]
    for chunk in chunks:
        for name, parameter in parameters([chunk]).items():
            if parameter.dim() > 1:  # large enough for attention to be far from uniform
                values = draw(*parameter.shape, seed=zlib.crc32(name.encode()))
                parameter.data.copy_(values * config.hidden_size**-0.5)
    return chunks


def documents_of(lengths, device="cpu"):
    def document(seed, length):
        noise = draw(3, length + 1, seed=seed).to(device)
        text = (noise[:1].abs() * 999).long() % VOCABULARY_SIZE
        return {
            "tokens": text[:, :-1],
            "labels": text[:, 1:].contiguous(),
            "loss_mask": (noise[1:2, 1:] > -1).float(),
            "position_ids": torch.arange(length, device=device)[None],
        }

    return [document(sum(lengths) + n, length) for n, length in enumerate(lengths)]


def joined(documents):
    """The whole pack, and its offsets."""
    whole = {key: torch.cat([each[key] for each in documents], 1) for key in documents[0]}
    return whole, [0, *itertools.accumulate(each["tokens"].size(1) for each in documents)]


def place():
    group = parallel_state.get_context_parallel_group()
    return group.size(), group.rank()


def cut_by_us(documents, total=TOTAL, layout="balanced"):
    return shard_packed_batch(*joined(documents), *place(), pad_to=total, layout=layout)


def as_loaded(documents, total=TOTAL):
    """A pack as Megatron-LM's data loaders give it: filled up, with its offsets among the rest."""
    whole, real = joined(documents)
    batch = {key: torch.nn.functional.pad(x, (0, total - real[-1])) for key, x in whole.items()}
    lengths = {"cu_seqlens": [real], "cu_seqlens_padded": [[*real[:-1], total]]}
    lengths["max_seqlen"] = [max(each["tokens"].size(1) for each in documents)]
    device = whole["tokens"].device
    return batch | {key: torch.tensor(x, device=device).int() for key, x in lengths.items()}


def params_of(batch):
    offsets, longest = batch["cu_seqlens_padded"][0], int(batch["max_seqlen"])
    return PackedSeqParams("thd", offsets, offsets, offsets, offsets, longest, longest)


def cut_dense(batch, **options):
    """By Megatron's slicer, with the arguments that this release requires."""
    slicer = utils.get_batch_on_this_cp_rank
    known = inspect.signature(slicer).parameters
    if options.keys() - known.keys():
        raise SkipTest(f"this release's slicer has no {min(options)}")
    usual = {"dynamic_cp": False, "is_hybrid_cp": False}
    usual["cp_group"] = parallel_state.get_context_parallel_group()
    return slicer(batch, **{name: x for name, x in usual.items() if name in known}, **options)


def cut_by_megatron(documents, total=TOTAL):
    batch = as_loaded(documents, total)
    if hasattr(utils, "get_thd_batch_on_this_cp_rank"):  # 0.16 and 0.17
        lengths = [batch.pop(key)[0] for key in ("cu_seqlens", "cu_seqlens_padded")]
        return utils.get_thd_batch_on_this_cp_rank(batch, *lengths, batch.pop("max_seqlen"))
    batch = cut_dense(batch)
    return batch, params_of(batch)


def wrong_positions():
    """As a RoPE would see them that knows nothing of the layout."""
    in_order = property(lambda cut: np.arange(cut.tokens // cut.size) % cut.longest)
    return mock.patch.object(Cut, "positions", in_order)


def call(chunk, batch, params):
    """With what a script gives that pipeline stage, and no more."""
    reads_tokens = chunk.pre_process or chunk.mtp_process
    inputs = [batch[key] if reads_tokens else None for key in ("tokens", "position_ids")]
    targets = {key: batch[key] for key in ("labels", "loss_mask") if chunk.post_process}
    mask = batch.get("attention_mask") if chunk.pre_process or chunk.post_process else None
    return chunk(*inputs, mask, packed_seq_params=params, **targets)


def step(chunks, microbatches, cut, total=TOTAL):
    """This rank's share of the loss and of each gradient, on the CPU.

    `cut(microbatch, chunk)` gives that chunk's batch and its PackedSeqParams.
    """

    def forward(remaining, chunk):
        batch, params = cut(next(remaining), chunk)

        def reduced(losses):
            loss = (losses.float() * batch["loss_mask"]).sum()
            return loss, batch["loss_mask"].sum().int(), loss.detach().clone()

        return call(chunk, batch, params), reduced

    losses = get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=[iter(microbatches) for _ in chunks],
        model=chunks,
        num_microbatches=len(microbatches),
        seq_length=total,
        micro_batch_size=1,
        forward_only=False,
    )
    return outcome(chunks, losses)


def outcome(chunks, losses):
    found = {"loss": sum(losses, torch.zeros(())).cpu()}
    for chunk in chunks:
        for name, parameter in parameters([chunk]).items():
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            found[name] = found.get(name, 0) + gradient.float().cpu()
    return found


def on_each_document(config, packs, device="cpu", positions="rope"):
    """Every rank works out all of it."""
    documents = [each for lengths in packs for each in documents_of(lengths, device)]
    with mock.patch.dict(os.environ):  # A model sets NVTE_* for the whole process.
        chunks = model_for(config, device, positions)
        return step(chunks, documents, lambda document, _: (document, None))


def summed(found, like, device="cpu"):
    """Over the CP and pipeline ranks, of which each has only some of the names in `like`."""
    assert found.keys() <= like.keys()
    flat = torch.cat([found.get(name, 0 * x).flatten() for name, x in like.items()]).to(device)
    dist.all_reduce(flat, group=parallel_state.get_context_parallel_group())
    if parallel_state.get_pipeline_model_parallel_world_size() > 1:
        dist.all_reduce(flat, group=parallel_state.get_pipeline_model_parallel_group())
    parts = flat.cpu().split([x.numel() for x in like.values()])
    return {name: part.view_as(like[name]) for name, part in zip(like, parts, strict=True)}


def errors(found, expected, device="cpu"):
    """Relative, for the loss and for each gradient."""
    totals = summed(found, expected, device)
    return {name: float((totals[name] - x).norm() / x.norm()) for name, x in expected.items()}
