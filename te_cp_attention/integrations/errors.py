"""The error that `run` turns into its exit status."""

FAILURE_STATUS = 2


class SwitchError(RuntimeError):
    """`cp_attention` is enabled, but no layer uses it, or something cannot follow it."""
