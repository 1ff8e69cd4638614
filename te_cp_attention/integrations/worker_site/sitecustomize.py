"""Turn a switch on in a worker, if it ever imports Megatron, Automodel or transformers' models.

Every Python process below the launcher runs this at start-up, so it imports nothing heavy.
"""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_MEGATRON = "te_cp_attention.integrations.megatron.switch"
_TRAINERS = "te_cp_attention.integrations.transformers.trainers.switch"
# Every module that a switch patches is listed, since it cannot patch one that is half imported.
_SWITCH_FOR_IMPORT = {
    "megatron": _MEGATRON,
    "nemo_automodel": "te_cp_attention.integrations.automodel.switch",
    "transformers.modeling_utils": _TRAINERS,
    "transformers.trainer": _TRAINERS,
    "trl.trainer.sft_trainer": _TRAINERS,
}


class _Watcher:
    def __init__(self) -> None:
        self.waiting = set(_SWITCH_FOR_IMPORT.values())

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        switch = _SWITCH_FOR_IMPORT.get(name)
        if switch is None or switch not in self.waiting:
            return None
        self.waiting.remove(switch)
        if importlib.util.find_spec("te_cp_attention") is None:  # a checkout, not installed
            sys.path.append(os.path.normpath(os.path.join(_HERE, *[os.pardir] * 3)))
        importlib.import_module(switch).enable_as_inherited()
        # The switch may wait for this very import, and the search in progress would miss that.
        return importlib.util.find_spec(name)


def _run_the_hidden_sitecustomize() -> None:
    others = [path for path in sys.path if os.path.abspath(path) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Watcher())
    _run_the_hidden_sitecustomize()
