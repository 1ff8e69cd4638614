"""One call of a mixer, forward and backward: find the plan, compare the ranks, and run it."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..capture import is_capturing, keep_for_replay
from ..encoding import content_of
from ..runtime.agreement import backward_of, compared, sharing_errors
from ..runtime.facts import facts_of_batch
from ..runtime.fingerprints import Facts
from ..runtime.groups import Ranks
from ..runtime.passes import on_device_of
from ..runtime.plans import RECENT_CALLS
from ..streams import wait_for_tables
from . import convolution, recurrent
from .batch import Batch, documents_of
from .form import Form
from .sparse import attention, fetching, loss, selection

# Each has `Settings`, `plan_for`, `form_of` and `forward`, and `backward` if it has gradients. One
# that can refuse the values of its operands has `check_values`.
MIXERS: dict[str, Any] = {
    "convolve": convolution,
    "recur": recurrent,
    "select_keys": selection,
    "attend_selected": attention,
    "indexer_loss": loss,
}


class Options(NamedTuple):
    """Literals, which reach a compiled graph as one string."""

    mixer: str
    settings: tuple[Any, ...]  # the fields of that mixer's `Settings`
    check_ranks: bool | None
    needs_grad: bool = False
    is_traced: bool = False  # so what is saved must have sizes that no mask changes


class Call(NamedTuple):
    """All but the operands, whose rows are those of `sequences` sequences, end to end."""

    mask: Tensor
    layout: Tensor | None
    sequences: int
    scale: float
    ranks: Ranks
    options: Options


class MixerKind(NamedTuple):
    """All that a plan takes from its call, and not from its batch."""

    mixer: str
    settings: tuple[Any, ...]
    sequences: int
    size: int
    rank: int

    def find_plan(self, mask: bytes, layout: bytes | None, rows: int) -> Any:
        mixer = MIXERS[self.mixer]
        batch = Batch(mask, layout, self.sequences, rows, self.size, self.rank)
        return mixer.plan_for(batch, mixer.Settings(*self.settings))


recent_mixers: deque[MixerKind] = deque(maxlen=RECENT_CALLS)


def forget_mixer_plans() -> None:
    for cached in documents_of, fetching.keys_of, *(mixer.plan_for for mixer in MIXERS.values()):
        cached.cache_clear()


def form_of(x: Sequence[Tensor], options: Options) -> Form:
    mixer = MIXERS[options.mixer]
    return mixer.form_of(x, mixer.Settings(*options.settings))


def _plan(call: Call, rows: int) -> Any:
    options, ranks = call.options, call.ranks
    kind = MixerKind(options.mixer, options.settings, call.sequences, ranks.size, ranks.rank)
    recent_mixers.append(kind)
    layout = None if call.layout is None else content_of(call.layout)
    return kind.find_plan(content_of(call.mask), layout, rows // call.sequences)


def _facts(call: Call, x: Tensor) -> Facts:
    options = call.options
    settings = MIXERS[options.mixer].Settings(*options.settings)._asdict()
    settings.pop("tp_group", None)  # Each CP rank has its own.
    return {
        **facts_of_batch(call.mask, "none" if call.layout is None else call.layout),
        "function": options.mixer,
        **settings,
        "batch": call.sequences,
        "dtype": x.dtype,
        "scale": call.scale,
        "needs_grad": options.needs_grad,
        "compiled": options.is_traced,  # Its backward sends more.
    }


@contextmanager
def _running(call: Call, plan: Any, facts: Facts, like: Tensor) -> Iterator[int | None]:
    with on_device_of(like), torch.autocast(like.device.type, enabled=False):
        wait_for_tables(like.device)
        if is_capturing():
            keep_for_replay(plan)
        with compared(call.ranks, call.options.check_ranks, facts, like.device) as number:
            yield number


def forward(x: list[Tensor], call: Call) -> tuple[list[Tensor], Tensor, list[Tensor | None]]:
    """The outputs, the call's number on its group, and what backward needs."""
    mixer = MIXERS[call.options.mixer]
    with sharing_errors(call.ranks, call.options.check_ranks):
        plan = _plan(call, len(x[0]))
        if hasattr(mixer, "check_values") and (call.options.check_ranks or not x[0].is_cuda):
            mixer.check_values(x, plan)
    facts = _facts(call, x[0]) if call.ranks.size > 1 else {}
    with _running(call, plan, facts, x[0]) as number:
        outputs, saved = mixer.forward(x, plan, call.scale, call.ranks.groups.keys)
    return outputs, torch.full((), number or 0, dtype=torch.int64, device="cpu"), saved


def backward(
    saved: Sequence[Any], dout: Tensor, call: Call, number: Tensor, first_run: Tensor | None
) -> list[Tensor]:
    """A traced call saves only its operands, and so runs its forward again.

    `first_run` is the number that the forward had, before any recompute gave it another.
    """
    mixer, plan = MIXERS[call.options.mixer], _plan(call, len(dout))
    facts = backward_of(int(number), None if first_run is None else int(first_run))
    given = plan, call.scale, call.ranks.groups.keys
    with _running(call, plan, facts, dout):
        if call.options.is_traced:
            outputs, made = mixer.forward(list(saved), *given)
            saved = made + outputs[: form_of(saved, call.options).saves_output]
        return mixer.backward(list(saved), dout, *given)
