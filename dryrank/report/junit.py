"""Results as JUnit XML."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple
from xml.etree import ElementTree

from dryrank.report.records import RankResult, ScenarioStatus
from dryrank.report.text import printable

_TAGS = {
    ScenarioStatus.FAILED: "failure",
    ScenarioStatus.UNDECIDED: "error",
    ScenarioStatus.SKIPPED: "skipped",
    ScenarioStatus.UNAVAILABLE: "error",
    ScenarioStatus.INVALID: "error",
}
_MAX_OUTPUT = 100_000  # characters of each stream


class JUnitCase(NamedTuple):
    file: str
    name: str
    status: ScenarioStatus
    summary: str
    seconds: float
    diagnosis: str
    ranks: Sequence[RankResult]


def render_junit(cases: Sequence[JUnitCase], title: str) -> bytes:
    counts = Counter(_TAGS.get(case.status) for case in cases)
    totals = {
        "name": title,
        "tests": str(len(cases)),
        "failures": str(counts["failure"]),
        "errors": str(counts["error"]),
        "skipped": str(counts["skipped"]),
        "time": f"{sum(case.seconds for case in cases):.3f}",
    }
    root = ElementTree.Element("testsuites", totals)
    ElementTree.SubElement(root, "testsuite", totals).extend([_element(case) for case in cases])
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True)) + b"\n"


def _element(case: JUnitCase) -> ElementTree.Element:
    path = PurePath(case.file)
    attributes = {
        "classname": ".".join(part for part in (*path.parent.parts, path.stem) if part.strip("./")),
        "name": case.name,
        "file": case.file,
        "time": f"{case.seconds:.3f}",
    }
    element = ElementTree.Element("testcase", {k: _xml_safe(v) for k, v in attributes.items()})
    if tag := _TAGS.get(case.status):
        detail = ElementTree.SubElement(element, tag, message=_xml_safe(case.summary))
        detail.text = _xml_safe(case.diagnosis)
    for tag, stream in (("system-out", "stdout"), ("system-err", "stderr")):
        lines = [f"[rank {r.rank}] {line}\n" for r in case.ranks for line in r[stream].splitlines()]
        if lines:
            ElementTree.SubElement(element, tag).text = _xml_safe("".join(lines)[-_MAX_OUTPUT:])
    return element


def _xml_safe(text: str) -> str:
    return re.sub("[\ufffe\uffff]", "\ufffd", printable(text))
