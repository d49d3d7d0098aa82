"""Whatever may block is a generator: it yields requests to the engine, and is sent the replies.

A rank without data is itself such a generator. A rank that runs torch drives them with `Rank.run`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator
from typing import ParamSpec, TypeVar

from emulator.comm.protocol import Reply, Request

P = ParamSpec("P")
T = TypeVar("T")
Blocking = Generator[Request, Reply, T]


def as_generator(function: Callable[P, T]) -> Callable[P, Blocking[T]]:
    """Adapts a function that does its own blocking, on a thread, or never blocks."""

    @functools.wraps(function)
    def generator(*args: P.args, **kwargs: P.kwargs) -> Blocking[T]:
        yield from ()
        return function(*args, **kwargs)

    return generator


def run_in_place(steps: Blocking[T]) -> T:
    """Runs a generator all of whose blocking parts come from `as_generator`."""
    try:
        request = next(steps)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError(f"there is no engine to send {request} to")
