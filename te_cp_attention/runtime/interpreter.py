"""Run a program's forward or backward.

The first pass over tensors of one layout *binds* each step: it picks the kernel, and works out the
views and indices. Later passes call what was bound, so they cost little more than their launches.
"""

from collections.abc import Collection, Hashable

from torch import Tensor

from ..capture import is_capturing, keep_for_replay
from ..plan.program import GIVEN, SEED, Place, Step
from ..streams import wait_for_tables
from .steps import BINDERS, upload_indices
from .views import Action, Setting, Slots

_MOST_LAYOUTS = 32


def _last_uses(steps: list[Step], results: Collection[int]) -> list[list[int]]:
    """For each step, the buffers that can be freed after it."""
    last = {x.buffer: at for at, step in enumerate(steps) for x in step if type(x) is Place}
    finished: list[list[int]] = [[] for _ in steps]
    for buffer, at in last.items():
        if buffer >= GIVEN and buffer not in results:
            finished[at].append(buffer)
    return finished


class Pass:
    """One list of steps, as it was bound for each layout of the tensors that it was given."""

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.bound: dict[Hashable, list[tuple[Action, list[int]]]] = {}

    def run(self, steps: list[Step], results: list[Place], slots: Slots) -> None:
        """`slots` holds the inputs, by buffer, and afterwards the `results` too."""
        wait_for_tables(self.setting.device)
        given = [x for buffer, x in slots.items() if isinstance(x, Tensor) and buffer != SEED]
        layout = tuple([(x.stride(), x.data_ptr() % 16) for x in given])
        actions = self.bound.get(layout)
        if actions is None:
            actions = self._bind_and_run(steps, results, slots)
            if len(self.bound) >= _MOST_LAYOUTS:
                self.bound.clear()
            self.bound[layout] = actions
        else:
            for action, finished in actions:
                action(slots)
                for buffer in finished:
                    del slots[buffer]
        if is_capturing():
            keep_for_replay(steps)
            keep_for_replay(actions)

    def _bind_and_run(
        self, steps: list[Step], results: list[Place], slots: Slots
    ) -> list[tuple[Action, list[int]]]:
        """In turn, since a step's views depend on the strides that earlier kernels chose."""
        actions, kept = [], {place.buffer for place in results}
        upload_indices(steps, self.setting.device)
        for step, finished in zip(steps, _last_uses(steps, kept), strict=True):
            action = BINDERS[type(step)](step, self.setting, slots)
            action(slots)
            for buffer in finished:
                del slots[buffer]
            actions.append((action, finished))
        return actions
