"""verl's Megatron engines, with each microbatch in our layout and its prefixes computed once."""

import functools
import importlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from te_cp_attention.adapters import verl as adapter
from te_cp_attention.config import Config
from te_cp_attention.integrations.imports import rebind
from te_cp_attention.integrations.megatron import enable
from te_cp_attention.integrations.megatron.inventory import announce
from te_cp_attention.integrations.verl import objections, packs, steps
from te_cp_attention.integrations.verl.routers import Routers, loss_by_microbatch
from te_cp_attention.layout import BALANCED, ZIGZAG

METRIC = "prefix_sharing"  # the tokens of the rows, for each one that was computed
_FP8_ROWS = 128  # TransformerEngine's blockwise recipe needs a multiple of these on each rank.


def served(kind: type, settings: Config) -> type:
    """The class to build in place of `kind`. This turns Megatron's switch on."""
    objections.refuse_settings(kind, settings)
    if settings.share_prefixes:
        settings = replace(settings, layout=settings.layout or BALANCED)
        enable(replace(settings, share_prefixes=None))  # Megatron sees only the finished trees.
    else:
        enable(settings)
    _patch_verl()
    return type(kind.__name__, (Served, kind), {"cp_attention": settings, "stock_class": kind})


@functools.cache
def _patch_verl() -> None:
    """These act only in the steps of our engines, and so are never undone."""
    util, engine = map(importlib.import_module, (adapter.PACKING, adapter.MEGATRON))
    prepare = engine.prepare_micro_batches
    functions = packs.replacements(util) | {prepare: steps.following_deals(prepare)}
    rebind(functions)


class Served:
    """It comes before one of verl's engines among the bases, which has the other attributes."""

    cp_attention: Config
    stock_class: Any
    engine_config: Any
    tf_config: Any
    module: list[Any]

    @property
    def _has_our_packs(self) -> bool:
        """Otherwise verl cuts its batches as ever, and only the attention is ours."""
        is_imposed = self.cp_attention.layout not in (None, ZIGZAG)
        has_cp = self.engine_config.context_parallel_size > 1
        return bool(self.cp_attention.share_prefixes) or (is_imposed and has_cp)

    def initialize(self) -> None:
        from verl.utils.megatron_utils import unwrap_model

        objections.refuse_padded_rows(self.engine_config, self.cp_attention)
        if not self._has_our_packs:
            return self.stock_class.initialize(self)
        objections.refuse_job(self, self.cp_attention)
        if self.cp_attention.layout == BALANCED and self.engine_config.context_parallel_size > 1:
            # The layout needs it, and verl's gradient is the same either way.
            overrides = self.engine_config.override_transformer_config
            overrides.setdefault("calculate_per_token_loss", True)
        self.stock_class.initialize(self)
        chunks = unwrap_model(self.module)
        objections.refuse_model(self, chunks, self.cp_attention)
        self._routers, self._reported = Routers(chunks), set[tuple[bool, str | None]]()
        self._tokens_given = self._tokens_computed = 0

    def forward_backward_batch(
        self, data: Any, loss_function: Any, forward_only: bool = False
    ) -> Any:
        run = functools.partial(self.stock_class.forward_backward_batch, self)
        if not self.cp_attention.share_prefixes:
            return run(data, loss_function, forward_only)
        objections.refuse_batch(data, self.cp_attention)
        why_kept = self._why_keep_microbatches(data, loss_function, forward_only)
        deal = None if why_kept else steps.Deal.of(data, self.tf_config)
        if deal is None and why_kept is None:
            why_kept = (
                "no others would be faster: the rows of a step share little, or a microbatch has "
                "no room for two of them"
            )
        self._tokens_given = self._tokens_computed = 0
        output = run(data if deal is None else deal.batch(data), loss_function, forward_only)
        sharing = self._tokens_given / self._tokens_computed
        self._report(sharing, forward_only, why_kept)
        if output:  # Only the last pipeline stage has one.
            output["metrics"][METRIC] = [sharing]
            if deal is not None:
                output["model_output"] = deal.results(output["model_output"])
        return output

    def _why_keep_microbatches(self, data: Any, loss: Any, forward_only: bool) -> str | None:
        from verl.utils.tensordict_utils import get_non_tensor_data

        if get_non_tensor_data(data, "force_group_size", 1) > 1:
            return "force_group_size ties rows to each other"
        if not forward_only and (name := loss_by_microbatch(self.tf_config)):
            return f"the router's {name} depends on them"
        return loss and adapter.why_loss_needs_its_microbatch(loss)

    def _report(self, sharing: float, forward_only: bool, why_kept: str | None) -> None:
        if dist.get_rank() or (forward_only, why_kept) in self._reported:
            return
        self._reported.add((forward_only, why_kept))
        step = "a step without gradients" if forward_only else "a training step"
        message = (
            f"share_prefixes: in {step}, rank 0 computed {1 / sharing:.0%} of its rows' tokens"
        )
        if why_kept:
            message += f". It kept verl's microbatches, which may part a group, since {why_kept}"
        announce(message)

    def forward_step(self, batch_iter: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        if not self._has_our_packs:
            return self.stock_class.forward_step(self, batch_iter, *args, **kwargs)
        batch = next(batch_iter)
        self._routers.pack = pack = self._pack_of(batch)
        self._tokens_given += len(pack.tree.places)
        self._tokens_computed += len(pack.tree.sources)
        with packs.using(pack):
            return self.stock_class.forward_step(self, iter([batch]), *args, **kwargs)

    def _pack_of(self, batch: Any) -> packs.Pack:
        from megatron.core.parallel_state import get_context_parallel_group
        from verl.utils.device import get_device_id

        options, settings = self.engine_config, self.cp_attention
        multiple = options.context_parallel_size * options.tensor_model_parallel_size
        multiple *= _FP8_ROWS if self.tf_config.fp8 else 1
        if options.pad_to_length:
            multiple = math.lcm(multiple, options.pad_to_length_bucket)
        how = bool(settings.share_prefixes), str(settings.layout), multiple
        group = get_context_parallel_group()
        return packs.Pack.of(packs.Rows.of(batch), *how, group, get_device_id())

    def postprocess_micro_batch_func(
        self, output: Any, data: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """verl rounds each CP rank's count of tokens down, which would enlarge the gradient."""
        from megatron.core.parallel_state import get_context_parallel_rank

        result = self.stock_class.postprocess_micro_batch_func(self, output, data, *args, **kwargs)
        if len(result) == 2 or self.engine_config.dynamic_context_parallel:
            return result
        loss, count, report = result
        remainder = len(data["input_ids"].values()) % self.engine_config.context_parallel_size
        return loss, count + (get_context_parallel_rank() < remainder), report
