"""Turn the switch on in a worker, if it ever imports Megatron.

Every Python process below the launcher runs this at start-up, so it imports nothing heavy.
"""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


class _MegatronWatcher:
    waiting = True

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name != "megatron" or not self.waiting:
            return
        self.waiting = False
        if importlib.util.find_spec("te_cp_attention") is None:  # a checkout, not installed
            sys.path.append(os.path.normpath(os.path.join(_HERE, *[os.pardir] * 4)))
        from te_cp_attention.integrations.megatron.switch import enable_as_inherited

        enable_as_inherited()


def _run_the_hidden_sitecustomize() -> None:
    others = [path for path in sys.path if os.path.abspath(path) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _MegatronWatcher())
    _run_the_hidden_sitecustomize()
