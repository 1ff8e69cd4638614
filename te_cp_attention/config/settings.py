"""The settings of a `cp_attention` block, and how they rank against a framework's own."""

import functools
import logging
from dataclasses import dataclass

from te_cp_attention.arguments import choose, flag, optional_positive
from te_cp_attention.choices import BACKENDS, CP_COMM_TYPES
from te_cp_attention.config.document import ConfigError
from te_cp_attention.layout import NAMES as LAYOUTS

logger = logging.getLogger("te_cp_attention")

_FLAGS = (
    "enabled",
    "deterministic",
    "check_ranks",
    "balance_microbatches",
    "plan_ahead",
    "share_prefixes",
)


@dataclass(frozen=True)
class Config:
    """A `cp_attention` block. None stands for an omitted key, which follows the framework."""

    enabled: bool = True
    backend: str | None = None
    cp_comm_type: str | tuple[str, ...] | None = None
    deterministic: bool | None = None
    check_ranks: bool | None = None
    link_gb_per_s: float | None = None
    layout: str | None = None
    balance_microbatches: bool | None = None
    plan_ahead: bool | None = None
    share_prefixes: bool | None = None

    def __post_init__(self) -> None:
        """For one that is built in Python. A file's mistakes are reported with their line."""
        for name in _FLAGS:
            flag(name, getattr(self, name))
        optional_positive("link_gb_per_s", self.link_gb_per_s)
        choose("backend", "auto" if self.backend is None else self.backend, BACKENDS)
        if self.layout is not None:
            choose("layout", self.layout, LAYOUTS)
        types = "auto" if self.cp_comm_type is None else self.cp_comm_type
        for each in types if isinstance(types, tuple | list) and types else [types]:
            choose("cp_comm_type", each, CP_COMM_TYPES)

    def refuse_to_share_prefixes(self, who: str) -> None:
        """For an integration that does not lay out the batch, and so would ignore that key."""
        if self.share_prefixes:
            raise ConfigError(
                f"cp_attention.share_prefixes is true, but {who} cannot join the rows of a batch. "
                "Remove the key. It serves TRL's preference trainers and verl; a loop of your own "
                "can call te_cp_attention.prefixes.prefix_tree."
            )

    def layer_cp_comm_type(self, framework: str | None, layer_number: int, num_layers: int) -> str:
        """The type for layer `layer_number` (from 1), given the framework's own setting."""
        if isinstance(self.cp_comm_type, str):
            return self.cp_comm_type
        if self.cp_comm_type is not None:
            if len(self.cp_comm_type) != num_layers:
                raise ConfigError(
                    f"cp_attention.cp_comm_type lists {len(self.cp_comm_type)} types, but the "
                    f"model has {num_layers} layers. Give one type per layer, or a single type."
                )
            # Multi-token-prediction layers can be numbered past the decoder's last.
            return self.cp_comm_type[min(layer_number, num_layers) - 1]
        if framework == "p2p":
            _log_p2p_means_auto()
            return "auto"
        return choose("cp_comm_type", "auto" if framework is None else framework, CP_COMM_TYPES)


@functools.cache
def _log_p2p_means_auto() -> None:
    logger.info(
        "cp_comm_type='p2p' is the framework's default, so it is read as 'auto'. "
        "Set cp_attention.cp_comm_type to p2p to force it."
    )
