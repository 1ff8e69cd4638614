import pytest
import torch

from te_cp_attention.choices import BACKENDS
from te_cp_attention.frontend.tracing import CAN_TRACE
from tests.support.cases import Target
from tests.support.ranks import Pool
from tests.support.threads import Threads


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu")
    parser.addoption("--backend", choices=BACKENDS, default="auto")
    parser.addoption("--trials", type=int, default=150, help="random cases per property test")


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the marks
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.path.parent.name == "gpu":
            item.add_marker(pytest.mark.gpu)
        if item.get_closest_marker("gpu") and config.getoption("--device") != "cuda":
            item.add_marker(pytest.mark.skip(reason="needs --device cuda"))
        if item.get_closest_marker("fullgraph") and not CAN_TRACE:
            item.add_marker(pytest.mark.skip(reason="needs torch 2.9"))


@pytest.fixture(scope="session")
def target(request):
    torch.set_num_threads(1)
    backend = request.config.getoption("--backend")
    if request.config.getoption("--device") == "cuda":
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


@pytest.fixture(scope="session")
def threads():
    return Threads()
