"""Hand the switch down to the Python processes that this one starts.

Lightning, NeMo-Run and `multiprocessing` each start workers in their own way, but all pass on the
environment. It carries the settings, and a `sitecustomize` module that applies them.
"""

import dataclasses
import json
import os
import tempfile
import uuid
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from te_cp_attention.config import Config, load_config

VARIABLE = "TE_CP_SWITCH"
_SITE = str(Path(__file__).with_name("worker_site"))


@dataclass(frozen=True)
class Handover:
    settings: Config
    launcher_pid: int
    receipt: Path  # exists once a worker has built a model

    def is_launcher(self) -> bool:
        return os.getpid() == self.launcher_pid

    def sign_receipt(self) -> None:
        if not self.is_launcher():
            with suppress(FileNotFoundError):  # another host may lack the launcher's folder
                self.receipt.touch()


def inherited() -> Handover | None:
    if VARIABLE not in os.environ:
        return None
    settings, launcher_pid, receipt = json.loads(os.environ[VARIABLE])
    return Handover(load_config(settings), launcher_pid, Path(receipt))


def hand_down(settings: Config, undo: ExitStack) -> Handover:
    receipt = Path(tempfile.gettempdir(), f"te-cp-attention-{uuid.uuid4().hex}")
    os.environ[VARIABLE] = json.dumps([dataclasses.asdict(settings), os.getpid(), str(receipt)])
    os.environ["PYTHONPATH"] = os.pathsep.join([_SITE, *_other_paths()])
    undo.callback(receipt.unlink, missing_ok=True)
    return Handover(settings, os.getpid(), receipt)


def stop_handing_down() -> None:
    if os.environ.pop(VARIABLE, None) is None:
        return
    if paths := _other_paths():
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    else:
        os.environ.pop("PYTHONPATH", None)


def _other_paths() -> list[str]:
    paths = os.environ.get("PYTHONPATH")
    return [path for path in paths.split(os.pathsep) if path != _SITE] if paths else []
