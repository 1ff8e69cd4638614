"""The choice of kernel. The hardware is a value, so every GPU generation is judged anywhere."""

import logging
import warnings
from unittest.mock import Mock, call

import pytest
import torch

from te_cp_attention import DotProductAttention
from te_cp_attention.adapters import cudnn
from te_cp_attention.backends import flash, selection
from te_cp_attention.backends.fused import CUDNN
from te_cp_attention.backends.hardware import Hardware
from te_cp_attention.backends.protocol import Request, Traits
from te_cp_attention.backends.selection import Allowed, NoKernelError, allowed_by
from te_cp_attention.backends.torch_ops import TORCH_FLASH
from te_cp_attention.plan.tile import Shape

SWITCHES = "NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN", "NVTE_UNFUSED_ATTN"


@pytest.fixture(autouse=True)
def with_cudnn_and_without_flash_attn(monkeypatch):
    monkeypatch.setattr(cudnn, "versions", lambda: cudnn.Versions("stand-in", 91900))
    for kernel in flash.FLASH_2, flash.FLASH_3, flash.FLASH_4:
        monkeypatch.setitem(vars(kernel), "loaded", "it is not installed")
    for name in SWITCHES:
        monkeypatch.delenv(name, raising=False)
    selection.forget_choices()
    yield
    selection.forget_choices()


def request(sm=90, dim=128, dtype=torch.bfloat16, release=(2, 11), batch=2, shape=None, **traits):
    hardware = (
        Hardware("rocm", (9, 4), release)
        if sm == "rocm"
        else Hardware("cuda", divmod(sm, 10), release)
    )
    shape = Shape(**{"rows": 1024, "keys": 1024, "causal": True} | (shape or {}))
    return Request(Traits(hardware, dtype, dim, dim, **traits), shape, batch, 8, 8)


def chosen(asked, backend="auto"):
    return selection.require_kernel(asked, allowed_by(backend)).name


PACKED = {"varlen": True, "sequences": 9}


@pytest.mark.parametrize(
    ("asked", "name"),
    [
        (request(75, dtype=torch.float16), "torch-efficient"),
        (request(75), "torch-blockwise"),
        (request(80), "cudnn"),
        (request(80, shape=PACKED), "torch-flash"),
        (request(80, shape=PACKED, release=(2, 4)), "torch-flash"),
        (request(80, shape=PACKED | {"sequences": 1 << 15}, release=(2, 6)), "torch-blockwise"),
        (request(80, shape=PACKED | {"sequences": 1 << 15}, release=(2, 7)), "torch-flash"),
        (request(80, dim=256), "torch-flash"),
        (request(86, dim=256), "torch-efficient"),
        (request(86, dim=256, needs_grad=False), "cudnn"),
        (request(89, dim=192), "torch-flash"),
        (request(90), "cudnn"),
        (request(90, dim=256, shape=PACKED), "cudnn"),
        (request(90, dim=512), "triton-wide"),
        (request(80, dim=512), "torch-efficient"),
        (request(90, dtype=torch.float32), "torch-efficient"),
        (request(90, shape={"windowed": True}), "cudnn"),
        (request(90, shape={"windowed": True, "square": False}), "torch-flash"),
        (request(90, shape={"windowed": True, "square": False}, needs_grad=False), "cudnn"),
        (request(90, shape=PACKED | {"square": False}, dropout=True), "torch-flash"),
        (request(90, deterministic=True), "cudnn"),
        (request(90, deterministic=True, shape=PACKED), "torch-flash"),
        (request(90, deterministic=True, shape={"rows": 16384, "keys": 16384}), "torch-flash"),
        (request(90, softcap=True), "torch-blockwise"),
        (request(90, shape={"rows": 1 << 24, "keys": 1 << 24}), "torch-blockwise"),
        (request(100, shape=PACKED), "cudnn"),
        (request(100, dim=256), "torch-flash"),
        (request(120, shape=PACKED), "torch-flash"),
        (request(120, dim=224), "torch-efficient"),
        (request("rocm", release=(2, 8)), "torch-blockwise"),
        (request("rocm", release=(2, 9), shape={"square": False}, dropout=True), "torch-flash"),
        (request("rocm", dim=512), "torch-flash"),
        (request("rocm", dim=520), "torch-blockwise"),
        (request("rocm", release=(2, 10), shape=PACKED), "torch-blockwise"),
        (request("rocm", shape=PACKED), "torch-flash"),
        (request("rocm", release=(2, 13), shape={"windowed": True}), "torch-blockwise"),
        (request("rocm", release=(2, 12), deterministic=True), "torch-blockwise"),
        (request("rocm", release=(2, 13), deterministic=True), "torch-flash"),
        (request("rocm", dtype=torch.float32), "torch-efficient"),
        (request("rocm", dtype=torch.float32, shape=PACKED), "torch-blockwise"),
        (request("rocm", dtype=torch.float64), "torch-blockwise"),
    ],
    ids=lambda value: value if isinstance(value, str) else str(value),
)
def test_the_first_kernel_without_an_objection_is_chosen(asked, name):
    assert chosen(asked) == name


