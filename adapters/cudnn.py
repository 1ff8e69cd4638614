"""cuDNN's attention graphs, through nvidia-cudnn-frontend, with a bounded cache."""

import threading
import weakref
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import import_module
from typing import Any, NamedTuple

import torch

GRAPHS_KEPT = 512
OLDEST_CUDNN = 91002  # Earlier releases lack grouped ragged heads, or windows with dropout or bias.
_FIRST_PYTHON_ENGINE = 20_000

# A tensor's id in a graph is its place here, plus one.
MATRICES = ("q", "k", "v", "out", "lse", "peak", "mass", "dout", "dq", "dk", "dv")
_SMALL = ("q_len", "k_len", "seed", "position", "bias", "dbias")
_UIDS = {n: i + 1 for i, n in enumerate((*MATRICES, *_SMALL, *(f"{m}_start" for m in MATRICES)))}
ON_KEY_SIDE = frozenset(("k", "v", "dk", "dv"))
_STATISTICS = ("lse", "peak", "mass")


class Spec(NamedTuple):
    """Everything that is compiled into one graph."""

    device: int
    dtype: torch.dtype
    batch: int
    heads: int
    kv_heads: int
    rows: int
    keys: int
    qk_dim: int
    v_dim: int
    scale: float
    left: int | None  # visible keys before and after the diagonal
    right: int | None
    bottom_right: bool
    with_lengths: bool  # `q_len` and `k_len` give each entry's real size
    totals: (
        tuple[int, int] | None
    )  # ragged: bounds on all rows and all keys; `*_start` locate entries
    dropout: float
    deterministic: bool
    bias: tuple[int, int] | None  # batch and heads of a contiguous [batch, heads, rows, keys]
    dbias: bool
    strides: tuple[tuple[str, int, int, int], ...]  # of each matrix: name, token, batch, head


@dataclass(frozen=True)
class Graph:
    compiled: Any
    workspace_bytes: int


@cache
def _frontend() -> Any:
    return import_module("cudnn")


class Versions(NamedTuple):
    frontend: str
    library: int


@cache
def versions() -> Versions | str:
    """The frontend's and the library's versions, or why they cannot be used."""
    try:
        cudnn = _frontend()
        found = Versions(cudnn.__version__, cudnn.backend_version())
    except Exception as error:  # A broken install raises anything.
        return f"nvidia-cudnn-frontend cannot be loaded ({type(error).__name__}: {error})"
    if found.library < OLDEST_CUDNN:
        return f"cuDNN {found.library} is older than {OLDEST_CUDNN}"
    return found


_handle_lock = threading.Lock()


@cache
def _handle(device: int) -> Any:
    with torch.cuda.device(device):
        return _frontend().create_handle()


