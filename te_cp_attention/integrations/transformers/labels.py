"""Next-token targets, which must be made before sharding parts a token from its successor."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...arguments import integer, refusal, tensor
from .documents import counted
from .markers import documents_in, numbers_in


def _fits(x: Tensor, labels: Tensor) -> bool:
    """One row may stand for all."""
    rows = labels.shape[:-1]
    is_whole = x.shape[-1:] == labels.shape[-1:] and x.device == labels.device
    return is_whole and x.shape[:-1] in (rows, (), (1,), (1,) * len(rows))


def shift_labels(
    labels: Tensor,
    position_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    *,
    seq_idx: Tensor | None = None,
    cu_seq_lens_q: Tensor | Sequence[int] | None = None,
    ignore_index: int = -100,
) -> Tensor:
    """Each token's target, from whole `[batch, tokens]` tensors. Shard the result like the input.

    Padding and the last token of each row or packed document get `ignore_index`. The other
    arguments mark them as they do for the model.
    """
    wanted = "a [batch, tokens] tensor of token ids"
    is_empty = tensor("labels", labels, wanted).shape[-1:] in ((), (0,))
    if is_empty or labels.dtype == torch.bool or labels.is_complex():
        raise refusal("labels", labels, wanted)
    if isinstance(position_ids, Tensor) and (position_ids.dim(), labels.dim()) == (3, 2):
        position_ids = counted(position_ids)
    for name, x in ("position_ids", position_ids), ("attention_mask", attention_mask):
        if x is not None and not _fits(tensor(name, x, "a torch tensor, or None"), labels):
            like = f"{tuple(labels.shape)} on {labels.device}"
            raise refusal(name, x, f"a whole tensor like labels, {like}, and shard afterwards")
    held = torch.iinfo(torch.long if labels.is_floating_point() else labels.dtype)
    ignore_index = integer("ignore_index", ignore_index, held.min, held.max)
    targets = labels[..., 1:]
    if position_ids is not None:
        targets = targets.masked_fill(position_ids.diff() < 1, ignore_index)
    if attention_mask is not None:
        here, after = attention_mask[..., :-1], attention_mask[..., 1:]
        targets = targets.masked_fill((here == 0) | (here != after), ignore_index)
    if seq_idx is not None or cu_seq_lens_q is not None:
        shape = labels[..., 0].numel(), labels.size(-1)
        documents = documents_in({"seq_idx": seq_idx, "cu_seq_lens_q": cu_seq_lens_q}, [shape])
        ends = torch.from_numpy(numbers_in(documents, *shape)).diff().any(1)
        targets = targets.masked_fill(ends.view(targets.shape).to(labels.device), ignore_index)
    return torch.nn.functional.pad(targets, (0, 1), value=ignore_index)
