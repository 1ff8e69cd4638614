"""The benchmark's cases."""

from functools import partial

from ...layout import BALANCED
from ..workload import K, Workload
from . import patterns

_pack = partial(Workload, layout=BALANCED)

TABLE = (
    Workload("causal 32k", 32 * K),
    Workload("causal 64k", 64 * K),
    Workload("causal 128k", 128 * K),
    Workload("causal 64k, 8/1 heads", 64 * K, (8, 1)),
    Workload("window 4096 of 128k", 128 * K, window=4096),
    Workload("window 4096 of 128k, 8/1", 128 * K, (8, 1), window=4096),
    Workload("window 128 of 64k", 64 * K, window=128),
    _pack("packed 64k, median 2k", 64 * K, median_document=2000),
    _pack("packed 64k, median 500", 64 * K, median_document=500),
    _pack("packed 128k, median 2k, 8/1", 128 * K, (8, 1), median_document=2000),
)
# Lengths as users have them, of which zigzag must pad nearly all.
REAL_PACKS = (
    _pack("short 64k", 64 * K, median_document=500, rounded=False),
    _pack("short 128k, 8/1", 128 * K, (8, 1), median_document=500, rounded=False),
    _pack("web 64k", 64 * K, web=True),
    _pack("web 128k, 8/1", 128 * K, (8, 1), web=True),
)
_pictures = partial(_pack, tokens=128 * K, median_document=4000, pattern=patterns.image_spans)
MASKS = (
    _pictures("image spans"),
    _pictures("image spans, window 1024", window=1024),
    _pack("chunks of 8192", 128 * K, median_document=16000, pattern=patterns.chunks),
    _pack("shared prefixes", 128 * K, pattern=patterns.shared_prefixes),
    Workload("block-causal video", 128 * K, pattern=patterns.video),
)
OTHER_SHAPES = (
    Workload("causal 16k, CP=2", 16 * K, cp_size=2),
    _pack("packed 16k, median 500, CP=2", 16 * K, median_document=500, cp_size=2),
    Workload("causal 64k, CP=16", 64 * K, cp_size=16),
    _pack("packed 128k, median 2k, CP=16", 128 * K, median_document=2000, cp_size=16),
    Workload("causal 16k, batch 4", 16 * K, batch=4),
    Workload("causal 32k, MHA", 32 * K, (32, 32)),
    Workload("causal 32k, 192/128", 32 * K, (16, 16), dims=(192, 128)),
    _pack("packed 64k, one of 48k", 64 * K, median_document=300, long_document=48 * K),
    _pack("one document of 32k", 32 * K, median_document=1, long_document=32 * K),
    _pack("web 64k, window 1024", 64 * K, window=1024, web=True),
    _pack("web 32k, CP=4", 32 * K, web=True, cp_size=4),
    _pack("web 16k, CP=2", 16 * K, web=True, cp_size=2),
    _pack("web 64k, 8/2 heads", 64 * K, (8, 2), web=True),
    _pack("web 32k, 8/2 heads, CP=2", 32 * K, (8, 2), web=True, cp_size=2),
    _pack("web 128k, CP=32", 128 * K, web=True, cp_size=32),
)
