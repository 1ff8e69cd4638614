"""NeMo Automodel's recipes. Its sharder cuts each pack by a `Partition`, and the layers get it."""

from .switch import disable, enable

__all__ = ["disable", "enable"]
