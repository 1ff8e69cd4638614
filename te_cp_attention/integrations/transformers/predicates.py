"""Read a mask predicate of transformers by calling it on symbols in place of indices.

Sampling it could miss a part, and the compiler cannot look into its closures. The symbols know the
few comparisons that `Mask` can express, and fail on any other.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

ROW, QUERY, KEY = "row", "query", "key"
_INDEXING = "__getitem__", "getitem"


class Rule(NamedTuple):
    """A causal mask. Tensors are `[batch, keys]`."""

    window: int | None = None  # the keys that a query sees, counting its own
    chunk: int | None = None
    blocks: Tensor | None = None  # tokens with the same number, from 0, also see each other
    window_cuts_blocks: bool = False
    parts: Tensor | None = None  # tokens with different numbers never see each other


class _Clause(NamedTuple):
    """Conditions that all hold."""

    causal: bool = False
    windows: tuple[int, ...] = ()
    chunks: tuple[int, ...] = ()
    equal: tuple[Tensor, ...] = ()  # tables that have one value for the query and the key
    marked: tuple[Tensor, ...] = ()  # tables that are not negative for the query
    # Of the look-ups behind each comparison of places. In a pack, transformers puts one before all
    # of them, from index to position. Any further one compares something else than places.
    depths: tuple[int, ...] = ()


def _both(a: _Clause, b: _Clause) -> _Clause:
    return _Clause(
        a.causal or b.causal,
        a.windows + b.windows,
        a.chunks + b.chunks,
        a.equal + b.equal,
        a.marked + b.marked,
        a.depths + b.depths,
    )


def _require(is_known: bool) -> None:
    if not is_known:
        raise TypeError("This is no comparison that a Mask can express.")


@dataclass(frozen=True, eq=False)
class _Truth:
    """True where any clause holds."""

    clauses: tuple[_Clause, ...]
    device: None = None

    def to(self, _: object) -> "_Truth":
        return self

    def __or__(self, other: "_Truth") -> "_Truth":
        return _Truth(self.clauses + other.clauses)

    def __and__(self, other: "_Truth") -> "_Truth":
        return _Truth(tuple([_both(a, b) for a in self.clauses for b in other.clauses]))

    def __bool__(self) -> bool:
        raise TypeError("A predicate cannot branch on its indices.")


def _truth(**conditions: Any) -> _Truth:
    return _Truth((_Clause(**conditions),))


@dataclass(frozen=True, eq=False)
class _Index:
    """`(tables[-1][...[tables[0][side]]] - less) // divisor`"""

    side: str
    tables: tuple[Tensor, ...] = ()
    less: int = 0
    divisor: int = 0  # none

    def is_plain(self) -> bool:
        return self.side != ROW and not self.less and not self.divisor

    def new_ones(self, *_: Any, **__: Any) -> _Truth:
        return _truth()

    def new_zeros(self, *_: Any, **__: Any) -> _Truth:
        return _Truth(())

    def __sub__(self, other: Any) -> "_Index":
        _require(self.is_plain())
        if isinstance(other, _Index):
            _require(other.side == ROW)
            return _Index(self.side, self.tables, divisor=1)
        _require(isinstance(other, int) and other > 0)
        return _Index(self.side, self.tables, less=other)

    def __floordiv__(self, size: Any) -> "_Index":
        _require(self.divisor == 1 and isinstance(size, int) and size > 1)
        return _Index(self.side, self.tables, divisor=size)

    def _depths(self, query: "_Index") -> tuple[int, int]:
        _require(self.side == KEY and query.side == QUERY and self.is_plain() and not query.divisor)
        return len(self.tables), len(query.tables)

    def __le__(self, query: "_Index") -> _Truth:
        _require(not query.less)
        return _truth(causal=True, depths=self._depths(query))

    def __gt__(self, query: "_Index") -> _Truth:
        _require(query.less > 0)
        return _truth(windows=(query.less,), depths=self._depths(query))

    def __ge__(self, zero: Any) -> _Truth:
        _require(self.side == QUERY and self.is_plain() and isinstance(zero, int) and zero == 0)
        return _truth(marked=self.tables[-1:])

    def __eq__(self, other: Any) -> Any:
        _require({self.side, other.side} == {QUERY, KEY} and self.divisor == other.divisor)
        if self.divisor > 1:
            return _truth(chunks=(self.divisor,), depths=(len(self.tables), len(other.tables)))
        _require(self.is_plain() and other.is_plain() and len(self.tables) * len(other.tables) > 0)
        _require(self.tables[-1] is other.tables[-1])
        return _truth(equal=self.tables[-1:])


class _LookUps(TorchFunctionMode):
    """A mode, since the compiler does not ask the members of an index for `__torch_function__`."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        at = args[-1] if args else None
        if isinstance(at, _Index):
            _require(function.__name__ in _INDEXING and at.side == ROW)
            return at  # A row's left padding. Chunks count from a document's start anyway.
        if isinstance(at, tuple) and isinstance(at[-1], _Index):
            _require(function.__name__ in _INDEXING and len(at) == args[0].dim() == 2)
            _require(at[0].side == ROW and at[1].is_plain())
            return _Index(at[1].side, (*at[1].tables, args[0]))
        return function(*args, **kwargs or {})


def _only(values: Any) -> Any:
    _require(len(values) <= 1)
    return values[0] if values else None


def _rule(band: _Clause, block: _Clause | None) -> Rule:
    _require(not band.marked and len({*band.depths, *(block.depths if block else ())}) == 1)
    window, chunk, parts = _only(band.windows), _only(band.chunks), _only(band.equal)
    if block is None:
        return Rule(window, chunk, parts=parts)
    blocks = _only(block.marked)
    _require(chunk is None and not block.chunks and block.windows in ((), band.windows))
    _require(len([x for x in block.equal if x is blocks]) == 1)
    # Transformers 5.17 lets a block reach over the edge of a document. Alone, it could not.
    _require(len([x for x in block.equal if x is not blocks and x is not parts]) == 0)
    return Rule(window, None, blocks, len(block.windows) > 0, parts)


def rule_of(predicate: Callable[..., Any]) -> Rule | str:
    """Or, in words, what it asks for that is no `Rule`."""
    try:
        with _LookUps():
            clauses = predicate(_Index(ROW), None, _Index(QUERY), _Index(KEY)).clauses
        causal = [each for each in clauses if each.causal]
        if not causal:
            return "attention to later tokens"
        return _rule(_only(causal), _only([each for each in clauses if not each.causal]))
    except (TypeError, AttributeError):
        return "a mask function of its own"
