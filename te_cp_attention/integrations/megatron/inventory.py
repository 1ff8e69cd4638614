"""Which layers were really built, and whether that shows the switch to have worked."""

import logging
import sys
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

import torch.distributed as dist
from torch.nn import Module

from te_cp_attention.adapters.megatron import is_sparse
from te_cp_attention.integrations.megatron.core_attention import CoreAttention
from te_cp_attention.integrations.megatron.errors import SwitchError
from te_cp_attention.integrations.megatron.layouts.objections import why_left_alone

logger = logging.getLogger("te_cp_attention")


@dataclass
class Inventory:
    """The layers built in this process. It holds descriptions, so that models can be freed."""

    name: str  # the same on every rank
    swapped: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    served_mixers: list[str] = field(default_factory=list)
    kept_mixers: list[str] = field(default_factory=list)
    seen: WeakSet[Module] = field(default_factory=WeakSet)
    reported: tuple[int, ...] | None = None
    saw_model: bool = False
    pipelined: bool = False
    judged_with_other_stages: bool = False
    rank: int = 0
    pipeline_ranks: list[int] | None = None

    def note_model(self, config: Any) -> None:
        self.pipelined |= getattr(config, "pipeline_model_parallel_size", 1) > 1
        if not self.saw_model and dist.is_initialized():
            # Read now, since the groups may be gone by the time that the process exits.
            self.rank, self.pipeline_ranks = dist.get_rank(), _pipeline_ranks()
        self.saw_model = True

    def note_slot(self, owner: Module, attention: Module) -> None:
        if attention in self.seen:
            return
        previous = getattr(owner, "core_attention", None)
        if previous is not None and previous in self.seen:  # MLA fills its slot twice
            entries, entry = self._place(previous)
            if entry in entries:
                entries.remove(entry)
        self.seen.add(attention)
        entries, entry = self._place(attention)
        entries.append(entry)

    def note_mixer(self, mixer: Any) -> None:
        """Without CP there is nothing to swap in a recurrent layer."""
        if mixer in self.seen or mixer.config.context_parallel_size == 1:
            return
        self.seen.add(mixer)
        if reason := why_left_alone(mixer):
            self.kept_mixers.append(f"{type(mixer).__name__} ({reason})")
        else:
            self.served_mixers.append(type(mixer).__name__)

    def _place(self, attention: Module) -> tuple[list[str], str]:
        if is_sparse(attention):
            if reason := why_left_alone(attention):
                return self.kept, f"{type(attention).__name__} ({reason})"
            return self.swapped, f"{type(attention).__name__} -> select_keys and attend_selected"
        if not isinstance(attention, CoreAttention):
            return self.kept, type(attention).__name__
        layout = attention.settings.layout
        return self.swapped, (
            f"{attention.replaces or 'layer_spec'} -> CoreAttention(backend={attention.backend}, "
            f"cp_comm_type={attention.cp_comm_type}, "
            f"cp_size={attention.config.context_parallel_size}"
            f"{f', layout={layout}' if layout else ''})"
        )

    def report(self) -> None:
        """From rank 0, and from one rank of each later pipeline stage."""
        lists = self.swapped, self.kept, self.served_mixers, self.kept_mixers
        counts = tuple(map(len, lists))
        is_news, self.reported = counts != self.reported, counts
        if not is_news or 0 not in (self.pipeline_ranks or [self.rank]):
            return
        layers = len(self.swapped) + len(self.kept)
        message = f"rank {self.rank} swapped {len(self.swapped)} of its {layers} attention layers"
        announce(message + (f": {_tally(self.swapped)}" if self.swapped else ""))
        if served := self.served_mixers:
            announce(f"rank {self.rank} runs through convolve and recur: {_tally(served)}")
        if kept := self.kept + self.kept_mixers:
            announce(f"rank {self.rank} left alone: {_tally(kept)}", logging.WARNING)

    def require_a_swap(self, in_forward: bool) -> None:
        if not self._nothing_swapped(in_forward):
            return
        found = f"only {_tally(self.kept)}" if self.kept else "no attention layer"
        raise SwitchError(
            f"cp_attention is enabled, but nothing was swapped: the model has {found}. Build it "
            "after the switch is on, with exactly TEDotProductAttention, or Megatron's "
            "DotProductAttention or DSAttention, or set cp_attention.enabled to false."
        )

    def _nothing_swapped(self, in_forward: bool) -> bool:
        swaps = len(self.swapped) + len(self.served_mixers)
        if not self.pipelined:
            return not swaps
        if not in_forward or self.pipeline_ranks is None:
            return bool(self.kept) and not swaps and not self.judged_with_other_stages
        # A stage may rightly hold no attention, and a collective here would deadlock the pipeline.
        # But the last stage starts after all the others, so it finds their counts in the store.
        store = dist.distributed_c10d._get_default_store()
        total = store.add(f"te_cp_attention/{self.name}", swaps)
        nothing = total == 0 and self.rank == self.pipeline_ranks[-1]
        self.judged_with_other_stages = not nothing
        return nothing


def _has_a_handler_for(level: int) -> bool:
    node: logging.Logger | None = logger
    while node is not None:
        if any(h.level <= level and not isinstance(h, logging.NullHandler) for h in node.handlers):
            return True
        node = node.parent if node.propagate else None
    return False


def announce(message: str, level: int = logging.INFO) -> None:
    """Log, or print where logging would hide it: this line is the proof that the switch worked."""
    if logger.isEnabledFor(level) and _has_a_handler_for(level):
        logger.log(level, "te-cp-attention: %s", message)
    else:
        sys.stderr.write(f"te-cp-attention: {message}\n")


def _pipeline_ranks() -> list[int] | None:
    from megatron.core import parallel_state

    if not parallel_state.model_parallel_is_initialized():
        return None
    group = parallel_state.get_pipeline_model_parallel_group()
    # megatron-core 0.12 gives a list when an encoder has stages of its own.
    return None if isinstance(group, list) else dist.get_process_group_ranks(group)


def _tally(entries: list[str]) -> str:
    return "; ".join(f"{entries.count(entry)} x {entry}" for entry in dict.fromkeys(entries))
