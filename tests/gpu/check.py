"""What a check is: a small program, how to run it, and what its two runs must agree on."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

LONGEST_RUN = 70  # real seconds; a check that takes longer shows nothing


class Worth(enum.IntEnum):
    """The order in which checks run."""

    FIRST = enum.auto()  # everything else depends on it
    HIGH = enum.auto()  # a wrong model gives common programs a false alarm or a missed hang
    USUAL = enum.auto()
    LOW = enum.auto()  # rare, or the real answer is open anyway


@dataclass(frozen=True)
class Check:
    name: str
    program: Callable[..., None]  # takes a Witness, and then `args`
    args: tuple = ()
    rows: tuple[str, ...] = ()  # the first cells of the rows of docs/backends.md that it shows
    worth: Worth = Worth.USUAL
    world: int = 2
    variables: Mapping[str, str] = field(default_factory=dict)
    # Patterns for names of observations on which real runs may differ from the emulator, and why.
    open_points: Mapping[str, str] = field(default_factory=dict)
    tolerance: float = 0  # relative, for numbers
    phrases: tuple[str, ...] = ()  # whether a rank has logged each of these is an observation too
    needs_a_gpu: bool = False  # so Gloo cannot stand in
    is_on_one_host: bool = False  # otherwise each rank is a host with one GPU, as on a shared GPU
    is_set_up_by_dryrank: bool = False  # which makes the default group, as for a marked test


DECLARED: list[Check] = []


def check(*rows: str, name: str = "", **settings) -> Callable:
    """Declares a check. One program can be declared several times, with `name` and `args`."""

    def declare(program):
        DECLARED.append(Check(name or program.__name__, program, rows=rows, **settings))
        return program

    return declare