class _Builder:
    def __init__(self, spec: Spec) -> None:
        self.spec, self.cudnn = spec, _frontend()
        self.types = self.cudnn.data_type
        self.io = self.types.BFLOAT16 if spec.dtype == torch.bfloat16 else self.types.HALF
        self.strides = {name: strides for name, *strides in spec.strides}
        self.graph = self.cudnn.pygraph(
            io_data_type=self.io,
            intermediate_data_type=self.types.FLOAT,
            compute_data_type=self.types.FLOAT,
            handle=_handle(spec.device),
        )

    def vector(self, name: str, length: int, kind: Any) -> Any:
        node = self.graph.tensor(dim=[length, 1, 1, 1], stride=[1, 1, 1, 1], data_type=kind)
        node.set_uid(_UIDS[name])
        return node

    def matrix(self, name: str, node: Any = None) -> Any:
        """Declare an input, or describe the output `node`."""
        spec, (token, batch, head) = self.spec, self.strides[name]
        width = spec.qk_dim if name in ("q", "k", "dq", "dk") else spec.v_dim
        width, kind = (1, self.types.FLOAT) if name in _STATISTICS else (width, self.io)
        sizes = (spec.kv_heads, spec.keys) if name in ON_KEY_SIDE else (spec.heads, spec.rows)
        dim, stride = [spec.batch, *sizes, width], [batch, head, token, 1]
        if node is None:
            node = self.graph.tensor(dim=dim, stride=stride, data_type=kind)
        else:
            node.set_output(True).set_dim(dim).set_stride(stride).set_data_type(kind)
        node.set_uid(_UIDS[name])
        if spec.totals is not None:
            node.set_ragged_offset(self.vector(f"{name}_start", spec.batch + 1, self.types.INT64))
        return node

    def pairwise(self, name: str, batch: int, heads: int) -> Any:
        rows, keys = self.spec.rows, self.spec.keys
        dim, stride = [batch, heads, rows, keys], [heads * rows * keys, rows * keys, keys, 1]
        node = self.graph.tensor(dim=dim, stride=stride, data_type=self.io)
        node.set_uid(_UIDS[name])
        return node

    def options(self) -> dict[str, Any]:
        spec = self.spec
        options: dict[str, Any] = {"attn_scale": spec.scale}
        if spec.left is not None:
            options["diagonal_band_left_bound"] = spec.left + 1  # It counts the diagonal.
        if spec.right is not None:
            options["diagonal_band_right_bound"] = spec.right
        if spec.bottom_right:
            options["diagonal_alignment"] = self.cudnn.diagonal_alignment.BOTTOM_RIGHT
        if spec.with_lengths:
            options["use_padding_mask"] = True
            options["seq_len_q"] = self.vector("q_len", spec.batch, self.types.INT32)
            options["seq_len_kv"] = self.vector("k_len", spec.batch, self.types.INT32)
        if spec.dropout:
            stream = (self.vector(name, 1, self.types.INT64) for name in ("seed", "position"))
            options["dropout"] = (spec.dropout, *stream)
        if spec.bias is not None:
            options["bias"] = self.pairwise("bias", *spec.bias)
        return options

    def forward(self) -> None:
        options, with_lse = self.options(), "lse" in self.strides
        if not with_lse:  # cuDNN gives either the LSE, or the two terms that make it.
            options["score_max"] = self.matrix("peak").set_output(True)
            options["score_sum_exp"] = self.matrix("mass").set_output(True)
        out, lse = self.graph.sdpa(*map(self.matrix, "qkv"), generate_stats=with_lse, **options)
        self.matrix("out", out)
        if with_lse:
            self.matrix("lse", lse)

    def backward(self) -> None:
        spec, options = self.spec, self.options()
        if spec.totals is not None:
            options["max_total_seq_len_q"], options["max_total_seq_len_kv"] = spec.totals
        if spec.bias is not None and spec.dbias:
            options["dBias"] = self.pairwise("dbias", *spec.bias)
        inputs = map(self.matrix, ("q", "k", "v", "out", "dout", "lse"))
        grads = self.graph.sdpa_backward(
            *inputs, use_deterministic_algorithm=spec.deterministic, **options
        )
        for name, node in zip(("dq", "dk", "dv"), grads, strict=True):
            self.matrix(name, node)


def _keep_hoppers_engine(graph: Any) -> None:
    """Frontend 1.35 bars it from every graph with lengths, and the next one is 7 times slower.

    Its reason is that cuDNN before 9.25 skips rows that have no keys. No tile has such a row.
    """
    if (barred := getattr(type(graph), "_backend_engine_exclusions", None)) is not None:
        same = weakref.ref(graph)
        graph._backend_engine_exclusions = lambda: {
            engine: why for engine, why in barred(same()).items() if "zero-length KV" not in why
        }


def build_on_library_engines(graph: Any, heuristics: list[Any]) -> None:
    """From 1.30 the frontend has Python engines too, which rank first on Blackwell.

    They compile at run time, and refuse the bare addresses that `execute` passes.
    """
    _keep_hoppers_engine(graph)
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans(heuristics)
    plans = enumerate(getattr(graph, "plans", ()))
    in_python = [at for at, plan in plans if plan.engine_id >= _FIRST_PYTHON_ENGINE]
    if in_python:
        graph.deselect_engines([graph.get_plan_name_at_index(at) for at in in_python])
    graph.check_support()
    graph.build_plans()


@lru_cache(maxsize=GRAPHS_KEPT)
def graph_for(spec: Spec) -> Graph:
    """A backward graph if `spec` has strides for `dout`, else a forward one."""
    with _handle_lock, torch.cuda.device(spec.device):
        builder = _Builder(spec)
        builder.backward() if "dout" in builder.strides else builder.forward()
        build_on_library_engines(builder.graph, [builder.cudnn.heur_mode.A])
        return Graph(builder.graph, builder.graph.get_workspace_size())


def execute(graph: Graph, addresses: dict[str, int], workspace: int, device: int) -> None:
    """On the current stream. `addresses` are those of the graph's tensors, by name."""
    by_uid, handle = {_UIDS[name]: at for name, at in addresses.items()}, _handle(device)
    with _handle_lock:
        _frontend().set_stream(handle, torch._C._cuda_getCurrentRawStream(device))
        graph.compiled.execute(by_uid, workspace, handle=handle)
