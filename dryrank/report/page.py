"""The HTML page. templates/ lays out the diagnosis, and static/ draws the timeline and graph."""

from __future__ import annotations

import base64
import functools
import hashlib
from collections import Counter
from importlib.resources import files

import jinja2
from markupsafe import Markup

from dryrank.report.memory_chart import memory_chart
from dryrank.report.profile import ProfileTable, tables_of
from dryrank.report.records import Profile
from dryrank.report.saved_runs import (
    agreement_of,
    attempts_of,
    headline_attempt,
    sections_of,
    text_of,
)
from dryrank.report.schema import AnyFile, ResultFile, SuiteFile
from dryrank.report.text import printable
from dryrank.report.timeline import MAX_CALLS_ON_A_PAGE, timeline_of
from emulator.diagnosis import wording
from emulator.model.gpu_memory import size_text
from emulator.model.units import from_seconds

_SCRIPTS = "format model axis drawing ruler details graph pointers timeline main"
_MIN_CALLS = 1000  # of each timeline, where many share a page
_MIN_PEAK = 1 << 20  # a run that neither trains nor holds this much has no profile worth showing


def render_page(file: AnyFile) -> bytes:
    sections = sections_of(file)
    attempts = sum(len(attempts_of(run)) for section in sections for run in section.runs)
    max_calls = max(MAX_CALLS_ON_A_PAGE // max(attempts, 1), _MIN_CALLS)
    counts = Counter(section.status for section in sections)
    tally = ", ".join(f"{count} {status}" for status, count in counts.items())
    scripts = [Markup('"use strict";'), *(_static(f"{name}.js") for name in _SCRIPTS.split())]
    template = _environment().get_template("page.html")
    page = template.render(
        is_suite=isinstance(file, SuiteFile),
        sections=sorted(sections, key=lambda section: section.status != "failed"),
        tally=tally or "nothing ran",
        timelines_of=lambda run: [timeline_of(each, max_calls) for each in attempts_of(run)],
        style=_static("page.css"),
        script=Markup("\n").join(scripts),
    )
    return page.encode()


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dryrank.report"),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals.update(
        text_of=text_of, agreement_of=agreement_of, headline_attempt=headline_attempt
    )
    environment.globals.update(wording=wording, from_seconds=from_seconds, has_times=_has_times)
    environment.globals.update(profile_tables=_profile_tables, memory_chart=memory_chart)
    environment.filters["sha256"] = _sha256
    return environment


def _has_times(run: ResultFile) -> bool:
    """A log has no calls, and so no timeline."""
    return run.mode != "imported" or run.trace is None or bool(run.trace.groups)


def _profile_tables(profile: Profile | None) -> list[ProfileTable]:
    """Only a GPU's work is timed, so a step on the CPU would seem to have no compute."""
    if profile and any(profile.steps or kind.peak >= _MIN_PEAK for kind in profile.memory):
        return tables_of(profile, "peak memory", size_text)
    return []


def _static(name: str) -> Markup:
    return Markup((files("dryrank.report") / "static" / name).read_text(encoding="utf-8"))


def _sha256(code: str) -> str:
    """Returns the hash by which a Content-Security-Policy allows inline code."""
    return base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
