"""Whether a switch deals steps, and has seen one. Without that, its key would do nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from te_cp_attention.integrations.megatron.steps.objections import cannot_deal


@dataclass
class _Progress:
    is_dealing: bool = False
    is_in_step: bool = False
    has_trained: bool = False
    has_evaluated: bool = False


_progress = _Progress()


@contextmanager
def awaiting_steps(is_dealing: bool) -> Iterator[None]:
    vars(_progress).update(vars(_Progress(is_dealing)))
    try:
        yield
    finally:
        _progress.is_dealing = False


@contextmanager
def in_step(is_training: bool) -> Iterator[None]:
    _progress.is_in_step = True
    _progress.has_trained |= is_training
    _progress.has_evaluated |= not is_training
    try:
        yield
    finally:
        _progress.is_in_step = False


def require_the_switch() -> None:
    if not _progress.is_dealing:
        what = "the switch is not on with it, and an attention layer alone sees no whole step"
        raise cannot_deal(what, "Launch through `run` or call enable(config)")


def require_a_step(is_training: bool) -> None:
    """Once a step was dealt, a layer may also run by itself, as when a CUDA graph is captured."""
    require_the_switch()
    is_evaluation = _progress.has_evaluated and not is_training
    if not (_progress.is_in_step or _progress.has_trained or is_evaluation):
        raise cannot_deal(
            "the model ran outside Megatron's schedules, where no batch is dealt",
            "Call get_forward_backward_func() after the switch is on, and train through its result",
        )
