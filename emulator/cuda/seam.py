"""Attaching virtual GPUs to a rank. torch is patched only when the first rank with GPUs starts."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence

from emulator.cuda import api, profiling, refusals
from emulator.cuda.devices import ATTACHED, Gpus
from emulator.cuda.tensors import callbacks, dtensors, native, saving
from emulator.cuda.tensors.mode import GpuMode
from emulator.runtime.patches import Aliases, Namespace, Patches
from emulator.runtime.rank import Rank

Seams = Sequence[Callable[[Patches], None]]  # of higher layers, that only ranks with GPUs need

_ALIASES = Aliases(api.ALIASES)


class _GpuPatches:
    """The patches for virtual GPUs, which are applied on first use."""

    def __init__(
        self, patches: Patches, namespaces: Sequence[Namespace], further_seams: Seams
    ) -> None:
        # A nested set of patches is undone in the order of its creation, however late it fills.
        self._patches = patches.enter_context(Patches())
        self._namespaces, self._further_seams = namespaces, further_seams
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
            native,
            profiling,
            refusals,
            saving,
        ):
            part.install(inner)
        for install in self._further_seams:
            install(inner)


_patch_sets: list[_GpuPatches] = []  # empty in a real rank, whose GPUs are real


def enable_virtual_gpus(
    patches: Patches, namespaces: Sequence[Namespace], further_seams: Seams
) -> None:
    """Makes virtual GPUs available to the ranks that start before `patches` is undone."""
    dtensors.prepare(patches)
    _patch_sets.append(_GpuPatches(patches, namespaces, further_seams))
    patches.callback(_patch_sets.pop)
    _ALIASES.scan()  # once here, rather than in every fork


@contextlib.contextmanager
def virtual_gpus(rank: Rank) -> Iterator[None]:
    if not (rank.job.gpus and _patch_sets):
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
    _patch_sets[-1].open()
    gpus = ATTACHED[user] = owner.part(Gpus)
    gpus.mode = GpuMode(gpus)
    return gpus


@contextlib.contextmanager
def gpus_outside_ranks(owner: Rank) -> Iterator[None]:
    """Lends the owner's GPUs to all code outside any rank. Their tensors outlast the block."""
    try:
        with _attach(owner, None).mode if owner.job.gpus else contextlib.nullcontext():
            yield
    finally:
        ATTACHED.clear()


def transfer_gpus(owner: Rank, successor: Rank) -> None:
    """Gives the GPUs from `gpus_outside_ranks` to the rank that continues the program."""
    if (gpus := ATTACHED.get(None)) is not None:
        ATTACHED.pop(gpus.rank, None)
        ATTACHED[successor], gpus.rank = successor.share(Gpus, owner), successor


def drop_inherited_gpus() -> None:
    """Drops the inherited GPUs, in a forked process that is about to become a rank."""
    for gpus in set(ATTACHED.values()):
        gpus.mode.__exit__(None, None, None)
    ATTACHED.clear()
