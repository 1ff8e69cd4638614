"""A forward step that takes a pack the way Megatron-LM's `pretrain_gpt.py` does, for 0.21.

It knows nothing of te-cp-attention. Tests and benchmarks use it as a stand-in for that script under
`--dataloader-inter-document-masking`.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, utils
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

_ON_GPU = "tokens", "labels", "loss_mask", "position_ids", "cu_seqlens", "max_seqlen"


def offsets_as_loaded(lengths: Sequence[int]) -> dict[str, Tensor]:
    """Megatron's data set repeats the last total, so that all rows have as many entries."""
    totals = [0, *accumulate(lengths)]
    offsets = torch.full((1, totals[-1] + 1), totals[-1], dtype=torch.int32)
    offsets[0, : len(totals)] = torch.tensor(totals)
    return {"cu_seqlens": offsets, "max_seqlen": torch.tensor([max(lengths)], dtype=torch.int32)}


def _batch_of(data: Iterator[Any], model: Any, shape: tuple[int, int]) -> dict[str, Any]:
    """Only the first tensor-parallel rank reads, and the others get a broadcast."""
    tp, cp = parallel_state.get_tensor_model_parallel_group(), model.config.context_parallel_size
    batch: dict[str, Any] = {"cu_seqlens_padded": None, "attention_mask": None}
    if tp.rank() == 0:
        loaded = next(data)
        batch |= {key: loaded[key].cuda(non_blocking=True) for key in _ON_GPU}
    batch = utils.get_batch_on_this_tp_rank(
        batch,
        has_cu_seqlens=True,
        dynamic_cp=False,
        create_attention_mask_in_dataloader=False,
        broadcast_src_rank=dist.get_process_group_ranks(tp)[0],
        broadcast_group=tp,
        cp_size=cp,
        tp_rank=tp.rank(),
        micro_batch_size=shape[0],
        seq_length=shape[1],
        mtp_on_this_rank=model.mtp_process,
        pipeline_model_parallel_size=model.config.pipeline_model_parallel_size,
        is_pipeline_first_stage=model.pre_process,
        is_pipeline_last_stage=model.post_process,
    )
    batch = utils.flatten_batch_for_packed_sequences(batch)
    if not (model.pre_process or model.post_process or model.mtp_process):
        return batch
    group = parallel_state.get_context_parallel_group()
    return utils.get_batch_on_this_cp_rank(batch, False, group, use_per_sequence_balancing=True)


def forward_step(
    data: Iterator[Any], model: Any, *, shape: tuple[int, int]
) -> tuple[Tensor, Callable[..., Any]]:
    """`shape` is the rows of a microbatch, and the tokens of each."""
    batch = _batch_of(data, model, shape)
    offsets, longest = batch["cu_seqlens"][0], int(batch["max_seqlen"])
    params = PackedSeqParams("thd", offsets, offsets, None, None, longest, longest)

    def summed(losses: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        loss = (losses.float() * batch["loss_mask"]).sum()
        return loss, batch["loss_mask"].sum().int(), loss.detach().clone()

    targets = {key: batch[key] for key in ("labels", "loss_mask")}
    output = model(
        batch["tokens"], batch["position_ids"], None, packed_seq_params=params, **targets
    )
    return output, summed
