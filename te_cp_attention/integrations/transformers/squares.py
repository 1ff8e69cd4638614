"""A 4-D attention mask that stands for causal documents, as a 2-D mask that numbers them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...adapters.transformers import TOKEN_TYPES, cache_in, shortest_reach
from .host import host_function, on_host
from .markers import documents_in, packed_lengths, unflattened
from .shards import check_shapes

_HIDDEN = -9984.0  # The oldest models hide a key with -10000, which is this in bf16.


def is_square(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.dim() == 4


def _refusal(mask: Tensor, cause: str) -> NotImplementedError:
    return NotImplementedError(
        f"attention_mask of shape {tuple(mask.shape)} cannot be used: {cause}. Pass a 2-D mask, "
        "with 0 for padding and a number from 1 for each document. For any other pattern, use "
        "attn_implementation='eager', without context parallelism."
    )


def numbered_mask(config: Any, given: Mapping[str, Any], shape: tuple[int, int]) -> Tensor:
    """`given` is a whole batch, whose input has `shape`.

    transformers hands a 4-D mask to every layer as it is, in place of the model's own windows and
    pictures' blocks. A 2-D one would bring those back, so it can stand in only if they are idle.
    """
    mask, (rows, tokens) = given["attention_mask"], shape
    if mask.size(0) not in (1, rows) or tuple(mask.shape[2:]) != (tokens, tokens):
        raise _refusal(mask, f"it is no square over each row of the {shape} input")
    if (cache := cache_in(given)) is not None and cache.get_seq_length():
        raise _refusal(mask, "it follows a cache")
    if mask.requires_grad or not (mask.is_floating_point() or mask.dtype == torch.bool):
        raise _refusal(mask, "it is neither boolean nor a constant to add to the scores")
    if types := [name for name in TOKEN_TYPES if given.get(name) is not None]:
        raise _refusal(mask, f"it would replace the mask that the model makes from {types[0]}")
    documents = documents_in(given, [shape])
    check_shapes(documents.position_ids, None, shape, 1)
    reach = shortest_reach(config.get_text_config(decoder=True))
    numbers = on_host(_numbers, rows * tokens, mask, rows, reach, *documents.flat())
    return numbers.view(shape).to(mask.device)


@host_function
def _numbers(mask: Tensor, rows: int, reach: int | None, *markers: Any) -> Tensor:
    """A key that is hidden from its own query is padding, whose query may see anything."""
    sees = mask if mask.dtype == torch.bool else mask == 0
    real = sees[:, 0].diagonal(dim1=1, dim2=2)
    numbers = (sees[:, 0].byte().argmax(2) + 1) * real  # one more than the first key that it sees
    wanted = (numbers[:, :, None] == numbers[:, None]).tril()[:, None]
    is_wrong = (sees != wanted).any(3).any(1) | (numbers.cummax(1).values != numbers)
    is_bias = mask.is_floating_point() and not (sees | (mask <= _HIDDEN)).all()
    if is_bias or (is_wrong & real).any() or not real.any():  # An inverted mask leaves no token.
        raise _refusal(mask, "it is more than causal documents and padding")
    numbers = numbers.expand(rows, -1).cpu()
    longest = max(int(row.bincount(minlength=2)[1:].max()) for row in numbers)
    if reach is not None and longest > reach:
        raise _refusal(mask, f"it would replace the model's window or chunk of {reach} tokens")
    shape, beside = (rows, mask.size(3)), unflattened(markers)._replace(masks=(numbers,))
    alone = unflattened([None, None, None, None, numbers])
    if len(packed_lengths(beside, numbers, shape)) > len(packed_lengths(alone, numbers, shape)):
        raise _refusal(mask, "it joins tokens that position_ids, seq_idx or cu_seq_lens_q part")
    return numbers.flatten()
