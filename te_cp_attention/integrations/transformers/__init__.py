"""Hugging Face's decoder models, through `attn_implementation="te_cp"`."""

from .labels import shift_labels
from .model import set_context_parallel_group
from .registration import register

__all__ = ["register", "set_context_parallel_group", "shift_labels"]
