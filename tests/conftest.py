import re
from pathlib import Path

import pytest
import torch

from te_cp_attention.backends.selection import allowed_by
from te_cp_attention.choices import BACKENDS
from te_cp_attention.runtime.tracing import CAN_TRACE
from tests.support.cases import Target
from tests.support.newest_transformers import NewestPool
from tests.support.ranks import Pool
from tests.support.threads import Threads
from tests.support.tuning import skip_tuning


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu")
    parser.addoption("--backend", choices=BACKENDS, default="auto")
    parser.addoption("--long", action="store_true", help="also the tests that are marked long")
    parser.addoption("--selection", type=Path, help="only the tests that this file names")
    parser.addoption("--trials", type=int, help="random cases per property test; more if long")


def pytest_configure(config):
    if config.option.trials is None:
        config.option.trials = 150 if config.option.long else 30


def _uses_the_device(item):
    asks_for_it = {"target", "ranks"} & set(item.fixturenames) or item.get_closest_marker("gpu")
    return asks_for_it and not item.get_closest_marker("cpu")


def _named_in(selection, items):
    """In the file's order. A line that names no test is an error, as it would cover nothing."""
    found = {}
    for line in selection.read_text().splitlines():
        if line and not line.startswith("#"):
            pattern = ".*".join(map(re.escape, f"tests/{line}".split("*")))
            named = [item for item in items if re.fullmatch(pattern, item.nodeid)]
            if not named:
                raise pytest.UsageError(f"{selection} names no test with {line!r}.")
            found |= dict.fromkeys(named)
    return list(found)


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the marks
def pytest_collection_modifyitems(config, items):
    on_gpu, kept, dropped = config.option.device == "cuda", [], []
    for item in items:
        if item.path.parent.name == "gpu":
            item.add_marker(pytest.mark.gpu)
        if item.get_closest_marker("gpu") and not on_gpu:
            item.add_marker(pytest.mark.skip(reason="needs --device cuda"))
        if item.get_closest_marker("fullgraph") and not CAN_TRACE:
            item.add_marker(pytest.mark.skip(reason="needs torch 2.9"))
        if item.get_closest_marker("fused") and "fused" not in allowed_by("auto").backends:
            item.add_marker(pytest.mark.skip(reason="needs the fused backend"))
        too_long = item.get_closest_marker("long") and not config.option.long
        (dropped if too_long or (on_gpu and not _uses_the_device(item)) else kept).append(item)
    if config.option.selection:
        kept = _named_in(config.option.selection, kept)
        dropped = list(set(items).difference(kept))
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


@pytest.fixture(scope="session")
def target(request):
    torch.set_num_threads(1)
    backend = request.config.getoption("--backend")
    if request.config.getoption("--device") == "cuda":
        skip_tuning()
        return Target("cuda", backend, torch.bfloat16, dim=128, stretch=7)
    return Target("cpu", backend)


@pytest.fixture(scope="session")
def ranks(request):
    """Four real processes."""
    pool = Pool(4, request.config.getoption("--device"))
    yield pool
    pool.close()


@pytest.fixture(scope="module")
def eight_ranks(request):
    pool = Pool(8, request.config.getoption("--device"), timeout=240)
    yield pool
    pool.close()


@pytest.fixture(scope="module")
def newest(request):
    """Two real processes, with the newest release of transformers."""
    pool = NewestPool(2, request.config.getoption("--device"), timeout=240)
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def threads():
    return Threads()
