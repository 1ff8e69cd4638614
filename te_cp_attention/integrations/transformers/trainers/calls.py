"""A model that takes a whole batch and returns whole results, and runs on shards in between.

Every rank of the group then computes the same loss, and a gather's backward sums over the ranks.
So each rank's gradient is its share times the CP size, which FSDP's average makes the whole.
With `share_prefixes`, with or without a group, the shards are those of a tree.
"""

from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ....adapters.transformers import ROUTER_FLAG
from ....adapters.trl import fused_fields
from ....layout import CONTIGUOUS
from ....sharding import gather
from ..forwards import knowing, noting_losses
from ..heads import is_known, scores_each_token, wrappers_around
from ..keys import refuse_unread
from ..log_probs import log_probs_of
from ..losses import check_changes, wants_routers
from ..markers import plain_padding
from ..model import set_context_parallel_group
from ..objections import decoder_of
from ..targets import IGNORED, ignored_in, refuse_targets_in_padding, targets_of
from . import routers
from .batches import refuse_different_batches, sharded, with_flat_mask
from .cuts import Cut
from .gradients import GradientWatch
from .seams import Seam, inner_model_of, on_shards, on_tree, remove_seam
from .swap import head_of
from .trees import TreeCut, tree_cut_of


class WholeBatchModel:
    """Call `release` after the backward, in which checkpointed layers still need the group."""

    def __init__(
        self,
        model: Any,
        group: dist.ProcessGroup | None,
        layout: str | None,
        wants_logits: bool,
        shares_prefixes: bool = False,
        watch: GradientWatch | None = None,
    ) -> None:
        """`wants_logits` says whether they are read beside a loss. Without one they always are."""
        self._model, self._head, self._group = model, head_of(model), group
        self._layout, self._wants_logits = layout, wants_logits
        self._shares_prefixes = shares_prefixes
        self._seamed = inner_model_of(self._head), decoder_of(self._head)  # where a seam may be
        self._unsharded: list[Any] = []
        self.gradient_watch, self.has_given_log_probs = watch or GradientWatch(group), False
        self._to_whole_rows()

    # These two walk all modules, which a batch with nothing to share and no CP does not pay for.
    @cached_property
    def _is_bare(self) -> bool:
        return not wrappers_around(self._head, self._model)

    @cached_property
    def _is_known(self) -> bool:
        return is_known(self._head, self._model)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_model"), name)

    def _to_whole_rows(self) -> None:
        for model in self._seamed:
            remove_seam(model)
        if self._group is not None:
            set_context_parallel_group(self._head, None)

    def release(self) -> None:
        self._to_whole_rows()
        while self._unsharded:
            self._unsharded.pop().reshard()

    def prepare_backward(self, loss: Tensor) -> None:
        self.gradient_watch.check_loss(loss)
        # PEFT reshards all modules as it switches to a reference adapter, and no hook of FSDP would
        # bring the projection back.
        for module in self._unsharded:
            module.unshard()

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

    def _begin(self, batch: dict[str, Any]) -> TreeCut | None:
        """Check a call, and find its tree if its rows share a prefix."""
        if self._group is not None:
            refuse_different_batches(batch, self._group)
            if self._is_bare:
                refuse_unread(self._head, batch)
        self._to_whole_rows()
        # A loss that the model's own head makes would count a shared token once.
        makes_loss = batch.get("labels") is not None and not batch.get("fused_lm_head")
        if not self._shares_prefixes or makes_loss:
            return None
        whole = with_flat_mask(batch, self._head)
        return tree_cut_of(whole, targets_of(whole), self._head, self._group, self._layout)

    def __call__(self, input_ids: Tensor | None = None, /, **batch: Any) -> Any:
        if input_ids is not None:
            batch["input_ids"] = input_ids
        tree, head, is_fused = self._begin(batch), self._head, batch.get("fused_lm_head", False)
        if tree is None and self._group is None:
            return self._model(**batch)
        if is_fused and self._group is not None:
            self._unshard_projection()
        # TRL's fused head takes the place of the model's own, and a decoder has no inside.
        is_replaced = self._is_bare and (is_fused or inner_model_of(head) is head)
        if self._is_known or is_replaced:
            return self._with_head_on_shards(with_flat_mask(batch, head), tree, is_fused)
        if self._is_bare and scores_each_token(head):
            return self._with_scores_on_shards(batch, tree)
        return self._through(self._seam(tree, is_open=False), batch)

    def log_probs_from_shards(self, batch: dict[str, Any], targets: Tensor) -> Tensor:
        """What `token_log_probs` calls. `targets` are shifted, and the result is like them."""
        if wants_routers(self._head, batch):  # The head would make their loss from a shard.
            batch = batch | {ROUTER_FLAG: False}
        self.has_given_log_probs, labelled = True, batch | {"shift_labels": targets}
        tree = self._begin(labelled)
        refuse_targets_in_padding(labelled)
        if tree is None and self._group is None:
            return log_probs_of(self._model(**batch).logits, targets)
        if not self._is_known:
            return log_probs_of(self._through(self._seam(tree, False), batch).logits, targets)
        own, cut = self._arguments(with_flat_mask(batch, self._head), tree)
        with knowing(cut.batch), self.gradient_watch.on_shards():
            shard = log_probs_of(self._model(**own).logits, cut.own(targets, IGNORED))
        return self.gradient_watch.as_whole(cut.whole(shard))

    def _seam(self, tree: TreeCut | None, is_open: bool) -> Seam:
        if tree is not None:
            return Seam(
                decoder_of(self._head), partial(on_tree, tree), self.gradient_watch, is_open
            )
        assert self._group is not None
        run = partial(on_shards, self._group, self._layout)
        return Seam(inner_model_of(self._head), run, self.gradient_watch, is_open)

    def _through(self, seam: Seam, batch: dict[str, Any]) -> Any:
        output = self._model(**batch)
        if seam.cut is None:
            raise NotImplementedError(
                f"{type(self._model).__name__} never called its {type(seam.model).__name__}, so "
                "nothing ran on shards. Call that model, and not its forward or its parts."
            )
        return output

    def _with_scores_on_shards(self, batch: dict[str, Any], tree: TreeCut | None) -> Any:
        """A reward model's. It gathers a score for each token, from which the head picks one."""
        seam, watch = self._seam(tree, is_open=True), self.gradient_watch

        def whole_scores(_: Any, __: Any, scores: Tensor) -> Tensor:
            assert seam.cut is not None
            return watch.whole_fields({"scores": scores}, seam.cut, set())["scores"]

        with self._head.score.register_forward_hook(whole_scores):
            output = self._through(seam, batch | {"return_dict": True})
        assert seam.cut is not None
        states = watch.whole_fields(output, seam.cut, skipped={"loss", "logits"})
        return type(output)(**{**output, **states})

    def _arguments(self, batch: dict[str, Any], tree: TreeCut | None) -> tuple[dict[str, Any], Cut]:
        """For a head that returns shards, with `shift_labels` in the place of `labels`."""
        if tree is None:
            assert self._group is not None
            own, cut = sharded(batch, self._head, self._group, self._layout)
            set_context_parallel_group(self._head, self._group)
            return own | {"use_cache": False}, cut
        self._seam(tree, is_open=True)
        own = {name: x for name, x in batch.items() if name != "labels"}
        if (targets := targets_of(batch)) is not None:
            own["shift_labels"] = tree.own(targets, ignored_in(batch))
        return own | {"use_cache": False}, tree

    def _with_head_on_shards(
        self, batch: dict[str, Any], tree: TreeCut | None, is_fused: bool
    ) -> Any:
        head, watch, (own, cut) = self._head, self.gradient_watch, self._arguments(batch, tree)
        # transformers' heads make a loss only for `labels`. TRL's fused head needs none.
        has_loss = "labels" in batch and not is_fused
        if has_loss:
            own["labels"] = targets = own["shift_labels"]
            if "num_items_in_batch" not in own:
                own["num_items_in_batch"] = self._sum((targets != ignored_in(own)).sum())
        elif not is_fused:
            own.pop("shift_labels", None)
        has_routers = wants_routers(head, batch)
        with ExitStack() as stack, noting_losses() as noted, watch.on_shards():
            stack.enter_context(knowing(cut.batch))
            if has_routers:
                deferred = stack.enter_context(routers.deferred_router_loss(head))
            output = self._model(**own)
            check_changes(head, noted, output)  # PEFT's wrapper may have hooks too.
        if not isinstance(output, dict):
            raise NotImplementedError(
                f"{type(head).__name__} returned a {type(output).__name__}, in which shards cannot "
                "be told from the rest. Set return_dict=True in its config."
            )
        skipped = {"loss"} | ({"logits"} if has_loss and not self._wants_logits else set())
        fields = watch.whole_fields(output, cut, skipped)
        if is_fused:
            fields = fused_fields(fields, batch)
        elif has_loss:
            fields["loss"] = self._sum(output["loss"])
        if has_routers and (call := routers.only_call(head, deferred, output)):
            mask = batch.get("attention_mask")
            padding = None if mask is None else plain_padding(mask)
            fields["aux_loss"] = watch.as_whole(routers.router_loss(call, cut, padding))
            if is_fused:  # TRL makes its own loss, from `aux_loss` and `log_probs`.
                del fields["loss"]
            elif has_loss:
                fields["loss"] = fields["loss"] + routers.router_weight(head) * fields["aux_loss"]
        return type(output)(**fields)

    def _sum(self, share: Tensor) -> Tensor:
        return gather(share[None], self._group, layout=CONTIGUOUS).sum()
