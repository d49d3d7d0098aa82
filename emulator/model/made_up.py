"""How far values can be trusted in a run without data, where large tensors have none."""

from __future__ import annotations

import enum
from typing import NamedTuple

from emulator.model.chunks import Chunk
from emulator.model.source import CallSite


class Grade(enum.IntEnum):
    """A result has the highest grade among its inputs."""

    REAL = 0
    ASSUMED_FINITE = 1  # it says only that made-up values are no NaN or infinity
    MADE_UP = 2


class GradedChunks(tuple[Chunk, ...]):
    """A payload that is not real. With no chunks, the receiver has to make its values up."""

    grade = Grade.MADE_UP

    @staticmethod
    def of(chunks: tuple[Chunk, ...], grade: Grade) -> tuple[Chunk, ...]:
        if not grade:
            return chunks
        (graded := GradedChunks(chunks)).grade = grade
        return graded


def grade_of_payload(payload: object) -> Grade:
    return payload.grade if isinstance(payload, GradedChunks) else Grade.REAL


class Use(enum.Enum):
    """What a program has done with a value that is not real, or with a file."""

    DECIDES = enum.auto()  # a branch or a shape may depend on it
    ASSUMES_FINITE = enum.auto()  # likewise, but a healthy run would decide the same
    UNFOLLOWED = enum.auto()  # it has gone where its uses cannot be seen, and was never printed
    CHANGES_FILES = enum.auto()  # in native code or a command, where the overlay does not reach
    COMMAND_FAILS = enum.auto()  # one of the program's own, which may have been denied a change


class MadeUpUse(NamedTuple):
    """The first use of this kind at a line."""

    use: Use
    site: CallSite
