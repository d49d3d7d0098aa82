"""What docs/backends.md says of NCCL and has not seen has a check, or a reason for none."""

import re
from pathlib import Path

from tests.gpu.checks import CHECKS

PAGE = Path(__file__).parents[2] / "docs/backends.md"
# By a row's first cell, or by the heading of a whole section.
CANNOT_BE_SHOWN = {
    "A further communicator": "a rank needs a second GPU",
    "nccl2": "torch 2.11 has only the original backend",
}
CHECKED = {row for check in CHECKS.values() for row in check.rows}


def nccl_rows(page):
    """Yields heading, first cell and claim, for a column or a section that is about NCCL."""
    heading, header = "", None
    for line in page.splitlines():
        if found := re.match(r"##+ (.*)", line):
            heading = found[1]
        cells = [cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]]
        if not line.startswith("|"):
            header = None
        elif header is None:
            header = cells
        elif set(cells[0]) != {"-"}:
            if column := next((i for i, it in enumerate(header) if it.startswith("NCCL")), 0):
                yield heading, cells[0], cells[column]
            elif "nccl" in heading.lower():
                yield heading, cells[0], " ".join(cells)


def unaccounted_for(page):
    """A row with no mark of its own has that of its section, and counts as read."""
    return [
        row
        for heading, row, claim in nccl_rows(page)
        if re.search(r"\b(read|assumed)\b", claim) or (claim and "(seen" not in claim)
        if row not in CHECKED and CANNOT_BE_SHOWN.keys().isdisjoint({heading, row})
    ]


def test_every_row_that_is_read_or_assumed_has_a_check_or_a_reason():
    assert unaccounted_for(PAGE.read_text()) == []


def test_checks_and_reasons_name_rows_that_exist():
    headings, rows, _ = map(set, zip(*nccl_rows(PAGE.read_text()), strict=True))
    assert CHECKED - rows == set()
    assert CANNOT_BE_SHOWN.keys() - rows - headings == set()
    assert CHECKED.isdisjoint(CANNOT_BE_SHOWN)


def test_a_new_row_is_noticed_unless_it_was_seen_or_is_about_another_backend():
    page = """
## Operations

| | Gloo | NCCL | UCC |
|---|---|---|---|
| Read | Works | Works (read) | Works (seen) |
| Half seen | Works | Works (seen), slowly (assumed) | |
| Seen | Works | Works (seen) | Works (read) |
| Only for UCC | | | Works (read) |
| Tags | Work | Ignored (read) | |

### NCCL's watchdog

| Variable | Effect |
|---|---|
| `UNMARKED` | None |
"""
    assert unaccounted_for(page) == ["Read", "Half seen", "`UNMARKED`"]
