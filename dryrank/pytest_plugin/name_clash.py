"""Only what needs dryrank checks for a clash: an unrelated project may use any name."""

from __future__ import annotations

import pytest

from dryrank.inputs.name_clash import name_clash


def fail_at_a_name_clash() -> None:
    __tracebackhide__ = True
    if message := name_clash():
        pytest.fail(message, pytrace=False)


def stop_at_a_name_clash() -> None:
    if message := name_clash():
        raise pytest.UsageError(message)
