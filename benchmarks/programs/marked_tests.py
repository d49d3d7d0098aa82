"""Run by start_up.py."""

import pytest
from common.mix import collectives


@pytest.mark.parametrize("repeat", range(21))
@pytest.mark.ranks(4, backend="gloo")
def test_collectives(rank, repeat):
    collectives(rank, 12)
