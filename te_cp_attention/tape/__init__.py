"""Repeat a pass without the Python that worked it out, which takes longer than small kernels do.

The layers of a model run one plan on tensors of one layout. The first such pass runs as written and
fills the caches, the second is recorded, and later ones play that tape: the same allocations,
kernels and transfers in the same order. Ranks need not agree on which of the three they do.

A pass must reach memory only through torch's operators, `launch` and `call`: not through NumPy, and
not through compiled code. Constant tables of indices are made under `no_dispatch`, out of sight.
"""

import logging
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import _pop_mode, _push_mode

from ..capture import is_capturing
from .playback import Tape
from .recorder import Recorder

logger = logging.getLogger("te_cp_attention")

Result = TypeVar("Result")

TAPES_KEPT = 256  # for each owner, and for none
_SEEN_ONCE, _NOT_RECORDABLE = "seen once", "not recordable"

_owned: WeakKeyDictionary[object, dict[Hashable, Tape | str]] = WeakKeyDictionary()
_shared: dict[Hashable, Tape | str] = {}


class _Thread(threading.local):
    recorder: Recorder | None = None


_thread = _Thread()


def launch(
    kernel: Callable[..., object], tensors: Sequence[Tensor | None], *constants: Any
) -> None:
    """`kernel(*addresses of tensors, *constants)`, for a kernel that takes bare pointers."""
    kernel(*[None if x is None else x.data_ptr() for x in tensors], *constants)
    if _thread.recorder is not None:
        _thread.recorder.add_launch(kernel, tensors, constants)


def call(function: Callable[..., Result], *arguments: Any) -> Result:
    """`function(*arguments)` as one step, whatever it does inside.

    Tensors may lie in tuples and lists. Any other result is a handle, for later calls to take.
    """
    recorder = _thread.recorder
    if recorder is None:
        return function(*arguments)
    _thread.recorder = None
    try:
        with no_dispatch():
            result = function(*arguments)
    finally:
        _thread.recorder = recorder
    recorder.add_call(function, arguments, {}, result)
    return result


def _describe(inputs: Sequence[Any]) -> tuple[Hashable, list[int]] | None:
    """All that a pass can learn about its inputs without reading them, and their addresses."""
    layouts: list[object] = []
    addresses = []
    for x in inputs:
        kind = type(x)
        if kind is Tensor or kind is Parameter:
            address = x.untyped_storage().data_ptr()
            addresses.append(address)
            layouts.append((x.shape, x.stride(), x.storage_offset(), x.dtype, address % 16))
        elif x is not None and isinstance(x, Tensor):  # A subclass may do anything in an operator.
            return None
        else:
            addresses.append(id(x))
            layouts.append(kind)
    shared = map(addresses.index, addresses)
    return (*layouts, *shared), addresses


def _record(work: Callable[[], Result], recorder: Recorder) -> tuple[Result, Tape | str]:
    _thread.recorder = recorder
    _push_mode(recorder)  # Entering it would also set flags that all threads share.
    try:
        result = work()
    finally:
        _pop_mode()
        _thread.recorder = None
    tape = recorder.tape(result)
    if tape is None:
        logger.debug("A pass is not taped, because %s.", recorder.objection)
    return result, tape or _NOT_RECORDABLE


def run(owner: object, kind: Hashable, inputs: Sequence[Any], work: Callable[[], Result]) -> Result:
    """`work()`. What it does must follow from `owner`, `kind` and the layouts of `inputs`.

    `inputs` are all the tensors and handles that may change; `kind` must name their device. A tape
    lives as long as `owner`, and may point into its tables of indices. With None for an owner,
    those must be inputs too.
    """
    # Another mode, such as selective checkpointing, expects the same operators in every pass.
    is_watched = torch._C._len_torch_dispatch_stack() > 0 or is_capturing()
    described = None if is_watched else _describe(inputs)
    if described is None:
        return work()
    tapes, key = _shared if owner is None else _owned.setdefault(owner, {}), (kind, described[0])
    found = tapes.get(key)
    if isinstance(found, Tape):
        return found.play(inputs, described[1])
    if found is _SEEN_ONCE:
        result, tapes[key] = _record(work, Recorder(inputs, owns_tables=owner is not None))
        return result
    result = work()
    if found is None:  # Only now: a pass that failed, or still runs, has not filled the caches.
        if len(tapes) >= TAPES_KEPT:
            tapes.clear()
        tapes.setdefault(key, _SEEN_ONCE)
    return result


def forget() -> None:
    _owned.clear()
    _shared.clear()
