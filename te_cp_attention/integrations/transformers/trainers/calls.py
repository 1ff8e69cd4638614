"""A model that takes a whole batch and returns whole results, and runs on shards in between.

Every rank of the group then computes the same loss, and a gather's backward sums over the ranks.
So each rank's gradient is its share times the CP size, which FSDP's average makes the whole.
"""

from contextlib import ExitStack
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ....layout import CONTIGUOUS
from ....sharding import gather
from ..forwards import knowing, noting_losses
from ..heads import is_known, wrappers_around
from ..keys import refuse_unread
from ..losses import check_changes, wants_routers
from ..markers import plain_padding
from ..model import set_context_parallel_group
from ..targets import ignored_in
from . import routers
from .batches import refuse_different_batches, sharded, with_flat_mask
from .gradients import GradientWatch
from .seams import Seam, inner_model_of
from .swap import head_of


class WholeBatchModel:
    """Call `release` after the backward, in which checkpointed layers still need the group."""

    def __init__(
        self, model: Any, group: dist.ProcessGroup, layout: str | None, wants_logits: bool
    ) -> None:
        """`wants_logits` says whether they are read beside a loss. Without one they always are."""
        self._model, self._head, self._group = model, head_of(model), group
        self._layout, self._wants_logits = layout, wants_logits
        self._unsharded: list[Any] = []
        self._seam: Seam | None = None
        self.gradient_watch = GradientWatch(group)
        set_context_parallel_group(self._head, None)
        self._is_bare = not wrappers_around(self._head, model)
        self._is_known = is_known(self._head, model)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_model"), name)

    def _remove_seam(self) -> None:
        if self._seam is not None:
            self._seam.remove()
        self._seam = None

    def release(self) -> None:
        self._remove_seam()
        set_context_parallel_group(self._head, None)
        while self._unsharded:
            self._unsharded.pop().reshard()

    def _unshard_projection(self) -> None:
        """TRL 1.20's fused head reads the projection's weight and never calls its module.

        If it finds that weight sharded, it gathers it in a way that skips FSDP's average, and each
        rank would keep the gradient of its own tokens.
        """
        from torch.distributed.fsdp import FSDPModule

        for module in self._head.get_output_embeddings().modules():
            if isinstance(module, FSDPModule):
                module.unshard()
                self._unsharded.append(module)

    def __call__(self, **batch: Any) -> Any:
        refuse_different_batches(batch, self._group)
        head, is_fused = self._head, batch.get("fused_lm_head", False)
        if is_fused:
            self._unshard_projection()
        if self._is_bare:
            refuse_unread(head, batch)
        self._remove_seam()
        # TRL's fused head takes the place of the model's own, and a decoder has no inside.
        is_replaced = self._is_bare and (is_fused or inner_model_of(head) is head)
        if self._is_known or is_replaced:
            return self._with_head_on_shards(with_flat_mask(batch, head), is_fused)
        return self._with_whole_head(batch)

    def _with_whole_head(self, batch: dict[str, Any]) -> Any:
        set_context_parallel_group(self._head, None)
        self._seam = seam = Seam(self._head, self._group, self._layout, self.gradient_watch)
        output = self._model(**batch)
        if not seam.calls:
            raise NotImplementedError(
                f"{type(self._model).__name__} never called its {type(seam.model).__name__}, so "
                "nothing ran on shards. Call that model, and not its forward or its parts."
            )
        return output

    def _with_head_on_shards(self, batch: dict[str, Any], is_fused: bool) -> Any:
        head = self._head
        own, cut = sharded(batch, head, self._group, self._layout)
        # transformers' heads make a loss only for `labels`, and TRL's fused head always.
        has_loss = batch.get("labels") is not None or (is_fused and "shift_labels" in own)
        if not has_loss:
            own.pop("shift_labels", None)
        elif "num_items_in_batch" not in own:
            own["num_items_in_batch"] = self._sum((own["shift_labels"] != ignored_in(own)).sum())
        if has_loss and not is_fused:  # TRL's fused head needs none, and returns no loss of ours.
            own["labels"] = own["shift_labels"]
        set_context_parallel_group(head, self._group)
        has_routers = wants_routers(head, batch)
        with ExitStack() as stack, noting_losses() as noted, self.gradient_watch.on_shards():
            stack.enter_context(knowing(cut.batch))
            if has_routers:
                deferred = stack.enter_context(routers.deferred_router_loss(head))
            output = self._model(**own | {"use_cache": False})
            check_changes(head, noted, output)  # PEFT's wrapper may have hooks too.
        if not isinstance(output, dict):
            raise NotImplementedError(
                f"{type(head).__name__} returned a {type(output).__name__}, in which shards cannot "
                "be told from the rest. Set return_dict=True in its config."
            )
        skipped = {"loss"} | ({"logits"} if has_loss and not self._wants_logits else set())
        fields = self.gradient_watch.whole_fields(output, cut, skipped)
        if has_loss:
            fields["loss"] = self._sum(output["loss"])
        if has_routers and (call := routers.only_call(head, deferred, output)):
            mask = batch.get("attention_mask")
            padding = None if mask is None else plain_padding(mask)
            fields["aux_loss"] = routers.router_loss(call, cut, padding)
            if is_fused:  # TRL makes its own loss, from `aux_loss` and `log_probs`.
                del fields["loss"]
            elif has_loss:
                fields["loss"] = fields["loss"] + routers.router_weight(head) * fields["aux_loss"]
        return type(output)(**fields)

    def _sum(self, share: Tensor) -> Tensor:
        return gather(share[None], self._group, layout=CONTIGUOUS).sum()
