"""Shard only the model inside a head, for a head or a wrapper that needs whole rows.

All that lies outside that seam runs on whole rows, on every rank, so it may shift labels, pool
tokens or compute any loss. Every rank gets that loss's whole gradient for the weights outside, and
its own tokens' share times the CP size for those inside. FSDP's average makes both the whole.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ....adapters.transformers import MARKERS, PER_MARKED_TOKEN, PER_TOKEN
from ..forwards import SEAM, apart, entering, knowing, running
from ..heads import has_stock_forward
from ..inputs import shape_of, tokens_of
from ..masks import CausalMask, bind_handed_masks, masks_in
from ..model import embedder_of, set_context_parallel_group
from ..objections import decoder_of, other_layers, refuse_on_shards
from ..pictures import beside_text
from .batches import own_arguments, sharded, with_flat_mask
from .cuts import Cut
from .gradients import GradientWatch
from .sharing import cannot_share
from .trees import TreeCut

_OF_THE_LOSS = "labels", "shift_labels", "logits_to_keep"
_OPTIONS = {"use_cache": False, "return_dict": True}


def inner_model_of(head: Any) -> Any:
    """The model that takes the head's tokens and pictures, and returns hidden states."""
    embedder = embedder_of(head)
    return decoder_of(head) if embedder is None or embedder is head else embedder


def _with_outer_markers(given: dict[str, Any]) -> dict[str, Any]:
    """The documents are the batch's, whether or not a head hands on what marks them."""
    found = {name: x for name, x in given.items() if x is not None}
    for outer in running():
        marked = {name: outer.given.get(name) for name in ("position_ids", *MARKERS)}
        found = {name: x for name, x in marked.items() if x is not None} | found
        mask = found.get("attention_mask")
        if outer.mask is not None and (mask is None or mask is outer.given["attention_mask"]):
            found["attention_mask"] = outer.mask
    return found


def on_shards(
    group: dist.ProcessGroup, layout: str | None, model: Any, given: dict[str, Any]
) -> tuple[Any, Cut]:
    """Call `inner_model_of` a head on this rank's shard of the rows that it was `given`."""
    batch = with_flat_mask(_with_outer_markers(given), model)
    if "labels" in batch and not has_stock_forward(model):
        refuse_on_shards(model, ["it takes labels, and holds no decoder to shard instead"])
    inputs = {name: x for name, x in batch.items() if name not in _OF_THE_LOSS}
    own, cut = sharded(inputs, model, group, layout)
    set_context_parallel_group(model, group)
    with apart(), knowing(cut.batch):
        return model(**own | _OPTIONS), cut


def on_tree(cut: TreeCut, decoder: Any, given: dict[str, Any]) -> tuple[Any, Cut]:
    """Call a decoder on this rank's shard of the tree that the trainer's rows make."""
    whole = {name: x for name, x in given.items() if x is not None and name not in _OF_THE_LOSS}
    masks, device = whole.pop("attention_mask", None), tokens_of(whole).device
    if reasons := _objections_to_tree(decoder, whole, masks_in(masks), cut):
        raise cannot_share(reasons)
    columns = torch.arange(cut.padding.size(1), device=device)[None]
    positions = whole.get("position_ids", columns if cut.positions is None else cut.positions)
    own = own_arguments(whole, positions, decoder, cut) | _OPTIONS
    if not any(isinstance(mask, CausalMask) for mask in masks_in(masks)):
        # Given no mask, transformers would take the jumps in the positions for documents.
        masks = torch.ones(shape_of(own), dtype=torch.long, device=device)
    own["attention_mask"], group = masks, cut.partition.group
    set_context_parallel_group(decoder, group)
    with apart(), entering(own, group) as forward:
        forward.has_known_keys = True
        bind_handed_masks(forward, cut.batch)
        # Past our own `__call__`, which would read documents from the positions.
        output = torch.nn.Module.__call__(decoder, **own)
    if reasons := other_layers(decoder, forward.tally, 0, sharded=True):
        raise cannot_share(reasons)
    return output, cut


def _objections_to_tree(
    decoder: Any, whole: dict[str, Any], masks: list[Any], cut: TreeCut
) -> list[str]:
    takes = inspect.signature(inspect.unwrap(decoder.forward)).parameters
    unknown = beside_text(whole).keys() - {*PER_TOKEN, *PER_MARKED_TOKEN}
    reasons = [
        f"its decoder takes {name}, which has no place in a tree"
        for name in takes
        if name in unknown
    ]
    if shape_of(whole) != cut.padding.shape:
        reasons.append("the model adds or drops tokens before its decoder")
    if any(isinstance(mask, Tensor) and mask.dim() != 2 for mask in masks):
        reasons.append("the model builds its attention mask as a tensor")
    return reasons


class Seam:
    """Takes the calls of `model` until `remove_seam`, and has `run` make them on shards.

    It returns whole results, or if `is_open` the shards, for a head that treats each token alone.
    """

    def __init__(
        self,
        model: Any,
        run: Callable[[Any, dict[str, Any]], tuple[Any, Cut]],
        watch: GradientWatch,
        is_open: bool,
    ) -> None:
        self.model, self.run, self.watch, self.is_open = model, run, watch, is_open
        self.cut: Cut | None = None  # of the latest call
        vars(model)[SEAM] = self

    @torch.compiler.disable
    def __call__(self, given: dict[str, Any]) -> Any:
        vars(self.model)[SEAM] = None
        try:
            with self.watch.on_shards():
                output, self.cut = self.run(self.model, given)
        finally:
            vars(self.model)[SEAM] = self
        for outer in running()[:1]:
            outer.tally.add()
        if not self.is_open:
            # Qwen2-Audio's head takes its mask back from the model.
            echoes = {name: given.get(name) for name in ("attention_mask",) if name in output}
            output = type(output)(**self.watch.whole_fields(output, self.cut, set(echoes)) | echoes)
        return output.to_tuple() if given.get("return_dict") is False else output


def remove_seam(model: Any) -> None:
    if vars(model).pop(SEAM, None) is not None:
        set_context_parallel_group(model, None)
