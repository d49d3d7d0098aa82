"""Handing a verdict to pytest: the ranks' output, their warnings, and the failure."""

from __future__ import annotations

import logging
import os
import shlex
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeVar

import pytest

from dryrank.pytest_plugin.failure_notes import add_note
from dryrank.pytest_plugin.rank import rank_events, remote_exception
from dryrank.pytest_plugin.verdicts import PytestVerdict
from dryrank.report.text import printable
from dryrank.result import Result, traces_of
from emulator.diagnosis import wording
from emulator.diagnosis.findings import REMOVALS, partition
from emulator.errors import FindingWarning
from emulator.model.trace.rank_events import CallerMessage
from emulator.runtime.children import descendants
from emulator.runtime.output import STREAMS

E = TypeVar("E")


def report_verdict(item: pytest.Item, verdict: PytestVerdict) -> None:
    """Returns only if the test has passed."""
    __tracebackhide__ = True
    show_output(item, verdict.result)
    _replay_warnings(verdict.result)
    properties = _events(verdict.result, rank_events.PropertyRecorded)
    item.user_properties += [(event.name, event.value) for _, event in properties]
    if verdict.has_passed:
        _warn_of_findings(item, verdict)
        warn_of_ended_children(verdict.result)
        return
    text = f"{verdict.diagnosis}\n\nReproduce: {_command(item, verdict)}"
    if verdict.error is None:
        __tracebackhide__ = False  # or pytest would complain that every frame is hidden
        raise pytest.fail.Exception(text, pytrace=False)
    if verdict.has_failed:
        add_note(item, text)
    raise verdict.error


def _command(item: pytest.Item, verdict: PytestVerdict) -> str:
    """Returns the command that repeats the verdict's run."""
    option, (_, colons, name) = item.config.option, item.nodeid.partition("::")
    here = item.config.invocation_params.dir
    path = item.path.relative_to(here) if item.path.is_relative_to(here) else item.path
    command = ["pytest", f"{path}{colons}{name}", f"--dryrank-seed={verdict.result.seed}"]
    command += verdict.reproduce_options
    if option.dryrank_gpus is not None:
        command.append(f"--dryrank-gpus={option.dryrank_gpus}")
    if option.dryrank_hardware is not None:
        command.append(f"--dryrank-hardware={option.dryrank_hardware}".rstrip("="))
    if option.dryrank_share_gpus:
        command.append("--dryrank-share-gpus")
    return printable(shlex.join(command))


def is_capturing(config: pytest.Config) -> bool:
    """If pytest does not capture, the ranks' output is shown as it comes."""
    return config.getoption("capture", "no") in ("fd", "sys")


def show_output(item: pytest.Item, result: Result) -> None:
    if is_capturing(item.config):
        for name in STREAMS:
            _add_sections(item, name, [rank[name] for rank in result.ranks])
    logs = _replay_logs(item, result)
    _add_sections(item, "log", ["\n".join(logs[rank.rank]) for rank in result.ranks])


def _add_sections(item: pytest.Item, kind: str, texts: Sequence[str]) -> None:
    """Ranks with the same text share a section."""
    for ranks in partition(range(len(texts)), texts.__getitem__):
        item.add_report_section(f"call ({wording.ranks(ranks)})", kind, texts[ranks[0]])


def _events(result: Result, kind: type[E]) -> Iterator[tuple[int, E]]:
    for trace in traces_of(result):
        for rank, _, message in trace.events:
            if isinstance(message, CallerMessage) and isinstance(message.content, kind):
                yield rank, message.content


def _replay_logs(item: pytest.Item, result: Result) -> defaultdict[int, list[str]]:
    """Passes the ranks' records to pytest's handlers. Returns each rank's lines for the report."""
    plugin = item.config.pluginmanager.get_plugin("logging-plugin")
    handlers = rank_events.pytest_log_handlers()
    lines = defaultdict(list)
    for rank, event in _events(result, rank_events.RecordLogged):
        record = logging.makeLogRecord(event.fields)
        for handler in handlers:
            if record.levelno < handler.level:
                continue
            if plugin is not None and handler is plugin.report_handler:
                lines[rank].append(handler.format(record))
            else:
                handler.handle(record)
    return lines


def _replay_warnings(result: Result) -> None:
    """Shows each once. The ranks' warning filters have already let them through."""
    events = (event for _, event in _events(result, rank_events.WarningIssued))
    for event in {(e.warning.text, e.file, e.line): e for e in events}.values():
        if isinstance(warning := remote_exception.unpack(event.warning), Warning):
            warnings.showwarning(warning, type(warning), event.file, event.line)


def warn_of_ended_children(result: Result) -> None:
    for notice in result.notices:
        if notice.startswith(descendants.NOTICE):
            warnings.warn(pytest.PytestWarning(notice), stacklevel=1)


def _warn_of_findings(item: pytest.Item, verdict: PytestVerdict) -> None:
    """Leaves out the findings that the test expects, or brings about with a fault."""
    expect, result = verdict.trial.expect, verdict.result
    wanted = {*((expect and expect.findings) or ()), *(REMOVALS if result.faults else ())}
    for finding in result.findings:
        if finding.kind == "warning" and finding.code not in wanted:
            location = next(iter(finding.locations), None)
            file, line = (location.file, location.line) if location else (item.path, 1)
            text = finding.text.removeprefix("warning: ")
            try:
                warnings.warn_explicit(text, FindingWarning, os.path.abspath(file), line)
            except FindingWarning:  # a filter has made it an error
                text = f"FindingWarning: {text}\n\nReproduce: {_command(item, verdict)}"
                raise pytest.fail.Exception(text, pytrace=False) from None
