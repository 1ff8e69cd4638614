"""The benchmark's cases."""

from ..workload import K, Workload

TABLE = (
    Workload("causal 32k", 32 * K),
    Workload("causal 64k", 64 * K),
    Workload("causal 128k", 128 * K),
    Workload("causal 64k, 8/1 heads", 64 * K, (8, 1)),
    Workload("window 4096 of 128k", 128 * K, window=4096),
    Workload("window 4096 of 128k, 8/1", 128 * K, (8, 1), window=4096),
    Workload("window 128 of 64k", 64 * K, window=128),
    Workload("packed 64k, median 2k", 64 * K, median_document=2000),
    Workload("packed 64k, median 500", 64 * K, median_document=500),
    Workload("packed 128k, median 2k, 8/1", 128 * K, (8, 1), median_document=2000),
)
OTHER_SHAPES = (
    Workload("causal 16k, CP=2", 16 * K, cp_size=2),
    Workload("packed 16k, median 500, CP=2", 16 * K, median_document=500, cp_size=2),
    Workload("causal 64k, CP=16", 64 * K, cp_size=16),
    Workload("packed 128k, median 2k, CP=16", 128 * K, median_document=2000, cp_size=16),
    Workload("causal 16k, batch 4", 16 * K, batch=4),
    Workload("causal 32k, MHA", 32 * K, (32, 32)),
    Workload("causal 32k, 192/128", 32 * K, (16, 16), dims=(192, 128)),
    Workload("packed 64k, one of 48k", 64 * K, median_document=300, long_document=48 * K),
)
