"""Handing a verdict to pytest: the ranks' output, their warnings, and the failure."""

from __future__ import annotations

import logging
import os
import shlex
import warnings
from collections import defaultdict
from collections.abc import Sequence

import pytest

from dryrank.pytest_plugin import REMARKS
from dryrank.pytest_plugin.rank import rank_events, remote_exception
from dryrank.pytest_plugin.verdicts import Verdict
from dryrank.report.text import printable
from dryrank.result import Result, traces_of
from emulator.diagnosis import wording
from emulator.diagnosis.findings import REMOVALS, partition
from emulator.errors import FindingWarning
from emulator.model.trace.records import CallerMessage
from emulator.runtime.children import descendants
from emulator.runtime.output import STREAMS


def conclude(item: pytest.Item, verdict: Verdict) -> None:
    """Returns only if the test has passed."""
    __tracebackhide__ = True
    show_output(item, verdict.result)
    _pass_on_warnings(verdict.result)
    recorded = (it for _, it in _letters(verdict.result) if isinstance(it, rank_events.Recorded))
    item.user_properties += [(it.name, it.value) for it in recorded]
    if verdict.has_passed:
        _warn_of_findings(item, verdict)
        warn_of_ended_children(verdict.result)
        return
    text = f"{verdict.diagnosis}\n\nReproduce: {_command(item, verdict)}"
    if verdict.error is None:
        __tracebackhide__ = False  # or pytest would remark that every frame is hidden
        raise pytest.fail.Exception(text, pytrace=False)
    if verdict.has_failed:
        remark(item, text)
    raise verdict.error


def remark(item: pytest.Item, text: str) -> None:
    """Shown beneath the traceback, if the test fails."""
    item.stash.setdefault(REMARKS, []).append(("dryrank", text))


def _command(item: pytest.Item, verdict: Verdict) -> str:
    option, (_, colons, name) = item.config.option, item.nodeid.partition("::")
    here = item.config.invocation_params.dir
    path = item.path.relative_to(here) if item.path.is_relative_to(here) else item.path
    command = ["pytest", f"{path}{colons}{name}", f"--dryrank-seed={verdict.result.seed}"]
    command += verdict.options
    if option.dryrank_gpus is not None:
        command.append(f"--dryrank-gpus={option.dryrank_gpus}")
    if option.dryrank_hardware is not None:
        command.append(f"--dryrank-hardware={option.dryrank_hardware}".rstrip("="))
    return printable(shlex.join(command + ["--dryrank-share-gpus"] * option.dryrank_share_gpus))


def show_output(item: pytest.Item, result: Result) -> None:
    """Unless it has been shown as it came."""
    for name in STREAMS if item.config.getoption("capture", "no") in ("fd", "sys") else ():
        _add_sections(item, name, [rank[name] for rank in result.ranks])
    logs = _replay_logs(item, result)
    _add_sections(item, "log", ["\n".join(logs[rank.rank]) for rank in result.ranks])


def _add_sections(item: pytest.Item, kind: str, texts: Sequence[str]) -> None:
    for ranks in partition(range(len(texts)), texts.__getitem__):
        item.add_report_section(f"call ({wording.ranks(ranks)})", kind, texts[ranks[0]])


def _letters(result: Result) -> list[tuple[int, object]]:
    remarks = (noted for trace in traces_of(result) for noted in trace.remarks)
    return [(rank, it.content) for rank, _, it in remarks if isinstance(it, CallerMessage)]


def _replay_logs(item: pytest.Item, result: Result) -> defaultdict[int, list[str]]:
    """To --log-file and the like. Gives each rank's lines for the report."""
    plugin = item.config.pluginmanager.get_plugin("logging-plugin")
    handlers = rank_events.pytests_handlers()
    lines = defaultdict(list)
    for rank, letter in _letters(result):
        if not isinstance(letter, rank_events.Logged):
            continue
        record = logging.makeLogRecord(letter.fields)
        for handler in (it for it in handlers if record.levelno >= it.level):
            if plugin is not None and handler is plugin.report_handler:
                lines[rank].append(handler.format(record))
            else:
                handler.handle(record)
    return lines


def _pass_on_warnings(result: Result) -> None:
    """The ranks' filters have already let these through."""
    warned = (it for _, it in _letters(result) if isinstance(it, rank_events.Warned))
    for letter in {(it.warning.text, it.file, it.line): it for it in warned}.values():
        if isinstance(warning := remote_exception.unpack(letter.warning), Warning):
            warnings.showwarning(warning, type(warning), letter.file, letter.line)


def warn_of_ended_children(result: Result) -> None:
    for notice in result.notices:
        if notice.startswith(descendants.NOTICE):
            warnings.warn(pytest.PytestWarning(notice), stacklevel=1)


def _warn_of_findings(item: pytest.Item, verdict: Verdict) -> None:
    """But not of those that the test asks for, by expecting them or with a fault."""
    expect, result = verdict.trial.expect, verdict.result
    wanted = {*((expect and expect.findings) or ()), *(REMOVALS if result.faults else ())}
    for finding in result.findings:
        if finding.kind == "warning" and finding.code not in wanted:
            place = next(iter(finding.locations), None)
            file, line = (place.file, place.line) if place else (item.path, 1)
            text = finding.text.removeprefix("warning: ")
            try:
                warnings.warn_explicit(text, FindingWarning, os.path.abspath(file), line)
            except FindingWarning:  # a filter has made it an error
                text = f"FindingWarning: {text}\n\nReproduce: {_command(item, verdict)}"
                raise pytest.fail.Exception(text, pytrace=False) from None
