"""The real library does what the emulator is held to."""

import pytest

from tests.backends.ucc_cases import CASES, values_of


@pytest.mark.parametrize("name", CASES)
def test_the_library_does_what_the_emulator_does(name):
    seen, expected = values_of(name, hardware=True, deadline=60)
    assert seen == expected
