"""Run by start_up.py."""

import os

import pytest
from common.mix import collectives


@pytest.mark.parametrize("repeat", range(21))
@pytest.mark.ranks(4, backend="gloo", isolation=os.environ.get("ISOLATION", "process"))
def test_collectives(rank, repeat):
    collectives(rank, 12)
