"""What a script's forward step gets in place of its data iterator."""

from collections.abc import Callable
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

# Python looks these up on the class, so a feed's has those that its iterator's has.
_SPECIAL = "__len__", "__getitem__", "__contains__", "__call__", "__enter__", "__exit__"


class Feed:
    """It stands for the script's iterator, except that `te_cp_take` gives its batches."""

    def __next__(self) -> Any:
        return self.te_cp_take()

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("te_cp_source"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.te_cp_source, name, value)

    def __bool__(self) -> bool:
        return bool(self.te_cp_source)

    def __eq__(self, other: Any) -> Any:
        return other is self or self.te_cp_source == other

    def __hash__(self) -> int:
        return hash(self.te_cp_source)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """For `isinstance`."""
        return type(self.te_cp_source)


def _iterator_of(feed: Feed) -> Any:
    iterator = iter(feed.te_cp_source)
    return feed if iterator is feed.te_cp_source else iterator


def _passing_on(name: str) -> Callable[..., Any]:
    return lambda feed, *args, **kwargs: getattr(feed.te_cp_source, name)(*args, **kwargs)


@cache
def _feed_class(kind: type) -> type:
    methods = {name: _passing_on(name) for name in _SPECIAL} | {"__iter__": _iterator_of}
    own = {name for base in kind.__mro__ for name in vars(base)}
    return type("Feed", (Feed,), {name: x for name, x in methods.items() if name in own})


_feeds: WeakValueDictionary[int, Feed] = WeakValueDictionary()


def feed_for(source: Any, take: Callable[[], Any]) -> Feed:
    """The same one for as long as anybody holds it, since a script may keep state by iterator."""
    if (feed := _feeds.get(id(source))) is None:
        kind: Any = type(source)
        feed = _feeds[id(source)] = _feed_class(kind)()
    vars(feed).update(te_cp_source=source, te_cp_take=take)
    return feed
