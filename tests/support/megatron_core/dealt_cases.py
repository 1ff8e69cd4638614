"""One rank of `test_megatron_dealing.py`. On a CPU it takes Megatron's local layers."""

import contextlib
import inspect
import warnings

import torch
from megatron.core import parallel_state
from megatron.core.rerun_state_machine import RerunDataIterator
from megatron.core.transformer.enums import AttnBackend

from te_cp_attention.integrations.megatron import enable
from te_cp_attention.integrations.megatron.steps import moves
from te_cp_attention.integrations.megatron.steps.expected import COMPARED_ON_HOST
from te_cp_attention.runtime.plans import forget_plans
from te_cp_attention.te.boundaries import forget_documents
from tests.support.megatron_core import dealt, packs
from tests.support.megatron_core.balanced_cases import FUSED, MODEL
from tests.support.megatron_core.gpu_launches import timed

STEP = [[[8 * n for n in lengths] for lengths in replica] for replica in dealt.STEP]
TOTAL, TURNS = 8 * packs.TOTAL, len(STEP[0])
KEY, BALANCED = {"balance_microbatches": True}, {"layout": "balanced"}
# The block, and the parallel sizes.
CASES = {
    "DP=2 x CP=2": (KEY | BALANCED, {"cp": 2}),
    "DP=2 x pipeline=2": (KEY, {"pp": 2}),
    "without the key": (BALANCED, {"cp": 2}),
}
_NO_CALLERS = "torch", "warnings", "_py_warnings"


def _passes_on(module):
    """The script's own torch calls go through `moves` too."""
    return module.split(".")[0] in _NO_CALLERS or module == moves.__name__


@contextlib.contextmanager
def _our_waits(device):
    """Afterwards, the list holds each line of ours that made the host wait. The script has some."""
    lines = []

    def note(message, *_):
        frame = inspect.currentframe().f_back
        while _passes_on(module := frame.f_globals.get("__name__", "")):
            if frame.f_back is None:
                return
            frame = frame.f_back
        if "synchronizing" in str(message) and module.startswith("te_cp_attention"):
            lines.append(f"{module}:{frame.f_lineno}")

    set_mode = torch.cuda.set_sync_debug_mode if device == "cuda" else lambda _: None
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = note
        set_mode("warn")
        try:
            yield lines
        finally:
            set_mode("default")


def _step(chunks, device):
    batches = dealt.loader(STEP[parallel_state.get_data_parallel_rank()])
    if device == "cuda":  # As Megatron's data loader gives them.
        batches = ({key: x.pin_memory() for key, x in batch.items()} for batch in batches)
    return dealt.run(chunks, [RerunDataIterator(batches)], TURNS, TOTAL)


def _outcome(name, expected, device):
    block, sizes = CASES[name]
    enable(block | {"backend": "auto", "link_gb_per_s": 350})
    fields = MODEL | (FUSED if device == "cuda" else {})
    chunks = packs.model_for(packs.config_for(**sizes, **fields), device)
    for _ in range(COMPARED_ON_HOST // TURNS):  # The very first microbatch is not followed.
        _step(chunks, device)
    with _our_waits(device) as early:
        _step(chunks, device)
    forget_plans()
    forget_documents()
    with dealt.packs_trained_on(chunks[0]) as seen, _our_waits(device) as late:
        found = _step(chunks, device)
    if "balance_microbatches" in block:
        dealt.assert_traded(seen, STEP)
    errors = packs.errors(dealt.over_replicas(found, device), expected, device)
    return {"errors": errors, "early waits": early, "late waits": late}


def outcomes(device):
    # cuDNN would build a graph for each document's length.
    stock = packs.config_for(**MODEL, attention_backend=AttnBackend.unfused)
    expected = packs.on_each_document(stock, STEP[0] + STEP[1], device)
    return timed(CASES, lambda name: _outcome(name, expected, device))
