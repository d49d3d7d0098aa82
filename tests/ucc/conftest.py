"""These tests need the UCC library. `make test-ucc` installs it."""

import pytest

import dryrank
from hwmode.rank.groups import lack_here


@pytest.fixture(scope="package", autouse=True)
def real_workers():
    if lack := lack_here("ucc"):
        pytest.skip(lack)
    with dryrank.keep_warm():
        yield
