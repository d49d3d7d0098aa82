"""A suite's results as JUnit XML."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath
from xml.etree import ElementTree

from dryrank.cli.suite import Entry, Standing
from dryrank.report.text import printable

_TAGS = {
    Standing.FAILED: "failure",
    Standing.UNDECIDED: "error",
    Standing.SKIPPED: "skipped",
    Standing.UNAVAILABLE: "error",
    Standing.INVALID: "error",
}
_MOST_OUTPUT = 100_000


def _legal(text: str) -> str:
    return re.sub("[\ufffe\uffff]", "\ufffd", printable(text))


def to_xml(entries: Sequence[Entry], title: str) -> bytes:
    counts = Counter(_TAGS.get(entry.standing) for entry in entries)
    totals = {
        "name": title,
        "tests": str(len(entries)),
        "failures": str(counts["failure"]),
        "errors": str(counts["error"]),
        "skipped": str(counts["skipped"]),
        "time": f"{sum(entry.seconds for entry in entries):.3f}",
    }
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", totals)
    for entry in entries:
        path = PurePath(entry.file)
        about = {
            "classname": ".".join(
                part for part in (*path.parent.parts, path.stem) if part.strip("./")
            ),
            "name": entry.name,
            "file": entry.file,
            "time": f"{entry.seconds:.3f}",
        }
        case = ElementTree.SubElement(suite, "testcase", {k: _legal(v) for k, v in about.items()})
        if tag := _TAGS.get(entry.standing):
            detail = ElementTree.SubElement(case, tag, message=_legal(entry.summary))
            detail.text = _legal(entry.judgement.text if entry.judgement else entry.summary)
        for tag, stream in (("system-out", "stdout"), ("system-err", "stderr")):
            ranks = entry.judgement.result.ranks if entry.judgement else []
            lines = [
                f"[rank {it.rank}] {line}\n" for it in ranks for line in it[stream].splitlines()
            ]
            if lines:
                ElementTree.SubElement(case, tag).text = _legal("".join(lines)[-_MOST_OUTPUT:])
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True)) + b"\n"
