"""What launchers, schedulers and NCCL itself write: how ranks ended, and how many there are."""

from __future__ import annotations

import re
import signal

from emulator.incidents.logs.lines import Line, Source
from emulator.incidents.logs.records import (
    MOST_RECORDS,
    Cause,
    Error,
    Evidence,
    Exit,
    Remark,
    quoted,
)

KEYWORDS = (
    *("exitcode", "local_rank", "ing process ", "shutdown process", "terminated with", "NCCL WARN"),
    *(
        "nranks",
        "world_size",
        "WORLD_SIZE",
        "orld size",
        "peer ranks",
        "clients joined",
        "across cluster",
    ),
    *(
        "slurmstepd",
        "srun:",
        "DUE TO",
        "oom-kill",
        "oom_kill",
        "OOMKilled",
        "death signal",
        "worker died",
    ),
    *("exited on signal", "return code", "ChildFailedError", "world_rank"),
)

_KEYWORD = re.compile("|".join(map(re.escape, KEYWORDS)))
SUMMARY_RANK = re.compile(r"\s*rank\s*: (\d{1,6}) \(local_rank: (\d{1,6})\)")
_SUMMARY_EXIT = re.compile(r"\s*exitcode\s*: (-?\d{1,4}) \(pid: (\d{1,9})\)")
_FAILED = re.compile(r"failed \(exitcode: -?\d+\) local_rank: \d+ \(pid: (\d{1,9})\)")
_ENDED = re.compile(r"(?:Sending|Unable to shutdown) process (\d{1,9})")
_SPAWNED = re.compile(
    r"[Pp]rocess (\d{1,6}) terminated with "
    r"(?:the following error|signal (SIG\w+)|exit code (\d{1,3}))"
)
_OF_LIGHTNING = re.compile(
    r"\[rank: (\d{1,6})\] Child process with PID \d+ terminated with code (-?\d{1,3})"
)
_OF_MPIRUN = re.compile(r"process rank (\d{1,6}) with PID .{0,200} exited on signal (\d{1,2})")
_WORLD = re.compile(
    r"(?<![a-zA-Z_])(?:world[_ ]size)['\"]?\s?[=:]\s?['\"]?(\d{1,6})\b", re.IGNORECASE
)
_RAY_RANK = re.compile(r"\(.{0,200}ip=(\S{1,60}), pid=(\d+)\) world_rank=(\d{1,6})")
_AT_LEAST = re.compile(r"\bnranks (\d{1,6})|\d/(\d{1,6}) clients joined")
_PEERS = re.compile(r"Expected number of connected peer ranks is : (\d{1,6})")
_FOLDED = re.compile(r"\[repeated \d+x across cluster\]")
_NCCL_WARNING = re.compile(r"NCCL WARN (.*)")
_NETWORK = re.compile(r"NET/|Net :|socket|remote peer", re.IGNORECASE)
_TIME_IS_UP = "the job reached its time limit"
_REMARKS = {
    re.compile(r"DUE TO TIME LIMIT"): _TIME_IS_UP,
    re.compile(r"DUE TO (NODE FAILURE|PREEMPTION)"): "the scheduler took a node away",
    re.compile(r"oom[-_]kill|OOMKilled|Out Of Memory"): "a node ran out of memory",
    re.compile(r"srun: error: .{0,200}(Killed|fault|Bus error)"): "a task died of a signal",
    re.compile(r"Received \S+ death signal"): "the launcher was told to stop",
    re.compile(r"A worker died or was killed"): "Ray lost a worker",
    # Its line has the command of the node's last rank, whichever has failed.
    re.compile(r"exits with return code = -?[1-9]"): "DeepSpeed's launcher saw a rank fail",
}


