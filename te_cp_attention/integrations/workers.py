"""Hand the switches down to the Python processes that this one starts, and learn if one was used.

Lightning, NeMo-Run, torchrun, accelerate and `multiprocessing` each start workers in their own way,
but all pass on the environment. It carries the settings, and a `sitecustomize` module that applies
them. The launcher is the process that first turned a switch on. All switches share its settings,
and one file that tells it of a model that was built anywhere on its host.
"""

import atexit
import dataclasses
import json
import logging
import os
import sys
import tempfile
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..config import Config, ConfigError, load_config
from .errors import FAILURE_STATUS, SwitchError

VARIABLE = "TE_CP_SWITCH"
AUTOMODEL, MEGATRON, TRAINERS = "automodel", "megatron", "trainers"
_SITE = str(Path(__file__).with_name("worker_site"))


@dataclass
class Handover:
    settings: Config
    switches: set[str]
    launcher_pid: int
    marker: Path  # exists once a process has built a model
    is_used_here: bool = False

    def is_launcher(self) -> bool:
        return os.getpid() == self.launcher_pid

    def mark_used(self) -> None:
        self.is_used_here = True
        with suppress(FileNotFoundError):  # another host may lack the launcher's folder
            self.marker.touch()

    def is_used(self) -> bool:
        return self.is_used_here or self.marker.exists()

    def remove_marker(self) -> None:
        if self.is_launcher():
            self.marker.unlink(missing_ok=True)


_handover: Handover | None = None
# For each switch that is on in this process, what raises SwitchError if it came to nothing.
_checks: dict[str, Callable[[], None]] = {}


def _current() -> Handover | None:
    if _handover is not None or VARIABLE not in os.environ:
        return _handover
    settings, switches, launcher_pid, marker = json.loads(os.environ[VARIABLE])
    return Handover(load_config(settings), set(switches), launcher_pid, Path(marker))


def inherited(switch: str) -> Config | None:
    handover = _current()
    return handover.settings if handover is not None and switch in handover.switches else None


def refuse_other_settings(switch: str, settings: Config) -> None:
    handover = _current()
    if handover is None or handover.settings == settings:
        return
    if settings.enabled or switch in handover.switches:
        raise ConfigError(
            f"cp_attention is already on with {handover.settings}, and cannot also be {settings}. "
            "Give the block in one place, or call disable() first."
        )


def hand_down(switch: str, settings: Config, check: Callable[[], None]) -> Handover:
    """If `check` raises SwitchError when the process ends, that sets its exit status."""
    global _handover
    marker = Path(tempfile.gettempdir(), f"te-cp-attention-{uuid.uuid4().hex}")
    _handover = _current() or Handover(settings, set(), os.getpid(), marker)
    _handover.switches.add(switch)
    _export(_handover)
    if not _checks:
        atexit.register(_at_exit)
    _checks[switch] = check
    return _handover


def stop_handing_down(switch: str) -> None:
    global _handover
    if (handover := _current()) is None:
        return
    handover.switches.discard(switch)
    _export(handover)
    if not handover.switches:
        handover.remove_marker()
    _checks.pop(switch, None)
    if not _checks:
        _handover = None
        atexit.unregister(_at_exit)


def _export(handover: Handover) -> None:
    before = os.environ.pop("PYTHONPATH", None)
    paths = [path for path in before.split(os.pathsep) if path != _SITE] if before else []
    os.environ.pop(VARIABLE, None)
    if handover.switches:
        settings, switches = dataclasses.asdict(handover.settings), sorted(handover.switches)
        fields = settings, switches, handover.launcher_pid, str(handover.marker)
        os.environ[VARIABLE] = json.dumps(fields)
        paths.insert(0, _SITE)
    if paths:
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)


def _at_exit() -> None:
    failure = None
    try:
        if not hasattr(sys, "last_value"):  # an uncaught exception has the last word
            for check in _checks.values():
                check()
    except SwitchError as error:
        failure = error
    if _handover is not None:
        _handover.remove_marker()
    if failure is not None:
        print(f"te-cp-attention: {failure}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        logging.shutdown()
        os._exit(FAILURE_STATUS)  # the only way for an exit handler to set the status
