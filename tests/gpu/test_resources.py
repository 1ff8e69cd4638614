"""What only a GPU has: a 32-bit reach, a cache of cuDNN graphs, and a host that can wait for it."""

import numpy as np
import pytest
import torch

from te_cp_attention import DotProductAttention
from te_cp_attention.adapters import cudnn
from te_cp_attention.backends import cudnn_geometry
from te_cp_attention.backends.selection import record_kernels
from te_cp_attention.tools.bench.link import replayed_rank
from te_cp_attention.tools.bench.measure import AUTO
from te_cp_attention.tools.bench.steps import Step
from te_cp_attention.tools.workload import Workload
from te_cp_attention.uploads import on_device
from tests.distributed.test_field_cases import pack
from tests.support.cases import (
    Case,
    case_for,
    check_alone,
    functions_called,
    local_call,
    module_for,
)
from tests.support.features import FAST_KERNELS


@pytest.mark.xdist_group("much memory")
def test_tensors_past_a_kernels_32_bit_reach_are_split(target):
    count, length, heads = 1040, 512, 32  # 2.18e9 elements in Q
    q = torch.randn(
        count * length, heads, 128, device="cuda", dtype=target.dtype, requires_grad=True
    )
    k, v = (torch.randn_like(q[:, :2], requires_grad=True) for _ in range(2))
    module = DotProductAttention(
        heads, 128, 2, qkv_format="thd", attn_mask_type="padding_causal", backend=target.backend
    )

    def last_document(q, k, v):
        offsets = torch.arange(0, len(q) + 1, length, dtype=torch.int32, device="cuda")
        out = module(q, k, v, cu_seqlens_q=offsets, cu_seqlens_kv=offsets)
        grads = torch.autograd.grad(out, (q, k, v), q.detach().flatten(1))
        return [x[-length:].detach().float() for x in (out, *grads)]

    with record_kernels() as kernels, functions_called() as called:
        found = last_document(q, k, v)
    assert "of_queries" in called and set(kernels) <= FAST_KERNELS
    for value, wanted in zip(
        found, last_document(q[-length:], k[-length:], v[-length:]), strict=True
    ):
        assert (value - wanted).norm() < torch.finfo(target.dtype).eps * wanted.norm()
    del q, k, v
    torch.cuda.empty_cache()


@pytest.mark.parametrize("layout", ["sbhd", "thd"])
def test_changing_lengths_stop_building_cudnn_graphs(target, layout, monkeypatch):
    if isinstance(cudnn.versions(), str):
        pytest.skip(cudnn.versions())
    monkeypatch.setattr(cudnn_geometry, "_exact_shapes", set())
    monkeypatch.setattr(cudnn_geometry, "EXACT_DENSE_SHAPES", 2)
    target, builds = target._replace(backend="fused", stretch=1), []
    for length in range(780, 1020, 10):
        queries = pack([length] * 2 if layout == "sbhd" else [length, length - 500, 500])
        check_alone(Case(layout, queries=queries), target)
        builds.append(cudnn.graph_for.cache_info().misses)
    assert builds[3] == builds[-1]


@pytest.mark.parametrize("layout", ["sbhd", "thd"])
def test_later_layers_never_wait_for_the_device(target, layout):
    case = case_for(layout).on(target)
    leaves, arguments, dout = local_call(case, target)
    layers = [module_for(case, target, attention_dropout=0.1) for _ in range(3)]
    layers[0](**arguments).backward(dout)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for layer in layers:
            layer(**arguments).backward(dout)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert leaves["q"].grad.isfinite().all()


@pytest.mark.xdist_group("much memory")
def test_after_the_first_pack_no_graph_or_row_kernel_is_built():
    from te_cp_attention.rowops import in_triton

    if isinstance(cudnn.versions(), str):
        pytest.skip(cudnn.versions())
    kernels = [getattr(in_triton, f"_{x}") for x in ("take", "put", "merge", "spread", "collect")]
    workload = Workload("web", 16384, (8, 2), web=True, layout="balanced", cp_size=4)
    with replayed_rank(4, 1, 350) as group:
        step, built = Step.of(workload, AUTO, group, backend="fused"), []
        for seed in range(40):
            step.prepared(seed, layers=1)()
            row_kernels = [len(x.device_caches[0][0]) for x in kernels]
            built.append((cudnn.graph_for.cache_info().misses, row_kernels))
    assert built[0] == built[-1]


def test_a_pack_runs_on_hoppers_own_forward_kernel(target):
    if isinstance(cudnn.versions(), str) or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs cuDNN on sm90")
    target = target._replace(backend="fused")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        check_alone(case_for("thd"), target)
    forwards = [event.name for event in profile.events() if "fprop" in event.name]
    assert forwards and all("wgmma" in name for name in forwards)


@pytest.mark.parametrize("count", [5, 1 << 14, 1 << 20])
def test_an_upload_does_not_wait_for_the_device(count):
    device, values = torch.device("cuda", 0), np.arange(count, dtype=np.int32)
    on_device(values.copy(), device)
    torch.cuda._sleep(4 * 10**9)
    busy = torch.cuda.current_stream().record_event()
    copies = [on_device(values.copy(), device) for _ in range(8)]
    assert not busy.query()
    assert all(np.array_equal(x.cpu(), values) for x in copies)
