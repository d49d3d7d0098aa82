"""Giving a rank its virtual GPUs. Nothing is patched until a rank that has some starts."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence

from emulator.c10d.streamed import factors, param_comms
from emulator.cuda import api, profiling, refusals
from emulator.cuda.devices import ATTACHED, Gpus
from emulator.cuda.tensors import callbacks, dtensors, native, saving
from emulator.cuda.tensors.mode import GpuMode
from emulator.runtime.patches import Aliases, Namespace, Patches
from emulator.runtime.rank import Rank

_ALIASES = Aliases(api.ALIASES)


class _Seam:
    def __init__(self, patches: Patches, namespaces: Sequence[Namespace]) -> None:
        # Its own, so that they are undone in their place among the other seams.
        self._patches = patches.enter_context(Patches())
        self._namespaces = namespaces
        self._is_open = False

    def open(self) -> None:
        if self._is_open:
            return
        self._is_open = True
        namespaces = [vars(sys.modules["__main__"]), *self._namespaces]
        self._patches.enter_context(_ALIASES.swapped(namespaces))
        inner = self._patches.enter_context(Patches())
        for part in (
            api,
            callbacks,
            dtensors,
            factors,
            native,
            param_comms,
            profiling,
            refusals,
            saving,
        ):
            part.install(inner)


_seams: list[_Seam] = []  # empty in a real rank, whose GPUs are real


def offer(patches: Patches, namespaces: Sequence[Namespace]) -> None:
    dtensors.prepare(patches)
    _seams.append(_Seam(patches, namespaces))
    patches.callback(_seams.pop)
    _ALIASES.scan()  # once here, rather than in every fork


@contextlib.contextmanager
def virtual_gpus(rank: Rank) -> Iterator[None]:
    if not (rank.job.gpus and _seams):
        yield
        return
    gpus = _attach(rank, rank)
    try:
        with gpus.mode:
            yield
    finally:
        del ATTACHED[rank]
        gpus.close()


def _attach(owner: Rank, user: Rank | None) -> Gpus:
    _seams[-1].open()
    gpus = ATTACHED[user] = owner.part(Gpus)
    gpus.mode = GpuMode(gpus)
    return gpus


@contextlib.contextmanager
def outside_gpus(owner: Rank) -> Iterator[None]:
    """For all code that belongs to no rank. What they hold outlasts the block."""
    try:
        with _attach(owner, None).mode if owner.job.gpus else contextlib.nullcontext():
            yield
    finally:
        ATTACHED.clear()


def hand_over_gpus(owner: Rank, heir: Rank) -> None:
    if (gpus := ATTACHED.get(None)) is not None:
        ATTACHED.pop(gpus.rank, None)
        ATTACHED[heir], gpus.rank = heir.share(Gpus, owner), heir


def leave_the_parents_gpus() -> None:
    """In a fork that is to be a rank of its own."""
    for gpus in set(ATTACHED.values()):
        gpus.mode.__exit__(None, None, None)
    ATTACHED.clear()
