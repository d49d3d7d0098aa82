"""Refusing a project whose own `emulator` or `hwmode` would shadow dryrank's packages.

Only the tests that use dryrank call these, since an unrelated project may use any name.
"""

from __future__ import annotations

import pytest

from dryrank.inputs.name_clash import name_clash


def fail_on_name_clash() -> None:
    __tracebackhide__ = True
    if message := name_clash():
        pytest.fail(message, pytrace=False)


def exit_on_name_clash() -> None:
    if message := name_clash():
        raise pytest.UsageError(message)
