"""What a file holds, whether it is a result, a comparison or a suite, and however old."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dryrank.report import text as report
from emulator.diagnosis import wording
from emulator.model.units import from_seconds

Data = dict[str, Any]

_OF_A_DUMP = {"finished": "dump ends", "killed": "no dump"}  # since no more is known
_NO_TRACE: Data = {"groups": [], "sites": [], "calls": [], "calls_left_out": 0}


@dataclass(frozen=True)
class Attempt:
    outcome: str
    culprits: list[int]
    started: float
    ended: float
    ranks: list[Data]
    trace: Data
    firings: list[Data]  # each with its fault's `kind` and `fault`
    is_imported: bool

    def status_of(self, rank: int) -> str:
        status = str(self.ranks[rank]["status"])
        return _OF_A_DUMP.get(status, status) if self.is_imported else status

    def end_of(self, rank: int) -> float | None:
        return float(self.trace["ends"][rank]) if "ends" in self.trace else None

    @property
    def nodes(self) -> list[Data]:
        return list(self.trace["waits"]["nodes"]) if self.trace.get("waits") else []

    @property
    def divergence(self) -> Data | None:
        """An older file does not say. There it is the first call that did not get through."""
        if "divergence" in self.trace or self.outcome == "ok":
            return self.trace.get("divergence")
        failed = (it for it in self.trace["calls"] if it["ended"] is None or "error" in it)
        if (call := next(failed, None)) is None:
            return None
        place = {key: None if is_message(call) else call[key] for key in ("group", "seq")}
        return {"time": call["posted"], "is_a_guess": True, **place}


@dataclass(frozen=True)
class Run:
    result: Data

    @property
    def name(self) -> str:
        return str(self.result.get("name", ""))

    @property
    def mode(self) -> str:
        return str(self.result.get("mode", "emulated"))

    @property
    def attempts(self) -> list[Attempt]:
        result = self.result
        each = result.get("attempts") or [result]
        each = [*each[:-1], each[-1] | {"ranks": result["ranks"], "trace": result.get("trace")}]
        return [
            Attempt(
                it["outcome"],
                it["culprits"],
                it.get("started", 0),
                it["virtual_seconds"],
                it["ranks"] or [],
                it.get("trace") or _NO_TRACE,
                list(self._firings(number)),
                self.mode == "imported",
            )
            for number, it in enumerate(each)
        ]

    def _firings(self, attempt: int) -> Iterator[Data]:
        for fault in self.result.get("faults", ()):
            for firing in fault["fired"]:
                if firing.get("attempt", 0) == attempt:
                    yield firing | {"kind": fault["kind"], "fault": fault["fault"]}

    @property
    def text(self) -> str:
        """The diagnosis. An older file has only its parts."""
        result = self.result
        if "text" in result:
            return str(result["text"])
        injected = [_injected(it) for it in result.get("faults", ()) if it["fired"]]
        parts = ["\n".join(injected), *map(text_of, result["findings"])]
        parts += [f"note: {notice}" for notice in result.get("notices", ())]
        if not any(finding["kind"] == result["outcome"] for finding in result["findings"]):
            took = wording.duration(from_seconds(result["virtual_seconds"]))
            ranks = wording.count(len(result["ranks"]), "rank")
            parts.append(f"{result['outcome']}: {ranks} ran for {took}")
        unmet = result.get("unmet", [])
        if unmet != [f"the outcome is {result['outcome']}, not ok"]:
            parts.append("\n".join(f"failed: {text}" for text in unmet))
        return "\n\n".join(filter(None, parts))


@dataclass(frozen=True)
class Chapter:
    """A scenario of a suite, or all that another file holds."""

    title: str
    status: str
    summary: str
    preface: str
    runs: list[Run]


def chapters_of(data: Data) -> list[Chapter]:
    if "scenarios" not in data:
        preface, runs = _contents(data)
        return [Chapter(runs[0].name, "", "", preface, runs)]
    return [
        Chapter(it["file"], it["status"], it["summary"], *_contents(it["result"]))
        for it in data["scenarios"]
    ]


def _contents(data: Data | None) -> tuple[str, list[Run]]:
    if data is None:
        return "", []
    if "agree" not in data:
        return "", [Run(data)]
    verdict = f"The emulated and the hardware run {'agree' if data['agree'] else 'differ'}."
    preface = "\n\n".join(filter(None, [verdict, data.get("text")]))
    return preface, [Run(data["emulated"]), Run(data["hardware"])]


def as_text(data: Data) -> str:
    """Of a suite: a line for each scenario, and the whole of those that failed."""
    chapters = chapters_of(data)
    parts = ["\n".join(f"{c.status:11} {c.title}  ({c.summary})" for c in chapters if c.status)]
    for chapter in chapters:
        if chapter.status in ("", "failed"):
            parts += [chapter.status and f"failed: {chapter.title}", chapter.preface]
            is_one = len(chapter.runs) == 1
            parts += [it.text if is_one else f"{it.mode}:\n\n{it.text}" for it in chapter.runs]
    return "\n\n".join(filter(None, parts))


def text_of(finding: Data) -> str:
    return str(finding.get("text", f"{finding['kind']}: {finding['message']}"))


def is_message(call: Data) -> bool:
    return call["kind"] in ("send", "recv")


def start_of(call: Data) -> float | None:
    """None for a call that never got its turn on a stream."""
    start: float | None = call.get("started", call["posted"])
    return start


def _injected(fault: Data) -> str:
    fired = [(it["ranks"], it["occasion"]) for it in fault["fired"]]
    time = from_seconds(fault["fired"][0]["time"])
    return f"injected: {fault['kind']}{report.firings(fired, time)}"
