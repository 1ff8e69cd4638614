"""A stand-in for cuDNN's graphs, so that all of our code around them runs on a CPU."""

import contextlib
import ctypes
from types import SimpleNamespace
from unittest import mock

import numpy as np

from te_cp_attention.adapters import cudnn
from te_cp_attention.backends import cudnn_limits, selection, trial


def _read(address, kind, count):
    return np.ctypeslib.as_array((kind * count).from_address(address)).copy()


@contextlib.contextmanager
def launches_of_cudnn():
    """It computes nothing. For each packed launch, the list gets the spec and the tables' rows."""
    launches = []

    def execute(graph, addresses, workspace, device):
        batch, rows = graph.spec.batch, {}
        for name, address in addresses.items():
            if name.endswith(("_len", "_start")):
                assert address % 16 == 0
                form = (ctypes.c_int32, batch) if "_len" in name else (ctypes.c_int64, batch + 1)
                rows[name] = _read(address, *form)
        launches.append((graph.spec, rows))

    with contextlib.ExitStack() as stack:
        for owner, name, stand_in in (
            (cudnn, "graph_for", lambda spec: SimpleNamespace(spec=spec, workspace_bytes=0)),
            (cudnn, "execute", execute),
            (cudnn_limits, "objections", lambda request: []),
            (trial, "objections", lambda kernel, request: []),
            (selection, "in_order", lambda request: [selection.CUDNN]),
        ):
            stack.enter_context(mock.patch.object(owner, name, stand_in))
        selection.forget_choices()
        stack.callback(selection.forget_choices)
        yield launches
