"""Wait for a module to be imported."""

import importlib.util
import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(name: str, action: Callable[[], None], undo: ExitStack) -> None:
    """Run `action` once `name` is imported, by someone else.

    A script may set variables that Megatron and TE read on import, or choose its own Megatron.
    """
    if name in sys.modules:
        action()
        return
    watcher = _ImportWatcher(name, action)
    sys.meta_path.insert(0, watcher)
    undo.callback(sys.meta_path.remove, watcher)


class _ImportWatcher:
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self.name, self.action, self.searching = name, action, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_then_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # an archive's modules share one loader
                    self.action()

            spec.loader.exec_module = execute_then_act
        return spec
