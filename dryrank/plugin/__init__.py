"""The pytest plugin. pytest loads it in every project, so it imports next to nothing."""

from __future__ import annotations

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("dryrank", "distributed tests on emulated ranks")
    group.addoption(
        "--dryrank", action="store_true", help="also emulate tests that spawn their own ranks"
    )
    group.addoption(
        "--dryrank-seed", type=int, metavar="N", help="the seed of every run (default: 0)"
    )
    group.addoption(
        "--dryrank-gpus",
        type=int,
        metavar="N",
        help="virtual GPUs (default: one for each marked rank, and 4 for tests that spawn)",
    )
