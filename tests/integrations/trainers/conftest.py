"""Pools of their own, since accelerate takes the whole world."""

import pytest

from tests.support.ranks import Pool


@pytest.fixture(scope="package")
def two(request):
    pool = Pool(2, request.config.getoption("--device"), timeout=240)
    yield pool
    pool.close()


@pytest.fixture(scope="module")
def four():
    pool = Pool(4, timeout=240)
    yield pool
    pool.close()
