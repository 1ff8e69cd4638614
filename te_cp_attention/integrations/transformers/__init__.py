"""Hugging Face's models, through `attn_implementation="te_cp"`, and the switch for its trainers."""

from .labels import shift_labels
from .log_probs import token_log_probs
from .model import set_context_parallel_group
from .registration import register
from .trainers import SwitchError, disable, enable

__all__ = [
    "SwitchError",
    "disable",
    "enable",
    "register",
    "set_context_parallel_group",
    "shift_labels",
    "token_log_probs",
]
