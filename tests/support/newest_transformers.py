"""Ranks with the release of transformers whose sparse models we serve, whatever is in use."""

import sys
from importlib.metadata import version

from tests.support.megatron_core.releases import wheel
from tests.support.ranks import Pool

RELEASE = "5.27.1"
PACKAGES = {"transformers": RELEASE, "huggingface-hub": "2.8.0", "truststore": "0.10.5"}
PACKAGES |= dict.fromkeys(("httpx2", "httpcore2"), "2.18.4")


def _with_path(place, folders, function, *arguments):
    sys.path[:0] = [x for x in folders if x not in sys.path]
    import transformers

    assert transformers.__version__ == RELEASE
    transformers.logging.set_verbosity_error()
    return function(place, *arguments)


class NewestPool(Pool):
    """A function's module must not import transformers at its top."""

    def run(self, size, function, *arguments):
        missing = {} if version("transformers") == RELEASE else PACKAGES
        folders = [str(wheel(*package)) for package in missing.items()]
        return super().run(size, _with_path, folders, function, *arguments)
