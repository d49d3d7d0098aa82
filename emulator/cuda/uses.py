"""Telling the race detector which memory each launch, and the host, reads and writes."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from emulator.cuda.devices import Gpus
from emulator.cuda.placement import (
    PLAIN_TYPES,
    is_pinned_storage,
    no_torch_function,
    storage_device,
    storages_of,
    update_allocation_size,
)
from emulator.cuda.races import Launched, Layout, MemoryUses, layout_of, track, uses_of, whole
from emulator.cuda.stream_table import CALLBACK_STREAM
from emulator.cuda.streams import Stream
from emulator.model.trace.rank_events import MemoryAccess, StreamRace
from emulator.runtime.call_sites import capture_site

_FIRST_REPORTS = 4  # of each race; after these, only the 8th, the 16th and so on


def parts_of(tensor: Tensor) -> list[tuple[torch.UntypedStorage, Layout]]:
    """Torch functions must be switched off."""
    if type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided and not tensor.is_nested:
        storages = storages_of(tensor)
        return [(storages[0], layout_of(tensor))] if storages else []
    return [(storage, whole(storage)) for storage in storages_of(tensor)]


def tracked(gpus: Gpus, storage: torch.UntypedStorage) -> MemoryUses | None:
    """Returns None for pageable memory of the host's, which no stream uses behind its back."""
    if (uses := uses_of(storage)) is not None:
        return uses
    if (index := storage_device(storage)) is not None:
        return track(storage, gpus.current_stream(index).freed)
    if is_pinned_storage(storage):
        gpus.has_copied_pinned_memory = True
        return track(storage, None)
    return None


def note_allocated(gpus: Gpus, tensor: Tensor) -> None:
    """The memory belongs to the current stream, whichever uses it first."""
    for storage in storages_of(tensor):
        tracked(gpus, storage)


def reallocate(gpus: Gpus, storage: torch.UntypedStorage) -> None:
    """A storage that has changed its size has freed its memory, and got other memory."""
    update_allocation_size(storage, storage.nbytes())
    if (index := storage_device(storage)) is not None:
        track(storage, gpus.current_stream(index).freed)


def record_uses(
    gpus: Gpus,
    stream: Stream,
    access: MemoryAccess,
    read: Iterable[Tensor],
    written: Iterable[Tensor],
    picked: object = None,
) -> None:
    """`picked` is the tensor of which the launch uses only some elements, if there is one."""
    # torch itself calls `record_stream` for what it passes to a backward node or to a callback.
    is_torchs = gpus.thread.backward is not None or stream.name is CALLBACK_STREAM
    needs_recording = None if is_torchs else stream
    by = Launched(
        stream.queue, stream.queue.count_a_launch(), access, needs_recording, gpus.rank.now
    )
    record_launch(gpus, by, read, written, picked)


def record_launch(
    gpus: Gpus,
    by: Launched,
    read: Iterable[Tensor],
    written: Iterable[Tensor],
    picked: object = None,
) -> None:
    for is_write, tensors in ((False, read), (True, written)):
        for tensor in tensors:
            for storage, layout in parts_of(tensor):
                if (uses := uses_of(storage) or tracked(gpus, storage)) is not None:
                    part = layout._replace(is_whole=False) if tensor is picked else layout
                    for race in uses.add(by, part, is_write):
                        _report(gpus, race)


def check_host_uses(
    gpus: Gpus, name: str, read: Iterable[Tensor], written: Iterable[Tensor]
) -> None:
    """Later launches come after what the host does, so its uses need no record."""
    for is_write, tensors in ((False, read), (True, written)):
        for tensor in tensors:
            for storage, layout in parts_of(tensor):
                check_host_use(gpus, name, storage, layout, is_write)


def check_host_use(
    gpus: Gpus, name: str, storage: torch.UntypedStorage, layout: Layout, is_write: bool = False
) -> None:
    if (uses := uses_of(storage)) is not None:
        for use in uses.unordered(gpus.host.clock, layout, is_write):
            access = MemoryAccess(name, None, capture_site(), is_write)
            _report(gpus, use.race_with(access, gpus.host.place()))


def read_back(gpus: Gpus, name: str, storage: torch.UntypedStorage, layout: Layout) -> None:
    """The host is about to read the memory itself, where for real it would first copy it over."""
    if not gpus.has_queues:
        return
    if (index := storage_device(storage)) is not None:
        stream = gpus.current_stream(index)
        access = MemoryAccess(name, stream.name, capture_site())
        by = Launched(stream.queue, stream.queue.count_a_launch(), access, stream, gpus.rank.now)
        for race in (tracked(gpus, storage) or track(storage, None)).add(by, layout, False):
            _report(gpus, race)
        stream.synchronize()
    else:
        check_host_use(gpus, name, storage, layout)


def read_back_tensor(gpus: Gpus, name: str, tensor: Tensor) -> None:
    with no_torch_function():
        for storage, layout in parts_of(tensor):
            read_back(gpus, name, storage, layout)


def record_stream(gpus: Gpus, tensor: Tensor, stream: Stream) -> None:
    with no_torch_function():
        for storage in storages_of(tensor):
            if (uses := tracked(gpus, storage)) and not any(it is stream for it in uses.recorded):
                uses.recorded += (stream,)


def _report(gpus: Gpus, race: StreamRace) -> None:
    """Other ranks may turn out to order one round of a loop and not the next, so several go."""
    key = race.first, race.second
    gpus.races[key] = count = gpus.races[key] + 1
    if count <= _FIRST_REPORTS or count.bit_count() == 1:
        gpus.rank.tell(race)
