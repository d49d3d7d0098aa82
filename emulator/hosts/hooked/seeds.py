"""Seeding a process that something else has started, as a rank's process is seeded."""

from __future__ import annotations

import os
import random
import sys
import zlib
from collections.abc import Callable
from typing import Any

from emulator.hosts.attached.messages import number_in
from emulator.model.job import Job


def restart_for_hash_seed(job: Job, rank: int) -> None:
    """Python reads its string-hash seed only as it starts. A seed of the user's own stays."""
    seeds = [str(job.hash_seed(number)) for number in range(job.options.hash_seeds)]
    wanted, given = seeds[rank % len(seeds)], os.environ.get("PYTHONHASHSEED")
    if given != wanted and given in (None, *seeds):
        argv = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, argv, {**os.environ, "PYTHONHASHSEED": wanted})


def likely_rank() -> int | None:
    rank = number_in("RANK")
    return number_in("LOCAL_RANK") if rank is None else rank


class GlobalGenerators:
    """Seeds only those generators that the program has neither seeded nor drawn from."""

    def __init__(self) -> None:
        self._access: dict[str, tuple[Callable[[], object], Callable[[int], object]]] = {}
        self._states: dict[str, object] = {}
        self._add("python", random.getstate, random.seed)
        os.register_at_fork(after_in_child=self._note_reseeding)

    def _add(self, name: str, read: Callable[[], object], seed: Callable[[int], object]) -> None:
        self._access[name], self._states[name] = (read, seed), read()

    def _note_reseeding(self) -> None:
        self._states["python"] = random.getstate()  # a fork reseeds only this generator

    def add_numpy(self, module: Any) -> None:
        def read() -> object:
            _, keys, *rest = module.get_state()
            return keys.tobytes(), rest

        self._add("numpy", read, module.seed)

    def add_torch(self, torch: Any) -> None:
        generator = torch.default_generator
        self._add("torch", lambda: generator.get_state().numpy().tobytes(), generator.manual_seed)

    def seed(self, job: Job, rank: int | None) -> None:
        """Processes whose ranks are not yet known are told apart by their command lines."""
        if rank is None:
            rank = zlib.crc32(os.fsencode(" ".join(sys.orig_argv[1:])))
        for name, (read, seed) in self._access.items():
            if read() == self._states[name]:
                seed(job.seed_for(name, rank))
                self._states[name] = read()
