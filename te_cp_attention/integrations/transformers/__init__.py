"""Hugging Face's decoder models, through `attn_implementation="te_cp"`."""

from .attention import register
from .labels import shift_labels
from .model import set_context_parallel_group

__all__ = ["register", "set_context_parallel_group", "shift_labels"]
