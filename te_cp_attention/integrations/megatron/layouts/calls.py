"""A call to one of Megatron's functions, as its replacement sees it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

KNOWN_RELEASES = "0.16 to 0.21"


@dataclass(frozen=True)
class PatchedCall:
    layout: str
    original: Callable[..., Any]
    arguments: dict[str, Any]  # by name, with the defaults filled in
    why_not: str | None = None  # why this release can follow nothing but zigzag

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def get(self, name: str) -> Any:
        """For a parameter that only some releases have."""
        return self.arguments.get(name)

    def proceed(self, **changes: Any) -> Any:
        return self.original(**self.arguments | changes)


def size_and_rank(cp_group: dist.ProcessGroup | None) -> tuple[int, int]:
    """None stands for Megatron's global CP group."""
    if cp_group is not None:
        return cp_group.size(), cp_group.rank()
    from megatron.core import parallel_state as state

    return max(state.get_context_parallel_world_size(), 1), state.get_context_parallel_rank()
