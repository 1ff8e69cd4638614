"""Turn a trainer's whole batch into this rank's arguments for the model."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ....adapters.transformers import (
    LENGTH_BOUNDS,
    MARKERS,
    OF_TOWERS,
    PER_MARKED_TOKEN,
    PER_TOKEN,
    PER_TOKEN_OF_PICTURES,
)
from ....adapters.transformers_sparse import tokens_chosen
from ....arguments import optional_tensor, refusal
from ....runtime.fingerprints import RankMismatchError
from ..batches import pack_in
from ..caches import check_cache_position
from ..inputs import shape_of, tokens_of
from ..markers import Documents, documents_in
from ..packs import refuse_dropped_pack
from ..reading import whole_batch
from ..rows import Row
from ..squares import is_square, numbered_mask
from ..targets import (
    ignored_in,
    refuse_targets_in_padding,
    targets_of,
)
from .cuts import BatchCut, Cut, cut_of
from .positions import default_positions

_UNCUT = "logits_to_keep", "support_ids", "score_ids"


def summary_of(value: Any) -> str:
    if isinstance(value, Mapping):
        return str({name: summary_of(x) for name, x in value.items()})
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(summary_of, value))}]"
    if isinstance(value, np.ndarray):
        return summary_of(value.tolist())
    if not isinstance(value, Tensor):
        return repr(value) if isinstance(value, int | float | str | None) else type(value).__name__
    content: Any = value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
    return f"{tuple(value.shape)} with checksum {zlib.crc32(content):08x}"


def refuse_different_batches(batch: Mapping[str, Any], group: dist.ProcessGroup) -> None:
    """Goes first: after it, every rank raises the same errors and sends the same sizes."""
    summaries: list[Any] = [None] * group.size()
    dist.all_gather_object(
        summaries, {name: summary_of(x) for name, x in batch.items()}, group=group
    )
    first = summaries[0]
    for rank, other in enumerate(summaries):
        for name in first | other:
            if first.get(name) != other.get(name):
                raise RankMismatchError(
                    f"The CP ranks were given different batches: {name} is {first.get(name)} on "
                    f"CP rank 0, and {other.get(name)} on CP rank {rank}. Seed the data and the "
                    "collator alike on all ranks, with dataloader_num_workers=0 if they are random."
                )


def placeholders_in(config: Any) -> list[int]:
    """The tokens whose place a picture or a sound takes, and those around them."""
    return [
        x
        for each in (config, config.get_text_config(decoder=True))
        for name, x in vars(each).items()
        if name.startswith((*OF_TOWERS, "vision_")) and name.endswith(("token_id", "token_index"))
        if isinstance(x, int)
    ]


def _padding_token(config: Any) -> int:
    """Any token will do behind the mask, except a placeholder."""
    taken = placeholders_in(config)
    return next(token for token in range(len(taken) + 1) if token not in taken)


def _fillers(head: Any, batch: Mapping[str, Any]) -> dict[str, int]:
    """What is cut into shards, and its value in padding. All else, such as pixels, stays whole."""
    fillers = dict.fromkeys((*PER_TOKEN, "attention_mask"), 0)
    fillers |= dict.fromkeys(("labels", "shift_labels"), ignored_in(batch))
    return fillers | {"input_ids": _padding_token(head.config)}


def _check_shapes(batch: Mapping[str, Any], names: set[str], shape: tuple[int, int]) -> None:
    for name in sorted(names & batch.keys()):
        x = batch[name]
        has_features = name in ("inputs_embeds", "per_layer_inputs", "cross_attention_mask")
        if not isinstance(x, Tensor) or (x.shape[:2] if has_features else x.shape) != shape:
            raise refusal(name, x, f"a tensor of shape {shape}, like the input")
    positions = batch.get("position_ids")
    if positions is not None and not (
        2 <= positions.dim() <= 3 and positions.shape[-2:] in (shape, (1, shape[1]))
    ):
        raise refusal("position_ids", positions, f"a tensor of shape {shape}, after any axes")
    for name in _UNCUT:
        if name in batch:
            raise refusal(name, batch[name], "a batch without it, as its rows are laid out anew")


def _marked_documents(batch: dict[str, Any], shape: tuple[int, int]) -> Documents:
    masks = [batch["attention_mask"]] if "attention_mask" in batch else []
    return documents_in(batch, [shape], masks)


def _pack_of(documents: Documents, batch: dict[str, Any], shape: tuple[int, int]) -> Row:
    read = whole_batch(documents, batch.get("attention_mask"), shape, history=0)
    return pack_in(read.encoded, shape[0] * shape[1])


def _documents_of(head: Any, batch: dict[str, Any], text: Tensor) -> Documents:
    """With the positions that the model would count, if the batch has none."""
    documents = _marked_documents(batch, (len(text), text.size(1)))
    if documents.position_ids is not None:
        return documents
    return documents._replace(position_ids=default_positions(head, batch, documents, text))


def with_flat_mask(batch: Mapping[str, Any], head: Any) -> dict[str, Any]:
    """Its entries that are not None, and a 2-D attention mask in place of a 4-D one."""
    whole = {name: x for name, x in batch.items() if x is not None}
    text = whole.get("input_ids", whole.get("inputs_embeds"))
    if not isinstance(text, Tensor) or text.dim() < 2:
        raise refusal("input_ids", text, "a [batch, tokens] tensor from the collator")
    if is_square(whole.get("attention_mask")):
        whole["attention_mask"] = numbered_mask(head.config, whole, (len(text), text.size(1)))
    return whole


def pack_on_host(batch: Mapping[str, Any], head: Any) -> Row | None:
    """Before its turn. None if it cannot be read: its own call will then say why."""
    try:
        whole = with_flat_mask(batch, head)
        shape = shape_of(whole)
        return _pack_of(_marked_documents(whole, shape), whole, shape)
    except (ValueError, TypeError, IndexError, RuntimeError):
        return None


def read_batch(batch: dict[str, Any], head: Any) -> tuple[Row, Tensor | None]:
    """The documents of a batch from `with_flat_mask`, and its positions. It is checked too."""
    text = batch["input_ids"] if "input_ids" in batch else batch["inputs_embeds"]
    shape = len(text), text.size(1)
    optional_tensor("position_ids", batch.get("position_ids"))
    _check_shapes(batch, {*_fillers(head, batch), *PER_TOKEN_OF_PICTURES}, shape)
    refuse_targets_in_padding(batch)
    documents = _documents_of(head, batch, text)
    refuse_dropped_pack(documents, batch.get("attention_mask"), shape)
    check_cache_position(head, batch, 0, shape[1])
    return _pack_of(documents, batch, shape), documents.position_ids


def own_arguments(
    batch: Mapping[str, Any], positions: Tensor | None, head: Any, cut: Cut
) -> dict[str, Any]:
    """`batch`, with this rank's shard of all that it has for each token."""
    shape, fillers = cut.padding.shape, _fillers(head, batch)
    # The cut says all that the collator's markers did.
    dropped = "labels", "cache_position", *MARKERS, *LENGTH_BOUNDS
    whole = {name: x for name, x in batch.items() if name not in dropped}
    own = {name: cut.own(x, fillers[name]) if name in fillers else x for name, x in whole.items()}
    for name in PER_MARKED_TOKEN.keys() & whole.keys():
        marks = PER_MARKED_TOKEN[name]
        numbers = cut.own(whole[marks].flatten().cumsum(0).view(shape) - 1, 0)[own[marks]]
        own[name] = [x[numbers] for x in whole[name]]
    if positions is not None:
        axes = [cut.own(x.expand(shape), 0) for x in positions.reshape(-1, *positions.shape[-2:])]
        own["position_ids"] = torch.stack(axes) if positions.dim() == 3 else axes[0]
    return own


def sharded(
    batch: Mapping[str, Any], head: Any, group: dist.ProcessGroup, layout: str | None
) -> tuple[dict[str, Any], BatchCut]:
    """This rank's arguments for the model, with `shift_labels` in the place of `labels`.

    `batch` comes from `with_flat_mask`.
    """
    whole = dict(batch)
    (pack, positions), shape = read_batch(whole, head), shape_of(whole)
    cut = cut_of(pack, shape, group, layout, tokens_chosen(head.config))
    if (targets := targets_of(whole)) is not None:
        whole["shift_labels"] = targets
    if cut.added_tokens:
        device = tokens_of(whole).device
        whole.setdefault("attention_mask", torch.ones(shape, dtype=torch.long, device=device))
    own = own_arguments(whole, positions, head, cut)
    for name in PER_TOKEN_OF_PICTURES.keys() & whole.keys():
        own[name] = cut.padded(whole[name], PER_TOKEN_OF_PICTURES[name])
    return own, cut
