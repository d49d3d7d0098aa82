"""From a trace to the dumps that torch would have written at the end of the run."""

from __future__ import annotations

from emulator.backends.registry import DEFAULT_BACKEND
from emulator.comm.recorder.contents import Moment, contents_of
from emulator.comm.recorder.from_calls import RecordedCalls
from emulator.comm.recorder.own_files import as_a_file
from emulator.diagnosis.history import History
from emulator.model.recorder_entries import DumpOptions
from emulator.model.trace.trace import Trace
from emulator.model.units import SECOND

_EPOCH = 1_700_000_000 * SECOND


class DumpWriter:
    """Builds each rank's dumps: one for each recorder that the run used."""

    def __init__(self, trace: Trace) -> None:
        self._moment = Moment(trace.duration, _EPOCH)
        self._recorded = RecordedCalls(trace, trace.duration)
        first = trace.groups[0].traits if trace.groups else DEFAULT_BACKEND.traits
        self.backends = sorted(self._recorded.in_use or {first.recorder})
        crashed = {} if trace.is_imported else History(trace).crashed
        self.dead = sorted(crashed) if len(crashed) < trace.world else []
        self.living = sorted(set(range(trace.world)).difference(self.dead))

    def dump(self, rank: int, backend: str) -> bytes:
        entries = list(self._recorded.entries(rank, backend))
        groups = self._recorded.groups(rank, backend)
        return as_a_file(contents_of(entries, groups, self._moment, DumpOptions()))
