"""The HTML page. The diagnosis is plain markup; static/ draws the timeline and the graph."""

from __future__ import annotations

import base64
import hashlib
import html
import json
import re
from collections import Counter
from collections.abc import Iterator
from importlib.resources import files

from dryrank.report.runs import Chapter, Data, Run, chapters_of, text_of
from dryrank.report.text import printable
from dryrank.report.timeline import CALLS_ON_A_PAGE, timeline_of
from emulator.diagnosis import wording
from emulator.model.units import from_seconds

_SCRIPTS = ("words", "model", "axis", "drawing", "details", "graph", "timeline", "main")
_FEWEST_CALLS = 1000  # of each timeline, where many share a page
_ROW = re.compile(r"^  (?:ranks? [\d, .-]*\d(?: and \d+ more)?|the parent)(?=  )", re.MULTILINE)
_SOURCE = re.compile(r"^( {4,}\S.*?:\d+)(   .*)?$", re.MULTILINE)


def render_page(data: Data) -> bytes:
    chapters = chapters_of(data)
    timelines = sum(len(run.attempts) for chapter in chapters for run in chapter.runs)
    most_calls = max(CALLS_ON_A_PAGE // max(timelines, 1), _FEWEST_CALLS)
    if "scenarios" in data:
        title, body = _tally(chapters), _suite(chapters, most_calls)
    else:
        title = f"{chapters[0].runs[0].result['outcome']}: {chapters[0].title}"
        body = _chapter(chapters[0], most_calls)
    style = _static("page.css")
    script = '"use strict";\n' + "\n".join(_static(f"{name}.js") for name in _SCRIPTS)
    policy = (
        f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )
    lines = [
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        '<link rel="icon" href="data:,">',  # or a browser asks the server for one
        f"<title>{_text(title)} · dryrank</title>",
        f"<style>{style}</style>\n</head>\n<body>\n<main>",
        *body,
        f"</main>\n{_static('timeline.html')}<script>{script}</script>\n</body>\n</html>\n",
    ]
    return "\n".join(lines).encode()


def _static(name: str) -> str:
    return (files("dryrank.report") / "static" / name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _text(text: str) -> str:
    return html.escape(printable(text))


def _badge(word: str) -> str:
    tone = "good" if word in ("ok", "passed") else "bad"
    tone = "mild" if word in ("warning", "skipped", "unavailable", "undecided") else tone
    return f'<span class="badge {tone}">{_text(word)}</span>'


def _tally(chapters: list[Chapter]) -> str:
    counts = Counter(chapter.status for chapter in chapters)
    return ", ".join(f"{count} {status}" for status, count in counts.items()) or "nothing ran"


def _suite(chapters: list[Chapter], most_calls: int) -> Iterator[str]:
    yield f'<p class="facts">{wording.count(len(chapters), "scenario")}</p>'
    yield f"<h1>{_text(_tally(chapters))}</h1>"
    for index, chapter in enumerate(sorted(chapters, key=lambda it: it.status != "failed")):
        yield f'<details class="chapter"{" open" * (index == 0 and chapter.status == "failed")}>'
        yield f"<summary>{_badge(chapter.status)} {_text(chapter.title)}"
        yield f'<span class="muted">{_text(chapter.summary)}</span></summary>'
        yield from _chapter(chapter, most_calls)
        yield "</details>"


def _chapter(chapter: Chapter, most_calls: int) -> Iterator[str]:
    if chapter.preface:
        verdict, _, table = chapter.preface.partition("\n\n")
        yield f"<h1>{_text(verdict)}</h1>" + f'<pre class="card">{_text(table)}</pre>' * bool(table)
    for run in chapter.runs:
        timelines = [timeline_of(attempt, most_calls) for attempt in run.attempts]
        data = json.dumps(
            {"outcome": run.result["outcome"], "attempts": timelines}, separators=(",", ":")
        )
        yield '<section class="run">'
        yield from _diagnosis(run)
        yield "<noscript>The timeline and the wait-for graph need JavaScript.</noscript>"
        # Without a `<`, nothing in the data can end its element.
        yield '<script type="application/json">' + data.replace("<", r"\u003c") + "</script>"
        yield "</section>"


def _diagnosis(run: Run) -> Iterator[str]:
    result, rest = run.result, run.text
    for finding in result["findings"]:
        rest = rest.replace(text_of(finding), "", 1)
    paragraphs = [part.strip("\n") for part in rest.split("\n\n") if part.strip()]
    findings = list(result["findings"])
    # A terminal gets only the headlines of the last findings, and here they follow in full.
    headlines = tuple(_squeezed(_headline(finding)) for finding in findings)
    paragraphs = [part for part in paragraphs if not _squeezed(part).startswith(headlines)]
    yield f'<p class="facts">{_badge(result["outcome"])} <b>{_text(run.name)}</b>'
    yield from (f"<span>{_text(fact)}</span>" for fact in _facts(run))
    yield "</p>"
    if findings and findings[0]["kind"] == result["outcome"]:
        yield f"<h1>{_text(findings[0]['message'])}</h1>"
        yield from _body(findings.pop(0))
    else:
        prefix = f"{result['outcome']}: "
        summary = next((part for part in paragraphs if part.startswith(prefix)), prefix[:-2])
        paragraphs = [part for part in paragraphs if part != summary]
        yield f"<h1>{_text(summary.removeprefix(prefix))}</h1>"
    if paragraphs:
        yield '<pre class="notes">' + _marked_up("\n\n".join(paragraphs)) + "</pre>"
    for finding in findings:
        yield f"<h3>{_badge(finding['kind'])} {_text(finding['message'])}"
        yield f'<code class="muted">{_text(_code(finding))}</code></h3>'
        yield from _body(finding)


def _facts(run: Run) -> Iterator[str]:
    result, world = run.result, len(run.result["ranks"])
    if result["culprits"]:
        yield f"blames {wording.ranks(result['culprits'])}"
    yield f"{world:,} {'rank' if world == 1 else 'ranks'}, {run.mode}"
    took = wording.duration(from_seconds(result["virtual_seconds"]))
    yield took + " of virtual time" * (run.mode == "emulated")
    if run.mode == "emulated":
        yield f"seed {result['seed']}"
    if result.get("passed") and result["outcome"] != "ok":
        yield "as expected"
    if result["findings"] and result["findings"][0]["kind"] == result["outcome"]:
        yield _code(result["findings"][0])


def _code(finding: Data) -> str:
    return f"[{finding['code']}]" if "code" in finding else ""


def _headline(finding: Data) -> str:
    return printable(f"{finding['kind']}: {finding['message']} {_code(finding)}".rstrip())


def _squeezed(text: str) -> str:
    """The same however it was wrapped."""
    return "".join(text.split())


def _body(finding: Data) -> Iterator[str]:
    heading = _headline(finding)
    first, _, body = (text := text_of(finding)).partition("\n\n")
    if _squeezed(first) != _squeezed(heading):
        body = text.removeprefix(heading).strip("\n")
    if body:
        yield f'<pre class="card">{_marked_up(body)}</pre>'


def _marked_up(text: str) -> str:
    """Ranks in bold, and the program's own lines in colour."""
    marked = _ROW.sub(r"<b>\g<0></b>", _text(text))
    return _SOURCE.sub(r'<span class="muted">\1</span><span class="source">\2</span>', marked)
