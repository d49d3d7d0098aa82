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
    torch.manual_seed(state[0])  # also seeds the GPUs
    torch.set_rng_state(state[1])


class _GlobalGenerator(NamedTuple):
    module: Any
    seed_function: str
    read: Callable[[], Any]
    write: Callable[[Any], None]


_GENERATORS = {
    "python": _GlobalGenerator(random, "seed", random.getstate, random.setstate),
    "numpy": _GlobalGenerator(np.random, "seed", np.random.get_state, np.random.set_state),
    "torch": _GlobalGenerator(torch, "manual_seed", _read_torch, _write_torch),
}


@contextlib.contextmanager
def recording_seeded(seeded: set[str]) -> Iterator[None]:
    """Adds to `seeded` the name of each global generator that the block seeds."""

    def seed(name: str, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        seeded.add(name)
        return real(*args, **kwargs)

    wrappers = {}
    for name, (module, seed_function, *_) in _GENERATORS.items():
        real = getattr(module, seed_function)
        wrappers[name] = functools.update_wrapper(functools.partial(seed, name, real), real)
        setattr(module, seed_function, wrappers[name])
    try:
        yield
    finally:
        for name, (module, seed_function, *_) in _GENERATORS.items():
            # otherwise the block has patched it again
            if getattr(module, seed_function) is wrappers[name]:
                setattr(module, seed_function, wrappers[name].__wrapped__)


def states_of(seeded: set[str]) -> dict[str, Any]:
    return {name: _GENERATORS[name].read() for name in seeded}


def restore_states(states: dict[str, Any]) -> None:
    """Sets the global generators to the states that `states_of` has returned."""
    for name, state in states.items():
        _GENERATORS[name].write(state)
