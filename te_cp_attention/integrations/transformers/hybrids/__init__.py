"""Run a hybrid model's mixers, its convolutions and recurrences, through `convolve` and `recur`.

A mixer gets its batch as attention does: on its mask, which a checkpointed layer keeps. `masks.py`
makes that mask, `calls.py` takes it from the mixer's call, and `functions.py` holds what the mixer
then calls. `patches.py` puts all three into the model's source file.
"""

from .patches import take_over_mixers

__all__ = ["take_over_mixers"]
