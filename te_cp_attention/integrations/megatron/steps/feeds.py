"""What a script's forward step gets in place of its data iterator."""

from collections.abc import Callable
from typing import Any


class Feed:
    """It is the script's iterator in all respects, except that `take` gives its batches."""

    def __init__(self, source: Any, take: Callable[[], Any]) -> None:
        vars(self).update(te_cp_source=source, te_cp_take=take)

    def __next__(self) -> Any:
        return self.te_cp_take()

    def __iter__(self) -> Any:
        iterator = iter(self.te_cp_source)
        return self if iterator is self.te_cp_source else iterator

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("te_cp_source"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.te_cp_source, name, value)

    def __len__(self) -> int:
        return len(self.te_cp_source)

    def __bool__(self) -> bool:
        return bool(self.te_cp_source)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """For `isinstance`."""
        return type(self.te_cp_source)
