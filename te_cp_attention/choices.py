"""The names that settings may take."""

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
