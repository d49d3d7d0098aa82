"""The dumps that a rank asks for while it runs, or that its watchdog writes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import cast

from emulator.backends.registry import backend_named
from emulator.comm.protocol import DumpRecorder
from emulator.comm.recorder.contents import (
    Contents,
    Moment,
    Recorded,
    as_json,
    as_pickle,
    contents_of,
)
from emulator.comm.recorder.from_calls import RecordedCalls
from emulator.comm.recorder.own_files import as_a_file, write_for_a_rank
from emulator.comm.world import RankTask, World
from emulator.kernel.tasks import Task
from emulator.model.recorder_entries import DumpFile, DumpOptions
from emulator.model.trace.calls import Group


class LiveRecorders:
    def __init__(self, world: World) -> None:
        self._world = world
        self._first_ids: dict[tuple[int, str], int] = {}  # since a reset, by rank and recorder

    def dump(self, rank: int, request: DumpRecorder) -> bytes:
        contents = self._contents(self._recorded(), rank, request.recorder, request.options)
        return (as_json if request.is_json else as_pickle)(contents)

    def reset(self, rank: int, recorder: str) -> None:
        if entries := _entries(self._recorded(), rank, recorder)[0]:
            self._first_ids[rank, recorder] = entries[-1][0].record_id + 1

    def write(self, recorder: str, files: Mapping[Task, DumpFile]) -> None:
        recorded = self._recorded()
        for rank, (path, options) in files.items():
            dump = as_a_file(self._contents(recorded, rank.index, recorder, options))
            if failure := write_for_a_rank(path, dump):
                cast(RankTask, rank).host.log(failure)

    def _recorded(self) -> RecordedCalls:
        return RecordedCalls(self._world.trace, self._world.now)

    def _contents(
        self, recorded: RecordedCalls, rank: int, recorder: str, options: DumpOptions
    ) -> Contents:
        entries, groups = _entries(recorded, rank, recorder) if options.size > 0 else ([], {})
        if first := self._first_ids.get((rank, recorder)):
            entries = [
                (entry._replace(record_id=entry.record_id - first), call)
                for entry, call in entries
                if entry.record_id >= first
            ]
        moment = Moment(self._world.now, self._world.trace.start_time or 0)
        return contents_of(entries, groups, moment, options)


def _entries(
    recorded: RecordedCalls, rank: int, recorder: str
) -> tuple[list[Recorded], dict[tuple[str, str], Group]]:
    """On streams a rank makes its own entries, since a trace shows no batches and few shapes."""
    if not backend_named(recorder).traits.uses_streams:
        return list(recorded.entries(rank, recorder)), recorded.groups(rank, recorder)
    entries = [(entry, call) for call in recorded.calls(rank, recorder) for entry in call.entries]
    return entries, {entry.process_group: call.group for entry, call in entries}
