"""The texts of UCC's errors, as torch raises them."""

from __future__ import annotations

TIMED_OUT = "Timeout expired"


def failed_to(action: str, status: int, meaning: str) -> str:
    """Leaves out the line, the group's log prefix and errno, which torch also gives."""
    return f"[ProcessGroupUCC] failed to {action}, error code {status}: {meaning}"
