"""What a script's forward step gets in place of its data iterator, in a step that is dealt."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from te_cp_attention.integrations.megatron.steps.objections import cannot_deal


class Feed:
    """It has the attributes of the script's iterator, and the batches that `take` gives."""

    def __init__(self, source: Any, take: Callable[[], Any]) -> None:
        vars(self).update(te_cp_source=source, te_cp_take=take)

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> Any:
        return self.te_cp_take()

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("te_cp_source"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.te_cp_source, name, value)

    def __eq__(self, other: Any) -> Any:
        """So that a script may keep state for each iterator."""
        return self.te_cp_source == getattr(other, "te_cp_source", other)

    def __hash__(self) -> int:
        return hash(self.te_cp_source)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """For `isinstance`."""
        return type(self.te_cp_source)


@dataclass
class Loan:
    feed: Any
    reads: int = 0


def _refuse_a_late_read() -> Any:
    what = "a data_iterator was read after the forward step that got it had returned"
    raise cannot_deal(what, "Take each batch from the forward step's own argument")


@contextmanager
def lending(source: Any, next_from: Callable[[Any], Any]) -> Iterator[Loan]:
    """For one forward step. A later read would take the pack of another turn, or another step."""

    def take() -> Any:
        loan.reads += 1
        return next_from(source)

    feed = Feed(source, take)
    loan = Loan(feed if hasattr(source, "__next__") else source)
    try:
        yield loan
    finally:
        vars(feed)["te_cp_take"] = _refuse_a_late_read