def objections_of_cudnn(monkeypatch, version, asked, **traits):
    monkeypatch.setattr(cudnn, "versions", lambda: cudnn.Versions("stand-in", version))
    return " ".join(CUDNN.why_not(asked._replace(traits=asked.traits._replace(**traits))))


@pytest.mark.parametrize("dims", [(256, 128), (224, 96), (200, 72)], ids=str)
def test_cudnn_declines_the_head_sizes_whose_packed_gradients_are_wrong(monkeypatch, dims):
    sizes, packed = {"qk_dim": dims[0], "v_dim": dims[1]}, request(shape=PACKED)
    assert "gradients are wrong" in objections_of_cudnn(monkeypatch, 92500, packed, **sizes)
    assert not objections_of_cudnn(monkeypatch, 92501, packed, **sizes)
    assert not objections_of_cudnn(monkeypatch, 91900, packed, **sizes, needs_grad=False)
    assert not objections_of_cudnn(monkeypatch, 91900, request(), **sizes)
    # A single query would run as a pack.
    assert objections_of_cudnn(monkeypatch, 91900, request(shape={"rows": 1}), **sizes)


@pytest.mark.parametrize("sm", [100, 103])
def test_cudnn_trains_head_size_256_on_blackwell_from_9_23(monkeypatch, sm):
    def objections(frontend, library, **traits):
        monkeypatch.setattr(cudnn, "versions", lambda: cudnn.Versions(frontend, library))
        return " ".join(CUDNN.why_not(request(sm, dim=256, **traits)))

    assert "needs cuDNN 9.23" in objections("1.35.1", 92200)
    assert "needs cuDNN 9.23" in objections("1.23.0", 92300)
    assert "no deterministic backward" in objections("1.35.1", 92300, dropout=True)
    assert not objections("1.35.1", 92300)
    assert chosen(request(sm, dim=256)) == "cudnn"
    # That backward stores every score, so a pack goes to it only by name.
    packed = request(sm, dim=256, shape=PACKED)
    assert (chosen(packed), chosen(packed, "fused")) == ("torch-flash", "cudnn")


BIAS = {"bias": "post_scale_bias", "bias_dtype": torch.bfloat16}


@pytest.mark.parametrize(
    ("asked", "version", "words"),
    [
        (request(120, deterministic=True), 91900, "no deterministic backward"),
        (request(80, deterministic=True), 91900, "no deterministic backward"),
        (request(100, deterministic=True), 91800, "no deterministic backward"),
        (request(100, deterministic=True, dropout=True), 91900, "no deterministic backward"),
        (request(100, dropout=True, **BIAS), 91900, "dropout with a bias"),
        (request(90, deterministic=True, bias_needs_grad=True, **BIAS), 91900, "not deterministic"),
        (request(90, shape={"windowed": True, "keys": 2048}), 91400, "9.14.0"),
        (request(100, deterministic=True), 91801, None),
        (request(120, deterministic=True, needs_grad=False), 91900, None),
        (request(90, deterministic=True, **BIAS), 91900, None),
    ],
)
def test_cudnn_declines_what_is_recorded_as_faulty(monkeypatch, asked, version, words):
    found = objections_of_cudnn(monkeypatch, version, asked)
    assert words in found if words else not found


@pytest.mark.parametrize("engines", [None, [8, 20_500, 20_601, -1]], ids=["1.18", "1.30"])
def test_the_frontends_python_engines_are_not_used(engines):
    """A stand-in graph. Such an engine would refuse the addresses that we pass."""
    graph = Mock(spec=[] if engines is None else ["plans"])
    for name in "validate", "build_operation_graph", "create_execution_plans", "check_support":
        setattr(graph, name, Mock())
    graph.build_plans, graph.deselect_engines = Mock(), Mock()
    if engines:
        graph.plans = [Mock(engine_id=number) for number in engines]
        graph.get_plan_name_at_index = lambda at: f"engine {engines[at]}"
    cudnn.build_on_library_engines(graph, [])
    *_, choice, _, build = graph.mock_calls
    assert build == call.build_plans()
    assert (choice == call.deselect_engines(["engine 20500", "engine 20601"])) == bool(engines)


def test_only_the_bar_for_rows_without_keys_is_lifted():
    """A stand-in for the graph of frontend 1.35."""

    class Graph(Mock):
        plans = ()

        def _backend_engine_exclusions(self):
            return {9: "leaves O unwritten for zero-length KV in padded", 11: "a wrong O"}

    graph = Graph()
    cudnn.build_on_library_engines(graph, [])
    assert graph._backend_engine_exclusions() == {11: "a wrong O"}


