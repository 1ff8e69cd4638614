"""Import the real config and spec code of Bridge, NeMo and NeMo-Run without their heavy needs.

Each caller names what is not real. A *stand-in* is a module that makes up an empty class for any
name. A *bare* package is the real one without its `__init__.py`, which would import every model.
"""

import importlib.machinery
import sys
import types


class _Anything(type):
    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return _empty_class(name)

    def __getitem__(cls, _):
        return cls


def _empty_class(name):
    return _Anything(name, (), {"__init__": lambda *_, **__: None, "__call__": lambda _, x: x})


class _StandIn(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, _empty_class(name))
        return getattr(self, name)


class _Importer:
    def __init__(self, stand_ins, bare):
        self.stand_ins, self.bare = stand_ins, bare

    def find_spec(self, name, path=None, target=None):
        if name in self.bare:
            spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
            real = importlib.machinery.PathFinder.find_spec(name, path)
            spec.submodule_search_locations = list(real.submodule_search_locations)
            return spec
        if any(f"{name}.".startswith(f"{stand_in}.") for stand_in in self.stand_ins):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _StandIn(spec.name)

    def exec_module(self, module):
        pass


def install(stand_ins, bare=""):
    """Both are module names, separated by white space."""
    sys.meta_path.insert(0, _Importer(stand_ins.split(), bare.split()))
