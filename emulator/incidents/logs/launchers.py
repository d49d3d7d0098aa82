"""What launchers, schedulers and NCCL itself write: how ranks ended, and how many there are."""

from __future__ import annotations

import re
import signal

from emulator.incidents.logs.lines import Line, Source
from emulator.incidents.logs.records import Cause, Error, Evidence, Exit, Remark, quoted

KEYWORDS = (
    *("exitcode", "local_rank", "ing process ", "shutdown process", "terminated with", "NCCL WARN"),
    *("nranks", "world_size", "WORLD_SIZE", "orld size", "peer ranks", "clients joined", "across"),
    *("slurmstepd", "srun:", "OOMKilled", "death signal", "worker died"),
)

_SUMMARY_RANK = re.compile(r"\s*rank\s*: (\d{1,6}) \(local_rank: \d+\)")
_SUMMARY_EXIT = re.compile(r"\s*exitcode\s*: (-?\d{1,4}) \(pid: (\d{1,9})\)")
_FAILED = re.compile(r"[EW]\d{4} [\d:.]+ (\d{1,20}) .{0,200}failed \(exitcode: -?\d+\) local_rank")
_ENDED = re.compile(r"(?:Sending|Unable to shutdown) process (\d{1,9})")
_SPAWNED = re.compile(r"[Pp]rocess (\d{1,6}) terminated with (the following error|signal SIG\w+)")
_WORLD = re.compile(
    r"(?<![a-zA-Z_])(?:world[_ ]size)['\"]?\s?[=:]\s?['\"]?(\d{1,6})\b", re.IGNORECASE
)
_RAY_RANK = re.compile(r"\(.{0,200}ip=(\S{1,60}), pid=(\d+)\) world_rank=(\d{1,6})")
_AT_LEAST = re.compile(r"\bnranks (\d{1,6})|\d/(\d{1,6}) clients joined")
_PEERS = re.compile(r"Expected number of connected peer ranks is : (\d{1,6})")
_FOLDED = re.compile(r"\[repeated \d+x across cluster\]")
_NCCL_WARNING = re.compile(r"NCCL WARN (.*)")
_NETWORK = re.compile(r"NET/|Net :|socket|remote peer", re.IGNORECASE)
_REMARKS = {
    re.compile(r"DUE TO TIME LIMIT"): "the job reached its time limit",
    re.compile(r"DUE TO (NODE FAILURE|PREEMPTION)"): "the scheduler took a node away",
    re.compile(r"oom[-_]kill|OOMKilled|Out Of Memory"): "a node ran out of memory",
    re.compile(r"srun: error: .{0,200}(Killed|fault|Bus error)"): "a task died of a signal",
    re.compile(r"Received \S+ death signal"): "the launcher was told to stop",
    re.compile(r"A worker died or was killed"): "Ray lost a worker",
}


class LauncherReader:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._subjects: dict[Source, int] = {}  # the rank of which each launcher now speaks
        self.is_in_a_summary = False  # torchrun's, as opposed to that of `mp.spawn`

    def subject_of(self, source: Source) -> int | None:
        return self._subjects.get(source)

    def end_subject(self, source: Source) -> None:
        self._subjects.pop(source, None)

    def failed_agent(self, line: Line) -> str | None:
        """Returns the pid of the launcher, if the line says that its attempt has failed."""
        found = _FAILED.match(line.text) if "failed (exitcode" in line.text else None
        return found and found[1]

    def read(self, line: Line) -> bool:
        """Returns whether the line is a launcher's own."""
        evidence, source, text = self._evidence, line.source, line.text
        if found := _SUMMARY_RANK.match(text):
            self._subjects[source], self.is_in_a_summary = int(found[1]), True
            evidence.least_world = max(evidence.least_world, int(found[1]) + 1)
        elif (found := _SUMMARY_EXIT.match(text)) and source in self._subjects:
            ended = Exit(quoted(line), int(found[1]), int(found[2]))
            evidence.add(Source(source.file, rank=self._subjects[source]), ended)
        elif found := _SPAWNED.search(text):
            self._subjects[source], self.is_in_a_summary = int(found[1]), False
            number = signal.Signals.__members__.get(found[2].removeprefix("signal "), -1)
            evidence.add(Source(source.file, rank=int(found[1])), Exit(quoted(line), -number))
        elif found := _ENDED.search(text):
            evidence.end_pid(int(found[1]))
        else:
            self._read_remark(line)
            return False
        return True

    def _read_remark(self, line: Line) -> None:
        evidence, source, text = self._evidence, line.source, line.text
        evidence.is_folded |= bool(_FOLDED.search(text))
        if found := _WORLD.search(text):
            evidence.name_world(int(found[1]))
        elif found := _AT_LEAST.search(text):
            evidence.least_world = max(evidence.least_world, int(found[1] or found[2]))
        elif found := _PEERS.search(text):
            evidence.least_world = max(evidence.least_world, int(found[1]) + 1)
        if found := _RAY_RANK.search(text):
            for label in (f"pid={found[2]}", f"pid={found[2]}, ip={found[1]}"):
                evidence.name_rank(Source(source.file, (label,)), int(found[3]))
        elif found := _NCCL_WARNING.search(text):
            self._read_warning(line, found)
        for pattern, meaning in _REMARKS.items():
            if pattern.search(text):
                evidence.add(Source(""), Remark(quoted(line), meaning, False), meaning)

    def _read_warning(self, line: Line, found: re.Match[str]) -> None:
        quotation = quoted(line, found.start())
        if found[1].startswith("Cuda failure") and "peer" not in found[1]:
            self._evidence.add(line.source, Error(quotation, "", found[1], Cause.OWN), Cause.OWN)
        elif _NETWORK.search(found[1]):
            meaning = "[has|have] a network error in NCCL, as a dead peer also causes"
            self._evidence.add(line.source, Remark(quotation, meaning), meaning)
