"""The names that settings may take, and the error for any other."""

from collections.abc import Sequence
from difflib import get_close_matches

BACKENDS = ("auto", "fused", "flash", "sdpa")
CP_COMM_TYPES = ("auto", "p2p", "all_gather", "a2a", "a2a+p2p")
QKV_FORMATS = ("sbhd", "bshd", "thd")
MASK_TYPES = (
    "no_mask",
    "padding",
    "causal",
    "padding_causal",
    "causal_bottom_right",
    "padding_causal_bottom_right",
    "arbitrary",
)
BIAS_TYPES = ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi")
SOFTMAX_TYPES = ("vanilla", "off-by-one", "learnable")


def choose(name: str, value: object, choices: Sequence[str]) -> str:
    """Return `value` if it is one of `choices`."""
    if isinstance(value, str) and value in choices:
        return value
    nearest = get_close_matches(str(value).lower(), choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise ValueError(f"{name}={value!r} is unknown. Use one of: {', '.join(choices)}.{hint}")
