"""Turning a diagnosis's findings into the public ones, with their text in a compiler's manner."""

from __future__ import annotations

import functools
import itertools
import textwrap
from collections import defaultdict
from collections.abc import Sequence

from dryrank.report import layout, tracebacks
from dryrank.report.records import Finding, FindingDetail, Location
from dryrank.report.rows import FRAMES_SHOWN, select_rows
from dryrank.report.text import printable, relative_path
from emulator.diagnosis import findings as diagnosed
from emulator.diagnosis import wording

_ADVICE_WIDTH = 100


def public_finding(finding: diagnosed.Finding) -> Finding:
    kind, message = finding.verdict.value, _message(finding)
    selection = select_rows(finding.rows, finding.culprits)
    traceback = tracebacks.abridged(finding.traceback) if finding.traceback else ""
    detail = FindingDetail(selection.rows, selection.left_out, traceback, finding.advice)
    text = layout.join_paragraphs(
        _headline(kind, message, finding.code),
        "\n".join(selection.lines),
        textwrap.indent(detail.traceback, "  "),
        textwrap.fill(detail.advice, _ADVICE_WIDTH, initial_indent="  ", subsequent_indent="  "),
    )
    culprits, locations = list(finding.culprits), _locations(finding)
    return Finding(kind, finding.code, message, culprits, locations, printable(text), detail)


def _message(finding: diagnosed.Finding) -> str:
    message = finding.message
    if finding.attempt is not None:
        message = f"in attempt {finding.attempt}, {message}"
    if finding.was_restarted:
        return f"{message} (the job was restarted)"
    if not finding.survived:
        return message
    if finding.code in diagnosed.REMOVALS:
        return f"{message} (the other ranks went on to finish)"
    return f"{message} (the program caught the error and went on)"


def _headline(kind: str, message: str, code: str) -> str:
    return "\n".join(layout.wrap(f"{kind}: {message} [{code}]", " " * len(f"{kind}: ")))


def _locations(finding: diagnosed.Finding) -> list[Location]:
    """The culprits' lines come first, and each rank's own line before those that called it."""
    culprits, short_name = set(finding.culprits), functools.cache(relative_path)
    locations: list[Location] = []
    ranks_at: defaultdict[tuple[str, int], set[int]] = defaultdict(set)
    for depth, are_culprits in itertools.product(range(FRAMES_SHOWN), (True, False)):
        for row in (row for row in finding.rows if depth < len(row.site.frames)):
            file, line = short_name(row.site.frames[depth].file), row.site.frames[depth].line
            known = ranks_at[file, line]
            ranks = [r for r in row.ranks if (r in culprits) is are_culprits and r not in known]
            known.update(ranks)
            locations += [Location(rank, file, line) for rank in ranks]
    return locations


def fit_findings(findings: Sequence[Finding], lines: int) -> list[str]:
    """Returns paragraphs: the first finding whole, and the others whole or as headlines."""
    whole: list[str] = []
    rest = list(findings)
    while rest and (not whole or layout.height(*whole, rest[0].text) + len(rest) - 1 <= lines):
        whole.append(rest.pop(0).text)
    if not rest:
        return whole
    headlines = [printable(_headline(f.kind, f.message, f.code)) for f in rest[:lines]]
    while len(headlines) > 1 and layout.height(*whole, "\n".join(headlines)) >= lines:
        headlines.pop()
    hint = "the result holds each in full, as does --json FILE"
    if unlisted := len(rest) - len(headlines):
        hint = f"and {wording.count(unlisted, 'more finding')}; {hint}"
    return [*whole, "\n".join([*headlines, f"({hint})"])]
