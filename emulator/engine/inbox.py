"""A file of reports from code that has no connection to the engine.

Real child processes, forks and threads of no rank append to it, with the start-up hook's `report`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import json
import os
from collections.abc import Iterator
from typing import Any

from emulator.model.job import Job
from emulator.model.made_up import MadeUpUse, Use
from emulator.model.source import CallSite, Frame, user_frames
from emulator.model.trace.rank_events import Hazard, TimedEvent, is_emulator_limit
from emulator.model.trace.trace import Trace
from emulator.temp_folders import temporary_folder

_VARIABLE = "DRYRANK_INBOX"
_UNSEEN = frozenset({"unseen-ranks"})
_HELPERS = "A rank's helper process joined a real process group. What it did there was not checked."


@contextlib.contextmanager
def with_inbox(job: Job) -> Iterator[Job]:
    if job.runs_steps:  # a scenario's steps start no process or thread
        yield job
        return
    with temporary_folder() as folder:
        variable = _VARIABLE, os.path.join(folder, "inbox")
        yield dataclasses.replace(job, variables=(*job.variables, variable))


def inbox_of(job: Job) -> str:
    return dict(job.variables).get(_VARIABLE, "")


def take_reports(job: Job) -> list[dict[str, Any]]:
    try:
        with open(inbox_of(job), "r+b") as inbox:
            fcntl.flock(inbox, fcntl.LOCK_EX)
            lines = inbox.readlines()
            inbox.truncate(0)
    except FileNotFoundError:
        return []
    return [json.loads(line) for line in lines if line.endswith(b"\n")]


def read_inbox(job: Job, trace: Trace) -> None:
    """Adds the reports to the trace, each at the time when its process was started."""
    reports = take_reports(job)
    running = {report["worker"] for report in reports if "worker" in report}
    running -= {report.get("ended") for report in reports}
    known = {rank for rank, _, event in trace.events if is_emulator_limit(event, _UNSEEN)}
    for report in reports:
        rank, size = report["rank"], report.get("size", 0)
        site, started_at = _site(report["stack"]), _site(report["started_at"])
        start = ("a real process", started_at) if started_at.frames else None
        hazard: Hazard | MadeUpUse
        if "made_up" in report:
            hazard = MadeUpUse(Use[report["made_up"]], site)
        elif "refused" in report:
            hazard = Hazard("unsupported", report["refused"], site)
        elif report.get("needs_a_gpu") and job.gpus:
            what = "a GPU in a real process, where the virtual ones do not reach"
            hazard = Hazard("unsupported", what, site, start)
        elif rank in known:
            continue  # the engine has already found its real workers
        elif size > 1 and _is_in_emulated_group(rank, trace):
            if _HELPERS not in trace.notices:
                trace.notices.append(_HELPERS)
            continue  # the job's ranks are the emulated ones
        elif size > 1 or (size and job.is_script and job.world == 1 and not trace.groups):
            hazard = Hazard("unseen-ranks", f"a real process group of {size}", site, start)
        elif report.get("worker") in running and job.is_script and not trace.groups:
            hazard = Hazard("unseen-ranks", "real processes that are each given a rank", site)
        else:
            continue
        trace.events.append(TimedEvent(rank, min(report["time"], trace.duration), hazard))


def _is_in_emulated_group(rank: int, trace: Trace) -> bool:
    return any(len(group.members) > 1 and rank in group.members for group in trace.groups)


def _site(stack: list[list[Any]]) -> CallSite:
    return CallSite(user_frames(Frame(*frame) for frame in stack))
