"""Stock scripts of `Trainer` and TRL on our attention.

Under context parallelism (CP) a trainer is not taught about shards. It sees its CP group as one
data-parallel rank (`replicas`), whose model takes whole batches and returns whole results
(`calls`). Its own code for losses, metrics and evaluation then holds as it is.
"""

from ...errors import SwitchError
from .switch import disable, enable

__all__ = ["SwitchError", "disable", "enable"]
