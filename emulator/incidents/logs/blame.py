"""A cause that a log shows, with the lines that it relies on."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from emulator.diagnosis.findings import Finding
from emulator.incidents.confidence import Confidence
from emulator.incidents.logs import rows
from emulator.incidents.logs.ranks import JobLog


class LogCause(NamedTuple):
    finding: Finding
    confidence: Confidence
    why: str  # of the confidence


def blame(
    job: JobLog,
    code: str,
    message: str,
    advice: str,
    culprits: Collection[int],
    confidence: Confidence,
    why: str,
) -> LogCause:
    blamed = tuple(sorted(culprits))
    return LogCause(
        Finding(code, message, rows.rows_of(job, blamed), advice, blamed, 0), confidence, why
    )
