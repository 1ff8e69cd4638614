"""The features, each as a case. The comparison with TransformerEngine uses them too."""

from typing import NamedTuple

from tests.support.cases import LAYOUTS, case_for

DENSE = ("bshd", "sbhd")
FAST_KERNELS = {"cudnn", "cudnn-intervals", "torch-flash", *(f"flash-attn-{n}" for n in (2, 3, 4))}

RIGHT_PADDED = ((0, 48, 48), (0, 29, 48), (0, 2, 48))
LEFT_PADDED = ((0, 48, 48), (19, 29, 48), (7, 30, 48))
PADDED_KEYS = ((0, 31, 72), (0, 72, 72), (0, 50, 72))
MORE_KEYS, FEWER_KEYS = ((0, 72, 72),) * 2, ((0, 24, 24),) * 2
# Against `cases.PACK`: more keys, fewer, keys without queries, queries without keys, and equal.
PACKED_KEYS = ((0, 70, 72), (0, 9, 24), (0, 5, 24), (0, 0, 0), (0, 67, 72))
# No length divides, one document is long, and some have one token or none.
UNPADDED = ((0, 1, 1), (0, 101, 101), (0, 0, 0), (0, 13, 13), (0, 31, 37), (0, 1, 1), (0, 35, 35))


class Feature(NamedTuple):
    options: dict
    layouts: tuple = LAYOUTS
    fast: bool = True  # must not run on plain torch on a GPU

    def case(self, layout):
        cross = {"keys": PACKED_KEYS} if layout == "thd" and "keys" in self.options else {}
        return case_for(layout, **self.options | cross)


def feature(layouts=LAYOUTS, fast=True, **options):
    return Feature(options, layouts, fast)


_BY_MASK = {"lengths_from": "attention_mask"}
_POST = {"bias": "post_scale_bias"}
FEATURES = {
    "padding": feature(DENSE, mask="padding", queries=RIGHT_PADDED),
    "padding mask": feature(DENSE, mask="padding_causal", queries=RIGHT_PADDED, **_BY_MASK),
    "left padding": feature(
        DENSE, mask="padding_causal", queries=LEFT_PADDED, window=(9, 0), **_BY_MASK
    ),
    "padded cross": feature(
        DENSE, mask="padding", queries=LEFT_PADDED, keys=PADDED_KEYS, **_BY_MASK
    ),
    "padded bottom right": feature(
        DENSE, mask="padding_causal_bottom_right", queries=RIGHT_PADDED, keys=PADDED_KEYS
    ),
    "cross": feature(mask="no_mask", keys=MORE_KEYS),
    "top left": feature(keys=MORE_KEYS),
    "top left, fewer keys": feature(DENSE, keys=FEWER_KEYS),
    "bottom right": feature(mask="causal_bottom_right", keys=MORE_KEYS),
    "bottom right, fewer keys": feature(DENSE, mask="causal_bottom_right", keys=FEWER_KEYS),
    "two-sided window": feature(mask="no_mask", window=(7, 4)),
    "window at bottom right": feature(mask="no_mask", window=(7, 4), keys=MORE_KEYS),
    "window at top left": feature(
        mask="no_mask", window=(7, 4), keys=FEWER_KEYS, bottom_right=False
    ),
    "arbitrary": feature(DENSE, mask="arbitrary", bias_shape="b1ss"),
    "arbitrary per head, window": feature(
        DENSE, mask="arbitrary", bias_shape="bhss", window=(20, 9)
    ),
    "post bias": feature(DENSE, **_POST),
    "post bias bhss": feature(DENSE, mask="no_mask", bias_shape="bhss", **_POST),
    "post bias b1ss": feature(DENSE, bias_shape="b1ss", **_POST),
    "post bias 11ss, window": feature(DENSE, bias_shape="11ss", window=(9, 0), **_POST),
    "post bias 111s": feature(DENSE, bias_shape="111s", **_POST),
    "post bias, padding": feature(
        DENSE, mask="padding_causal", queries=LEFT_PADDED, **_POST, **_BY_MASK
    ),
    "post bias, padded cross": feature(
        DENSE, mask="padding_causal_bottom_right", queries=RIGHT_PADDED, keys=PADDED_KEYS, **_POST
    ),
    "pre bias": feature(DENSE, fast=False, bias="pre_scale_bias", softcap=3.0),
    "alibi": feature(fast=False, bias="alibi", heads=(6, 2)),
    "alibi per sequence": feature(
        fast=False, mask="no_mask", bias="alibi", bias_shape="bh", keys=MORE_KEYS
    ),
    "softcap": feature(fast=False, softcap=50.0, magnitude=40.0, window=(9, 0)),
    "off-by-one": feature(softmax="off-by-one"),
    "learnable sinks": feature(softmax="learnable"),
    "max logit": feature(max_logit=True),
    "max logit, bias, sinks": feature(DENSE, max_logit=True, softmax="learnable", **_POST),
    "scale": feature(scale=0.03),
    "gpt-oss": feature(window=(18, 0), softmax="learnable", heads=(8, 1), dims=(64, 64)),
    "DeepSeek": feature(heads=(4, 4), dims=(192, 128)),
    "MLA with GQA": feature(heads=(8, 2), dims=(192, 128)),
    "wider V": feature(dims=(64, 192)),
    "Gemma": feature(window=(18, 0), dims=(256, 256)),
    "Gemma 2": feature(fast=False, window=(18, 0), dims=(256, 256), softcap=50.0, magnitude=20.0),
    "head size 8": feature(dims=(8, 8)),
    "head size 21": feature(dims=(21, 13)),
    "head size 512": feature(fast=False, dims=(512, 512)),
    "qkv_layer": feature(strides="qkv_layer", heads=(4, 4)),
    "kv_layer": feature(strides="kv_layer"),
    "checkpoint": feature(checkpoint=True, softmax="learnable"),
    "deterministic": feature(deterministic=True),
    "contiguous": feature(shards="contiguous"),
    "contiguous window": feature(shards="contiguous", window=(15, 0)),
    "contiguous padding": feature(
        DENSE, shards="contiguous", mask="padding_causal", queries=RIGHT_PADDED
    ),
}
