"""`cudnn.flex_attention` on sm90: attention under a mask that is intervals of keys for each query.

Its public functions check the whole plan again in every call. So this asks its private dispatch
once per plan for the compiled kernels, and from then on launches those. That ties it to the
releases of nvidia-cudnn-frontend whose dispatch has been read.

Tensors are `[batch, tokens, heads, dim]`, with a unit last stride and the others non-zero multiples
of 16 bytes. The LSE is `[batch, heads, tokens]` in fp32, natural log, with a unit last stride.
"""

import logging
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch
from packaging.version import Version
from torch import Tensor

from . import cudnn

OLDEST_FRONTEND, NEWEST_FRONTEND = "1.33.0", "1.35.1"  # Their `flex_attention` is the same code.
_SUMS = "dk_accum", "dv_accum", "dq_semaphore", "dk_semaphore", "dv_semaphore"  # start at zero


class _Library(NamedTuple):
    builder: Any
    dispatch: Any
    dsl_version: str


@cache
def _imported() -> _Library | str:
    try:
        builder = import_module("cudnn.flex_attention.plan.builder")
        dispatch = import_module("cudnn.flex_attention.dispatch")
        dsl_version = import_module("cutlass").__version__
    except Exception as error:  # A broken install raises anything.
        return f"cudnn.flex_attention cannot be loaded ({type(error).__name__}: {error})"
    for module in builder, dispatch:
        # They print a line for each compilation, which would corrupt a command's JSON.
        vars(module)["print"] = logging.getLogger("te_cp_attention").info
    return _Library(builder, dispatch, dsl_version)


def _library() -> _Library:
    found = _imported()
    if isinstance(found, str):
        raise RuntimeError(found)
    return found


def why_unavailable() -> str | None:
    versions = cudnn.versions()
    if isinstance(versions, str):
        return versions
    if not Version(OLDEST_FRONTEND) <= Version(versions.frontend) <= Version(NEWEST_FRONTEND):
        wanted = f"{OLDEST_FRONTEND} to {NEWEST_FRONTEND}"
        return f"it needs nvidia-cudnn-frontend {wanted}, not {versions.frontend}"
    found = _imported()
    return found if isinstance(found, str) else None


def version() -> str:
    return f"frontend {cudnn.versions()[0]}, nvidia-cutlass-dsl {_library().dsl_version}"


@cache
def _planning_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


class Plan:
    """The blocks that one mask makes the kernels visit. It serves tensors of any strides."""

    def __init__(self, ends: Tensor, q: Tensor, k: Tensor, v: Tensor, with_backward: bool) -> None:
        """`ends` is int32 `[n, batch * rows]` on the CPU, with n odd, and ascends along n.

        A row sees the keys in `0:ends[0]`, `ends[1]:ends[2]` and so on. Only the sizes of `q`, `k`
        and `v` are read.
        """
        library, device = _library(), q.device
        working, planning = torch.cuda.current_stream(device), _planning_stream(device)
        # The builder reads its block counts back. On the working stream, that would make the host
        # wait for everything that it has queued.
        with torch.cuda.stream(planning):
            self._blocks = library.builder.create_mask_plan(
                ends[None].to(device), q, k, v, build_backward=with_backward
            )._packed_plan
        working.wait_stream(planning)
        tables = library.dispatch._block_sparse_runtime_tuple
        self._forward_tables = tables(self._blocks)
        self._backward_tables = tables(self._blocks.bwd_tensors)
        both = *self._forward_tables, *(self._backward_tables or ())
        self.tables: list[Tensor] = [table for table in both if table is not None]
        for table in self.tables:
            table.record_stream(working)
        self._forward: tuple[Any, int] | None = None  # with the number of multiprocessors
        self._backward: dict[bool, Any] = {}  # by determinism

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """The output and the LSE, which are 0 and `-inf` for a row that sees nothing."""
        batch, rows, heads, _ = q.shape
        out = q.new_empty((batch, rows, heads, v.size(3)))
        lse = q.new_empty((batch, heads, rows), dtype=torch.float32)
        next_task = q.new_zeros(1, dtype=torch.int32)
        if self._forward is None:
            dispatch = _library().dispatch
            found = dispatch._prepare_flex_attn_fwd(
                q, k, v, block_sparse_tensors=self._blocks, has_lse=True
            )
            compiled = dispatch._compile_flex_attn_fwd(
                found, q, k, v, out, lse, scale, None, None, next_task
            )
            self._forward = compiled, found.num_sms
        kernel, processors = self._forward
        tables = self._forward_tables
        # Each None stands for the greatest score or a packed call's offsets.
        kernel(q, k, v, out, lse, None, scale, None, None, tables, next_task, processors)
        return out, lse

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        scale: float,
        deterministic: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`out` and `lse` may be merged over more keys."""
        dq, dk, dv = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
        if deterministic not in self._backward:
            *_, self._backward[deterministic] = _library().dispatch._flex_attn_bwd(
                q, k, v, out, dout, lse, scale,
                deterministic=deterministic,
                block_sparse_tensors=self._blocks,
                _compile_only=True,
                _native_inputs=True,
                _compile_outputs=(dq, dk, dv),
            )  # fmt: skip
        kernels, rows, keys = self._backward[deterministic], q.size(1), k.size(1)
        scratch = {
            name: shape and (q.new_zeros if name in _SUMS else q.new_empty)(shape, dtype=dtype)
            for name, shape, dtype in kernels.workspace_specs
        }
        dq_sum, row_dots, lse_in_base_2 = scratch["dq_accum"], scratch["dpsum"], scratch["lse_log2"]
        dk_sum, dv_sum, *turns = (scratch[name] for name in _SUMS)
        is_grouped = dk_sum is not None  # Query heads add to fp32 sums, which are rounded after.
        kernels.preprocess(out, dout, row_dots, lse, lse_in_base_2, dq_sum, None, None, rows)
        kernels.main(
            q, k, v, dout, lse_in_base_2, row_dots,
            dq_sum, *((dk_sum, dv_sum) if is_grouped else (dk, dv)),
            scale, None, None, *turns, self._backward_tables, rows, keys,
        )  # fmt: skip
        kernels.post_dq(dq_sum, dq, scale, None, rows)
        if is_grouped:
            kernels.post_dk(dk_sum, dk, scale, None, keys)
            kernels.post_dv(dv_sum, dv, 1.0, None, keys)
        return dq, dk, dv
