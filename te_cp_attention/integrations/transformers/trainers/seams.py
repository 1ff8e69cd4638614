"""Shard only the model inside a head, for a head or a wrapper whose code is not known.

All that lies outside that seam runs on whole rows, on every rank, so it may shift labels, pool
tokens or compute any loss. Every rank gets that loss's whole gradient for the weights outside, and
its own tokens' share times the CP size for those inside. FSDP's average makes both the whole.
"""

from typing import Any

import torch
import torch.distributed as dist

from ....adapters.transformers import MARKERS
from ..forwards import SEAM, apart, knowing, running
from ..heads import has_stock_forward
from ..model import embedder_of, set_context_parallel_group
from ..objections import decoder_of, refuse_on_shards
from .batches import sharded, with_flat_mask
from .gradients import GradientWatch

_OF_THE_LOSS = "labels", "shift_labels", "logits_to_keep"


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


class Seam:
    """Takes the calls of `inner_model_of(head)` until it is removed."""

    def __init__(
        self, head: Any, group: dist.ProcessGroup, layout: str | None, watch: GradientWatch
    ) -> None:
        self.model, self.group, self.layout = inner_model_of(head), group, layout
        self.watch, self.calls = watch, 0
        vars(self.model)[SEAM] = self

    def remove(self) -> None:
        del vars(self.model)[SEAM]
        set_context_parallel_group(self.model, None)

    @torch.compiler.disable
    def __call__(self, given: dict[str, Any]) -> Any:
        batch = with_flat_mask(_with_outer_markers(given), self.model)
        if "labels" in batch and not has_stock_forward(self.model):
            refuse_on_shards(self.model, ["it takes labels, and holds no decoder to shard instead"])
        inputs = {name: x for name, x in batch.items() if name not in _OF_THE_LOSS}
        own, cut = sharded(inputs, self.model, self.group, self.layout)
        set_context_parallel_group(self.model, self.group)
        vars(self.model)[SEAM] = None
        try:
            with apart(), knowing(cut.batch), self.watch.on_shards():
                output = self.model(**own | {"use_cache": False, "return_dict": True})
        finally:
            vars(self.model)[SEAM] = self
        self.calls += 1
        for outer in running()[:1]:
            outer.tally.add()
        # Qwen2-Audio's head takes its mask back from the model.
        echoes = {name: given.get(name) for name in ("attention_mask",) if name in output}
        whole = type(output)(**self.watch.whole_fields(output, cut, skipped=set(echoes)) | echoes)
        return whole.to_tuple() if given.get("return_dict") is False else whole
