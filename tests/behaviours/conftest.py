"""These tests run emulated or, with --dryrank-hardware, on the machine's own backends."""

import pytest

from hwmode.rank.groups import lack_here


@pytest.fixture
def is_real(pytestconfig):
    return pytestconfig.getoption("dryrank_hardware") is not None


def pytest_runtest_setup(item):
    hardware = item.config.getoption("dryrank_hardware")
    for (backend,) in (mark.args for mark in item.iter_markers("only_on") if hardware is not None):
        if lack := lack_here(backend) if hardware in ("", backend) else f"only for {backend}":
            pytest.skip(lack)
    for (code,) in (mark.args for mark in item.iter_markers("earns")):
        # Hardware mode does not see the calls on a backend that is built directly.
        expect = {"outcome": "ok", "findings": code} if hardware is None else None
        item.add_marker(pytest.mark.ranks(expect=expect, ignore=[code] * (expect is None)))
