"""Point the CUDA calls of a training loop at the CPU, for the rest of the process."""

import collections
import contextlib
import types

import torch


class _Stream:
    """Also serves as an event."""

    def __init__(self, *_, **__):
        pass

    wait_stream = wait_event = synchronize = record = wait = __init__


def _nothing(*_, **__):
    pass


def install():
    """Beyond what a bare Megatron model needs, which `examples.megatron_on_cpu` has."""
    gpu = types.SimpleNamespace(major=9, minor=0, total_memory=1 << 30, name="cpu")
    replacements = dict.fromkeys(
        ("set_device", "empty_cache", "reset_peak_memory_stats", "synchronize"), _nothing
    )
    replacements |= dict.fromkeys(
        ("max_memory_allocated", "memory_allocated", "max_memory_reserved", "memory_reserved"),
        lambda *_: 0,
    )
    vars(torch.cuda).update(
        replacements,
        Stream=_Stream,
        stream=lambda _: contextlib.nullcontext(),
        get_device_properties=lambda *_: gpu,
        memory_stats=lambda *_: collections.defaultdict(int),
        set_rng_state=lambda state, *_, **__: torch.set_rng_state(state),
    )
    torch.nn.Module.cuda = lambda module, *_: module