@pytest.mark.parametrize(("batch", "tokens"), [(2, 1024), (1, 3)])
@pytest.mark.parametrize(("release", "dim"), [((2, 0), 80), ((2, 11), 80), ((2, 11), 224)], ids=str)
def test_a_forward_that_works_on_sm86_is_not_chosen_if_its_backward_fails(
    batch, tokens, release, dim
):
    options = {
        "dim": dim,
        "release": release,
        "batch": batch,
        "shape": {"rows": tokens, "keys": tokens},
    }
    assert chosen(request(86, **options, needs_grad=False), "sdpa") == "torch-flash"
    assert chosen(request(80, **options), "sdpa") == "torch-flash"
    if release > (2, 0) and dim == 80:  # That backward was widened to 192 in torch 2.1.
        assert chosen(request(86, **options), "sdpa") == "torch-flash"
        return
    assert chosen(request(86, **options), "sdpa") == "torch-efficient"
    (reason,) = TORCH_FLASH.why_not(request(86, **options))
    assert f"head size {dim}" in reason and "in backward on sm86" in reason


def test_without_the_frontend_dense_calls_use_torchs_cudnn_operator(monkeypatch):
    monkeypatch.setattr(cudnn, "versions", lambda: "nvidia-cudnn-frontend cannot be loaded")
    assert chosen(request(), "fused") == "torch-cudnn"
    with pytest.raises(NoKernelError, match="frontend cannot be loaded"):
        chosen(request(shape=PACKED), "fused")


@pytest.mark.parametrize(
    ("values", "backends"),
    [
        ("111", "fused flash sdpa"),
        ("100", "flash"),
        ("010", "fused"),
        ("001", "sdpa"),
        ("000", "sdpa"),
        ("011", "fused sdpa"),
    ],
)
def test_nvte_variables_restrict_only_an_automatic_choice(monkeypatch, values, backends):
    for name, value in zip(SWITCHES, values, strict=True):
        monkeypatch.setenv(name, value)
    assert allowed_by("auto").backends == set(backends.split())
    assert allowed_by("fused").backends == {"fused"}
    assert allowed_by("auto", follow_nvte=False) == Allowed()


def test_a_refusal_has_every_backends_reasons_and_the_setting_to_change(monkeypatch):
    monkeypatch.setenv("NVTE_UNFUSED_ATTN", "0")
    with pytest.raises(NoKernelError) as caught:
        chosen(request(softcap=True))
    for words in (
        "fused (cudnn): it does not support softcap",
        "flash (flash-attn-2): it is not installed",
        "sdpa (torch-blockwise): excluded by NVTE_UNFUSED_ATTN=0",
        "Remove NVTE_UNFUSED_ATTN=0",
    ):
        assert words in str(caught.value)


def forced_error(place):
    # The second rank holds nothing but padding, so it has no call of its own to object to.
    q, real, room = torch.zeros(4, 2, 8), torch.tensor([0, 1]), torch.tensor([0, 8])
    module = DotProductAttention(
        2, 8, qkv_format="thd", attn_mask_type="padding_causal", backend="fused"
    )
    module.set_context_parallel_group(place.group, None, None, "p2p")
    with pytest.raises(NoKernelError, match="backend='fused'"):
        module(q, q, q, None, None, real, real, room, room)
    return True


def test_a_forced_backend_that_cannot_run_raises_on_every_rank(ranks):
    assert all(ranks.run(2, forced_error))


def test_each_kind_of_call_is_logged_once_and_plain_torch_on_a_gpu_warns_once(caplog):
    with (
        caplog.at_level(logging.INFO, "te_cp_attention"),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        for rows in 64, 128, 256:
            selection.select(request(shape={"rows": rows}), Allowed())
            selection.select(request(shape={"rows": rows}, softcap=True), Allowed())
    assert [message.split(" runs on ")[1] for message in caplog.messages] == [
        "fused (cudnn)",
        "sdpa (torch-blockwise)",
    ]
    (warning,) = caught
    assert "plain torch" in str(warning.message) and "does not support softcap" in str(
        warning.message
    )


@pytest.mark.parametrize(
    ("asked", "first"),
    [
        (request(90), "cudnn"),
        (request(90, shape={"rows": 16384, "keys": 16384}), "flash-attn-4"),
        (request(90, shape={"rows": 16384, "keys": 16384, "varlen": True}), "cudnn"),
        (request(90, dim=64, shape={"rows": 16384, "keys": 16384}), "cudnn"),
        (request(80), "flash-attn-2"),
    ],
)
def test_the_order_depends_on_the_generation_and_the_kind_of_call(asked, first):
    by_default = [x.name for x in selection.in_order(asked) if x.name != "cudnn-intervals"]
    assert by_default[0] == first
