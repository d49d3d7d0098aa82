"""Text that is shown beneath a test's traceback, if the test fails."""

from __future__ import annotations

import pytest

_NOTES = pytest.StashKey[list[str]]()


def add_note(item: pytest.Item, text: str) -> None:
    item.stash.setdefault(_NOTES, []).append(text)


def move_notes_to(report: pytest.TestReport, item: pytest.Item) -> None:
    for text in item.stash.get(_NOTES, []):
        if add_section := getattr(report.longrepr, "addsection", None):
            add_section("dryrank", text)
        else:
            report.sections.append(("dryrank", text))
    item.stash[_NOTES] = []
