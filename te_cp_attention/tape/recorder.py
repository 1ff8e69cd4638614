"""Watch one pass, and write down what it does to memory.

As a dispatch mode it sees every torch operator. One that it cannot repeat exactly becomes an
objection, and then there is no tape.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from .playback import (
    ABSOLUTE,
    Allocate,
    Call,
    Launch,
    Layout,
    Recipe,
    Step,
    Tape,
    allocator,
    layout_of,
    leaves,
)

aten = torch.ops.aten

_ALLOCATIONS = frozenset(
    (
        aten.empty.memory_format,
        aten.empty_like.default,
        aten.empty_strided.default,
        aten.new_empty.default,
        aten.new_empty_strided.default,
    )
)
_TABLE_DTYPES = (torch.int32, torch.int64)


def _storage(x: Tensor) -> StorageWeakRef:
    """It lets the memory go, but no later storage can take its identity."""
    return StorageWeakRef(x.untyped_storage())


def _depends_on_values(operator: Any, arguments: Sequence[Any]) -> bool:
    """Whether Python could act on this operator's result in another way next time."""
    tags = operator.tags
    if operator is aten.index.Tensor:  # Its shape varies only with a mask for an index.
        return any(x is not None and x.dtype not in _TABLE_DTYPES for x in arguments[1])
    return torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags


class Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Any], owns_tables: bool) -> None:
        super().__init__()
        self._table_dtypes = _TABLE_DTYPES if owns_tables else ()
        self.objection: str | None = None
        self._steps: list[Step] = []
        self._tables: list[Tensor] = []
        # Both are weak, so that a recorded pass needs no more memory than another.
        self._slot_of: dict[StorageWeakRef, int] = {}
        self._handles: dict[int, tuple[ref[Any], int]] = {}  # by id: groups and transfers
        self._layouts: list[Layout | None] = []
        self._last_step: list[int] = []
        for x in inputs:
            self._new_slot(x)
        self._inputs = len(inputs)
        self._place_of_input = {id(x): at for at, x in enumerate(inputs) if isinstance(x, Tensor)}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # It is already off around a pass, and that wrapper slows every operator.

    def _new_slot(self, x: Any) -> int:
        slot = len(self._layouts)
        self._last_step.append(len(self._steps))
        if isinstance(x, Tensor):
            self._slot_of.setdefault(_storage(x), slot)
            self._layouts.append(layout_of(x))
            return slot
        if x is not None:
            try:
                self._handles[id(x)] = ref(x), slot
            except TypeError:
                self.objection = f"a {type(x).__name__} cannot be followed from step to step"
        self._layouts.append(None)
        return slot

    def _use(self, x: Any) -> int | None:
        """The slot that holds `x`, or None if `x` is the same in every pass."""
        is_tensor, slot = isinstance(x, Tensor), None
        if is_tensor:
            slot = self._slot_of.get(_storage(x))
        elif id(x) in self._handles and self._handles[id(x)][0]() is x:
            slot = self._handles[id(x)][1]
        if slot is not None:
            self._last_step[slot] = len(self._steps)
        elif is_tensor:
            self._tables.append(x)
            if x.dtype not in self._table_dtypes:
                self.objection = f"it reads a {x.dtype} tensor that is not among its inputs"
        return slot

    def _variable(self, value: Any) -> Recipe | None:
        if isinstance(value, tuple | list):
            variables = [self._variable(part) for part in value]
            if not any(variables):
                return None
            parts = [(v, None if v else part) for v, part in zip(variables, value, strict=True)]
            make = getattr(value, "_make", type(value))
            return lambda slots: make([v(slots) if v else constant for v, constant in parts])
        if id(value) in self._place_of_input:
            return itemgetter(self._place_of_input[id(value)])
        slot = self._use(value)
        if slot is None:
            return None
        layout = self._layouts[slot]
        if layout is None or layout == layout_of(value):
            return itemgetter(slot)
        dtype, *geometry = layout_of(value)
        if dtype != layout[0]:
            self.objection = f"it reads {layout[0]} memory as {dtype}"
        return lambda slots: slots[slot].as_strided(*geometry)

    def _recipe(self, value: Any) -> Recipe:
        return self._variable(value) or _constant(value)

    def _is_new(self, x: Any) -> bool:
        return _storage(x) not in self._slot_of if isinstance(x, Tensor) else x is not None

    def _pointer(self, x: Tensor) -> tuple[int, int]:
        slot = self._use(x)
        if slot is None or x.numel() == 0:
            return ABSOLUTE, x.data_ptr()
        return slot, int(x.storage_offset()) * x.element_size()

    def add_launch(
        self,
        kernel: Callable[..., object],
        tensors: Sequence[Tensor | None],
        constants: tuple[Any, ...],
    ) -> None:
        pointers = [None if x is None else self._pointer(x) for x in tensors]
        self._steps.append(Launch(kernel, pointers, constants))

    def add_call(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        keywords: dict[str, Any],
        result: Any,
    ) -> None:
        recipe = self._recipe((*arguments, *keywords.values()))
        if keywords:
            function = partial(_with_keywords, function, tuple(keywords))
        made = [
            (place, self._new_slot(x), layout_of(x) if isinstance(x, Tensor) else None)
            for place, x in enumerate(leaves(result))
            if self._is_new(x)
        ]
        self._steps.append(Call(function, recipe, made))

    def __torch_dispatch__(
        self, operator: Any, _: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        result = operator(*arguments, **keywords)
        if operator is aten.promote_types.default:
            return result
        if operator in _ALLOCATIONS:
            how = tuple(result.shape), result.stride(), result.dtype
            self._steps.append(Allocate(self._new_slot(result), allocator(result.device), how))
            return result
        results = leaves(result)
        if operator.is_view and all(_storage(x) == _storage(arguments[0]) for x in results):
            return result  # Steps find their elements by offset and strides.
        if _depends_on_values(operator, arguments) or not all(map(torch.is_tensor, results)):
            self.objection = f"{operator} hands values to Python"
        elif torch.Tag.inplace_view in operator.tags:
            self.objection = f"{operator} changes a shape in place"
        elif operator._schema.is_mutable and any(map(self._is_new, results)):
            self.objection = f"{operator} writes to a tensor that is not among its inputs"
        else:
            self.add_call(operator, arguments, keywords, result)
        return result

    def tape(self, result: Any) -> Tape | None:
        tables = len(self._tables)
        recipe = self._recipe(result)
        if len(self._tables) > tables:
            self.objection = "it returns a tensor that it did not make"
        if self.objection is not None:
            return None
        finished: list[list[int]] = [[] for _ in range(len(self._steps) + 1)]
        for slot in range(self._inputs, len(self._layouts)):
            finished[self._last_step[slot]].append(slot)
        steps = list(zip(self._steps, finished, strict=False))
        return Tape(steps, recipe, len(self._layouts) - self._inputs, self._tables)


def _with_keywords(function: Callable[..., Any], names: tuple[str, ...], *values: Any) -> Any:
    keywords = dict(zip(names, values[-len(names) :], strict=True))
    return function(*values[: -len(names)], **keywords)


def _constant(value: Any) -> Recipe:
    return lambda _: value
