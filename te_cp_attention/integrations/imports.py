"""Wait for a module to be imported, and replace functions that others have imported."""

import importlib.util
import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Function = Callable[..., Any]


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


def replace_everywhere(functions: dict[Function, Function], undo: ExitStack) -> None:
    rebind(functions)
    undo.callback(rebind, {new: old for old, new in functions.items()})


def rebind(functions: dict[Function, Function]) -> None:
    """In every module, since Megatron and the script may have imported them by name already."""
    by_id = {id(old): new for old, new in functions.items()}  # Not every global can be hashed.
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # without waking a lazy module
            names.update({k: by_id[id(v)] for k, v in list(names.items()) if id(v) in by_id})
