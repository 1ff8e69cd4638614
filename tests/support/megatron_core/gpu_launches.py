"""Run a module of cases on four ranks, once for all the tests that read it.

Its `outcomes(*arguments, device)` yields from `timed`. Megatron is imported only in the ranks.
"""

import functools
import importlib
import os
import time
import traceback
from collections import defaultdict
from unittest import mock

import pytest

from examples.megatron_on_cpu import import_megatron
from te_cp_attention.integrations.megatron import disable
from te_cp_attention.tools.ranks import Job, RankFailedError, local_ranks, messages_of
from tests.support.tuning import skip_tuning

RANKS = 4
LOSS_BOUND, GRADIENT_BOUND = 2e-3, 6e-2  # relative


def timed(names, run):
    """Each case's name, seconds, and its result or its traceback."""
    for name in names:
        start = time.monotonic()
        try:
            with mock.patch.dict(os.environ):  # A model sets NVTE_* for the whole process.
                result = run(name)
        except Exception:
            result = traceback.format_exc()
        disable()
        yield name, time.monotonic() - start, result


def _run_cases(module, arguments, device):
    os.environ["NVTE_TORCH_COMPILE"] = "0"  # These runs are too short to repay compiling.
    import_megatron(device)
    cases = importlib.import_module(f"{__package__}.{module}")
    if device == "cuda":
        skip_tuning()
    yield from cases.outcomes(*arguments, device)


@functools.cache
def _launch(module, arguments, device, seconds_of_silence):
    """For each case, what the ranks found. After a hang, the cases before it still count."""
    patience = float(os.environ.get("TE_CP_TEST_SECONDS", seconds_of_silence))
    found, job = defaultdict(list), Job("the cases", RANKS, _run_cases, (module, arguments, device))
    with local_ranks([job], device, patience) as ranks:
        try:
            for _, (name, seconds, result) in messages_of(ranks, patience):
                found[name].append((seconds, result))
        except RankFailedError as error:
            return found, f"{error}\n{error.__cause__ or ''}"
    return found, ""


def results_of(module, case, *arguments, device="cuda", seconds_of_silence=75):
    """One for each rank."""
    found, failure = _launch(module, arguments, device, seconds_of_silence)
    tracebacks = [result for _, result in found[case] if isinstance(result, str)]
    if tracebacks or len(found[case]) < RANKS:
        pytest.fail(tracebacks[0] if tracebacks else failure, pytrace=False)
    print(*arguments, f"{case}: {found[case][0][0]:.0f} s")
    return [result for _, result in found[case]]


def loss_and_gradients(errors):
    gradients = dict(errors)
    loss, worst = gradients.pop("loss"), max(gradients, key=gradients.get)
    print(f"loss {loss:.1e}, gradients {gradients[worst]:.1e} ({worst})")
    return loss, gradients


def assert_within_bounds(errors):
    loss, gradients = loss_and_gradients(errors)
    assert loss < LOSS_BOUND, loss
    assert all(error < GRADIENT_BOUND for error in gradients.values()), gradients


def assert_far_off(errors):
    """For a case with a planted fault, which shows that the bounds would notice one."""
    _, gradients = loss_and_gradients(errors)
    assert max(gradients.values()) > 3 * GRADIENT_BOUND, gradients
