"""Capture a forward and backward in a CUDA graph, and replay it."""

from dataclasses import replace

import torch

from tests.support.cases import (
    attach,
    local_call,
    module_for,
    strided,
)


def capture(module, leaves, arguments, dout):
    def step():
        out = module(**arguments)
        return out.detach(), *torch.autograd.grad(out, list(leaves.values()), dout)

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(
        graph := torch.cuda.CUDAGraph(), stream=stream, capture_error_mode="thread_local"
    ):
        outputs = step()
    return graph, outputs


def replay_on_new_data(place, case, target, comm_type):
    where = (place.size, place.rank) if place else ()
    module = module_for(case, target)
    if place is not None:
        attach(module, case, place, comm_type)

    def call(query_layer, key_layer, value_layer, **others):
        # Strided inputs are copies of the leaves, so the graph must make them to see new data.
        return module(*strided(query_layer, key_layer, value_layer, case.strides), **others)

    leaves, arguments, dout = local_call(replace(case, seed=1, strides="plain"), target, *where)
    graph, outputs = capture(call, leaves, arguments, dout)
    new_leaves, _, new_dout = local_call(case, target, *where)
    for old, new in zip([*leaves.values(), dout], [*new_leaves.values(), new_dout], strict=True):
        old.data.copy_(new)
    graph.replay()
    found = dict(zip(("out", "dq", "dk", "dv"), (x.double().cpu() for x in outputs), strict=True))
    graph.reset()
    return found | {"out": found["out"].unflatten(-1, (case.heads[0], -1))}
