"""The record of one attempt of a run. Ranks are global, and times are virtual nanoseconds."""

from __future__ import annotations

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from emulator.model.faults.fault import Fault
from emulator.model.gpu_memory import GpuMemoryUse, MemoryHistory
from emulator.model.trace.calls import Call, Group
from emulator.model.trace.choice_log import ChoiceLog
from emulator.model.trace.injections import Injection, TransferTime
from emulator.model.trace.rank_events import GpuWork, TimedEvent
from emulator.model.trace.rendezvous import GroupJoin, StoreConnect
from emulator.model.trace.totals import Total, Totals
from emulator.model.trace.waits import Failure, RankEnd, RankWait, UnevenWork, WaitSubject

if TYPE_CHECKING:
    from emulator.network.cluster import Cluster


class Step(NamedTuple):
    number: int
    start: int
    end: int


@dataclass
class Trace:
    world: int

    # What the ranks did.
    groups: list[Group] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    trimmed: Totals = field(default_factory=Totals)  # of the calls that have left `calls`
    trim_threshold: float = 0  # trimming is due once there are more calls than this
    group_joins: list[GroupJoin] = field(default_factory=list)
    store_connects: list[StoreConnect] = field(default_factory=list)
    events: list[TimedEvent] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    ends: dict[int, RankEnd] = field(default_factory=dict)
    # By a parent that went on, or by the launcher so that a node could join.
    ended_on_purpose: frozenset[int] = frozenset()
    # How ranks really ended, if any handled the launcher's SIGTERM. `ends` has where it found them.
    ends_after_sigterm: dict[int, RankEnd] = field(default_factory=dict)
    overdue: list[RankWait] = field(default_factory=list)  # ranks that reached the wall-clock limit
    uneven_work: UnevenWork | None = None  # the first case of it
    gpu_memory: dict[tuple[int, int], GpuMemoryUse] = field(default_factory=dict)  # by rank and GPU
    gpu_work: dict[int, deque[GpuWork]] = field(default_factory=dict)  # each rank's latest
    gpu_work_trimmed: int = 0
    memory_history: dict[tuple[int, int], MemoryHistory] = field(default_factory=dict)
    step_ends: dict[int, dict[int, int]] = field(default_factory=dict)  # of each rank's last two

    # Faults and their effects.
    faults: tuple[Fault, ...] = ()
    injections: list[Injection] = field(default_factory=list)
    # By fault and rank: how many calls matched the fault's trigger until it first fired.
    trigger_counts: Counter[tuple[int, int]] = field(default_factory=Counter)
    # The waits that each fault blocked, and when those got through after all.
    blocked_by: dict[WaitSubject, Injection] = field(default_factory=dict)
    unblocked_at: dict[WaitSubject, int] = field(default_factory=dict)
    cluster: Cluster | None = None
    transfer_times: list[TransferTime] = field(default_factory=list)

    # For a program that spawns its own ranks.
    parent: RankEnd | None = None
    parent_saw_failure: bool = False  # the parent read the exit code of a rank that failed
    absent: tuple[int, ...] = ()  # ranks that a command never started, so that none could begin

    # Where the trace came from.
    is_real: bool = False  # a hardware run, whose times are real
    is_without_data: bool = False  # its ranks had no tensors
    has_made_up_values: bool = False  # its ranks ran a program whose large tensors had no values
    is_imported: bool = False  # built from dumps, which do not say whether a rank finished
    had_gpus: bool = False  # whether real ranks saw any
    machines: int = 1  # on which the real ranks ran
    time_scale: float = 1  # what real times were divided by
    launcher_port: int | None = None

    # The attempt as a whole.
    attempt: int = 0  # how many restarts came before
    missing_nodes: tuple[int, ...] = ()  # by their numbers in the first attempt
    is_restartable: bool = False
    start: int = 0
    start_time: int | None = None  # what the virtual wall clock read at time 0
    duration: int = 0  # counted from the start of the run's first attempt
    choices: ChoiceLog = field(default_factory=ChoiceLog)
    deterministic: bool = True
    digest: str = ""
    notices: list[str] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)  # notices, shown only if the run fails

    def totals(self) -> list[Total]:
        """Returns the totals of all calls, trimmed or not."""
        kept = (call for call in self.calls if call.posted <= self.duration)
        return [*self.trimmed, *Totals().add(kept)]

    def note_gpu_memory(self, rank: int, use: GpuMemoryUse) -> None:
        """A rank's helper processes report under its number, and the highest peak stays."""
        known = self.gpu_memory.get((rank, use.gpu), use)
        highest = use if use.peak >= known.peak else known
        is_claimed = use.is_claimed or known.is_claimed
        self.gpu_memory[rank, use.gpu] = highest._replace(is_claimed=is_claimed)

    def gpu_peaks(self) -> Counter[int]:
        """Returns each rank's peak on its fullest GPU."""
        peaks = Counter[int]()
        for (rank, _), use in self.gpu_memory.items():
            peaks[rank] = max(peaks[rank], use.peak)
        return peaks

    def last_step(self, rank: int) -> Step | None:
        ends = self.step_ends.get(rank, {})
        number = max(ends, default=0)
        return Step(number, ends[number - 1], ends[number]) if number - 1 in ends else None

    def firings(self, fault: Fault) -> list[Injection]:
        return [
            injection
            for injection in self.injections
            if injection.fault.index == fault.index
            and self.start <= injection.time <= self.duration
        ]
