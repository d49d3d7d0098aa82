"""Attaching virtual GPUs to a rank. torch is patched only when the first rank with GPUs starts."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence

import torch

from emulator.cuda import futures, refusals
from emulator.cuda.api import bindings, classes, comm_hooks, functions, libraries
from emulator.cuda.composites import overrides
from emulator.cuda.devices import ATTACHED, Gpus
from emulator.cuda.kernels.mode import QueueMode
from emulator.cuda.no_data import mode as no_data_mode
from emulator.cuda.no_data import numbers, safetensors_files
from emulator.cuda.no_data import saving as saving_without_data
from emulator.cuda.tensors import callbacks, dtensors, native, saving, tracing
from emulator.cuda.tensors.mode import GpuMode
from emulator.cuda.triton import launches as triton_launches
from emulator.model.job import Job, JobResources
from emulator.runtime.current_rank import current
from emulator.runtime.files.overlay import seam as overlay
from emulator.runtime.patches import Aliases, Namespace, Patches
from emulator.runtime.rank import Rank

Seams = Sequence[Callable[[Patches], None]]  # of higher layers, that only ranks with GPUs need

_ALIASES = Aliases([*bindings.ALIASES, *classes.ALIASES, *functions.ALIASES])
_SEAMS = (
    bindings,
    classes,
    functions,
    libraries,
    comm_hooks,
    callbacks,
    dtensors,
    futures,
    native,
    overrides,
    refusals,
    triton_launches,
    saving,
    tracing,
)
# Each applies the patches on its first call. There is none in a real rank, whose GPUs are real.
_installers: list[Callable[[Job], None]] = []


def enable_virtual_gpus(
    patches: Patches, namespaces: Sequence[Namespace], further_seams: Seams
) -> None:
    """Makes virtual GPUs available to the ranks that start before `patches` is undone."""
    dtensors.prepare(patches)
    # A nested set of patches is undone in the order of its creation, however late it fills.
    outer = patches.enter_context(Patches())

    @functools.cache
    def install_without_data(resources: JobResources) -> None:
        inner = outer.enter_context(Patches())
        overlay.install(inner, resources)
        for seam in (no_data_mode, numbers, saving_without_data, safetensors_files):
            seam.install(inner)

    @functools.cache
    def install_once() -> None:
        outer.enter_context(_ALIASES.swapped([vars(sys.modules["__main__"]), *namespaces]))
        inner = outer.enter_context(Patches())
        for install_seam in (*(seam.install for seam in _SEAMS), *further_seams):
            install_seam(inner)

    def install(job: Job) -> None:
        install_once()
        if job.skips_large_tensors:
            install_without_data(job.resources)

    _installers.append(install)
    patches.callback(_installers.pop)
    _ALIASES.scan()  # once here, rather than in every fork


@contextlib.contextmanager
def virtual_gpus(rank: Rank) -> Iterator[None]:
    if not ((rank.job.gpus or rank.job.skips_large_tensors) and _installers):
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
    _installers[-1](owner.job)
    gpus = ATTACHED[user] = owner.part(Gpus)
    gpus.mode = GpuMode(gpus) if gpus.has_data else no_data_mode.NoDataMode(gpus)
    gpus.queue_mode = None if owner.job.runs_steps else QueueMode(gpus)
    if not gpus.has_data:
        gpus.queue_operators()
    _expose_to_faults(gpus)
    return gpus


def _expose_to_faults(gpus: Gpus) -> None:
    if faults := gpus.rank.faults:
        faults.fail_gpu, faults.let_gpus_catch_up = gpus.fail, gpus.rank.let_gpus_catch_up


@contextlib.contextmanager
def gpus_outside_ranks(owner: Rank) -> Iterator[None]:
    """Lends the owner's GPUs to all code outside any rank. Their tensors outlast the block."""
    gpus = _attach(owner, None) if owner.job.gpus or owner.job.skips_large_tensors else None
    try:
        with gpus.mode if gpus else contextlib.nullcontext():
            yield
    finally:
        if gpus:
            gpus.stop_queueing()
        ATTACHED.clear()


def transfer_gpus(owner: Rank, successor: Rank) -> None:
    """Gives the GPUs from `gpus_outside_ranks` to the rank that continues the program."""
    if (gpus := ATTACHED.get(None)) is not None:
        ATTACHED.pop(gpus.rank, None)
        ATTACHED[successor], gpus.rank = successor.share(Gpus, owner), successor
        gpus.report_soon()
        _expose_to_faults(gpus)


def drop_inherited_gpus() -> None:
    """Drops the inherited GPUs, in a forked process that is about to become a rank."""
    for gpus in set(ATTACHED.values()):
        gpus.mode.__exit__(None, None, None)
        gpus.stop_queueing()
    ATTACHED.clear()


def count_real_gpus() -> int:
    """torch's own count asks bindings that have stand-ins, so the caller's GPUs are set aside."""
    with contextlib.ExitStack() as stack:
        if (rank := current()) in ATTACHED:
            stack.callback(ATTACHED.__setitem__, rank, ATTACHED.pop(rank))
        return torch.cuda.device_count()
