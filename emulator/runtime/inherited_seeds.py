"""Carrying into every rank a seed that was set before the run, as by a test's fixture."""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch


def _read_torch() -> tuple[int, torch.Tensor]:
    return torch.initial_seed(), torch.get_rng_state()


def _write_torch(state: tuple[int, torch.Tensor]) -> None:
    torch.manual_seed(state[0])  # the GPUs' too
    torch.set_rng_state(state[1])


class _Generator(NamedTuple):
    module: Any
    seeder: str
    read: Callable[[], Any]
    write: Callable[[Any], None]


_GENERATORS = {
    "python": _Generator(random, "seed", random.getstate, random.setstate),
    "numpy": _Generator(np.random, "seed", np.random.get_state, np.random.set_state),
    "torch": _Generator(torch, "manual_seed", _read_torch, _write_torch),
}


@contextlib.contextmanager
def noting_seeds(seeded: set[str]) -> Iterator[None]:
    def seed(name: str, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        seeded.add(name)
        return real(*args, **kwargs)

    spies = {}
    for name, (module, seeder, *_) in _GENERATORS.items():
        real = getattr(module, seeder)
        spies[name] = functools.update_wrapper(functools.partial(seed, name, real), real)
        setattr(module, seeder, spies[name])
    try:
        yield
    finally:
        for name, (module, seeder, *_) in _GENERATORS.items():
            if getattr(module, seeder) is spies[name]:  # or else the block has patched it
                setattr(module, seeder, spies[name].__wrapped__)


def states_of(seeded: set[str]) -> dict[str, Any]:
    return {name: _GENERATORS[name].read() for name in seeded}


def take_up(states: dict[str, Any]) -> None:
    for name, state in states.items():
        _GENERATORS[name].write(state)