class LauncherReader:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._subjects: dict[Source, int] = {}  # the rank of which each launcher now speaks
        self.is_in_a_summary = False  # torchrun's, as opposed to that of `mp.spawn`
        # Of workers. Nodes that share a file may have the same pids.
        self._ended: set[int] = set()  # by the launcher, after another's failure
        self._failed: set[int] = set()  # first on their nodes
        self._listed: set[int] = set()  # in summaries
        self._failures = self._first_of_the_node = 0
        self._lowest_rank: int | None = None

    def subject_of(self, source: Source) -> int | None:
        return self._subjects.get(source)

    def end_subject(self, source: Source) -> None:
        self._subjects.pop(source, None)

    def count_ranks(self) -> None:
        """If the file is of one node, each of its pids is a rank, also one that has no line."""
        if self._failures == 1:
            count = self._first_of_the_node + len(self._ended | self._listed)
            self._evidence.least_world = max(self._evidence.least_world, count)

    def read(self, line: Line) -> bool:
        """Returns whether the line is a launcher's own."""
        source, text = line.source, line.text
        if source.rank is not None and (
            self._lowest_rank is None or source.rank < self._lowest_rank
        ):
            self._lowest_rank = source.rank
        if not _KEYWORD.search(text):
            return False
        if found := SUMMARY_RANK.match(text):
            rank, local_rank = map(int, found.groups())
            self._speak_of(source, rank, is_in_a_summary=True)
            self._first_of_the_node = rank - local_rank
            self._evidence.least_world = max(self._evidence.least_world, rank + 1)
        elif (found := _SUMMARY_EXIT.match(text)) and source in self._subjects:
            code, pid = map(int, found.groups())
            _keep(self._listed, pid)
            is_ended = pid in self._ended and pid not in self._failed  # even if it took a SIGKILL
            self._add_exit(line, self._subjects[source], -signal.SIGTERM if is_ended else code)
        elif found := _FAILED.search(text):
            _keep(self._failed, int(found[1]))
            self._failures += 1
        elif found := _ENDED.search(text):
            _keep(self._ended, int(found[1]))
        elif found := _SPAWNED.search(text):
            self._read_spawned(line, found)
        elif found := _OF_LIGHTNING.search(text):
            self._add_exit(line, int(found[1]), int(found[2]))
        elif found := _OF_MPIRUN.search(text):
            self._add_exit(line, int(found[1]), -int(found[2]))
        else:
            self._read_remark(line)
            return False
        return True

    def _speak_of(self, source: Source, rank: int, is_in_a_summary: bool) -> None:
        if len(self._subjects) < MOST_RECORDS:
            self._subjects[source], self.is_in_a_summary = rank, is_in_a_summary

    def _add_exit(self, line: Line, rank: int | None, code: int) -> None:
        self._evidence.add(Source(line.source.file, rank=rank), Exit(quoted(line), code))

    def _read_spawned(self, line: Line, found: re.Match[str]) -> None:
        """`mp.spawn` counts its own node's processes, which are the ranks only on the first."""
        index, name, status = int(found[1]), found[2], int(found[3] or 1)
        code = -signal.Signals[name] if name in signal.Signals.__members__ else status
        is_the_rank = index >= (self._lowest_rank or 0)
        if is_the_rank:
            self._speak_of(line.source, index, is_in_a_summary=False)
        self._add_exit(line, index if is_the_rank else None, code)

    def _read_remark(self, line: Line) -> None:
        evidence, source, text = self._evidence, line.source, line.text
        evidence.is_folded |= bool(_FOLDED.search(text))
        if found := _WORLD.search(text):
            evidence.stated_worlds.add(int(found[1]))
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
                evidence.add(
                    Source(""),
                    Remark(quoted(line), meaning, False, meaning == _TIME_IS_UP),
                    meaning,
                )

    def _read_warning(self, line: Line, found: re.Match[str]) -> None:
        quotation = quoted(line, found.start())
        if found[1].startswith("Cuda failure") and "peer" not in found[1]:
            self._evidence.add(line.source, Error(quotation, "", found[1], Cause.OWN), Cause.OWN)
        elif _NETWORK.search(found[1]):
            meaning = "[has|have] a network error in NCCL, as a dead peer also causes"
            self._evidence.add(line.source, Remark(quotation, meaning), meaning)


def _keep(pids: set[int], pid: int) -> None:
    if len(pids) < MOST_RECORDS:
        pids.add(pid)
