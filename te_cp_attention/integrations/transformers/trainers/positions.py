"""The positions that a model would count for itself, which it cannot do from a shard."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ....adapters.transformers import counts_from_its_padding_id
from ....adapters.transformers_sparse import counts_no_padding
from ..documents import counted_by_number
from ..markers import Documents, counted_by_markers
from ..model import embedder_of
from ..objections import decoder_of, mixers_of
from ..pictures import beside_text


def _counts_otherwise(decoder: Any, mask: Tensor | None) -> str | None:
    if counts_from_its_padding_id(decoder):
        return "counts its positions from its padding token"
    # OPT skips padding and GPT-2 counts it. With rotary positions it makes no difference,
    # and a hybrid has those or none.
    is_rotary = getattr(decoder.config, "rope_parameters", None) is not None
    if not is_rotary and not mixers_of(decoder) and mask is not None and not mask[:, 0].all():
        return "may or may not count the padding on the left"
    return None


def default_positions(
    head: Any, batch: Mapping[str, Any], documents: Documents, text: Tensor
) -> Tensor | None:
    """None beside pictures: the model then sees whole rows, and places the patches itself."""
    if cause := _counts_otherwise(decoder_of(head), batch.get("attention_mask")):
        raise ValueError(
            f"The batch has no position_ids, and {type(head).__name__} {cause}. For context "
            "parallelism or shared prefixes, have the collator return them."
        )
    if (
        counts := counted_by_markers(documents, (len(text), text.size(1)), text.device)
    ) is not None:
        return counts
    if counts_no_padding(decoder_of(head).config) and "attention_mask" in batch:
        return counted_by_number(batch["attention_mask"].long())
    if beside_text(dict(batch)) and embedder_of(head) is not None:
        return None
    return torch.arange(text.size(1), device=text.device)[None]
