"""Spare the tests the minutes in which Triton compiles many variants, to choose fast ones."""

import math
from functools import cache


@cache
def skip_tuning():
    """For this process. The smallest variant surely fits."""
    from triton.runtime.autotuner import Autotuner

    def size(config):
        blocks = math.prod(x for x in config.kwargs.values() if type(x) is int)
        return blocks, config.num_stages, abs(config.num_warps - 4)

    candidates = Autotuner.prune_configs
    Autotuner.prune_configs = lambda tuner, kwargs: [min(candidates(tuner, kwargs), key=size)]
