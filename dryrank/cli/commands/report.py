"""`dryrank report`, and the files in which every command can leave its result."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

from dryrank.cli.outputs import check_output_options
from dryrank.cli.terminal import ExitStatus, show
from dryrank.files.writing import Content, write_for_the_user
from dryrank.report.result_format import as_json

_FORMS = ("json", "html", "perfetto")


def _wanted(parsed: argparse.Namespace) -> dict[str, str]:
    files = {form: getattr(parsed, form, None) for form in _FORMS}
    return {form: file for form, file in files.items() if file is not None}


def write_result_files(parsed: argparse.Namespace, to_dict: Callable[[], dict[str, Any]]) -> None:
    if wanted := _wanted(parsed):
        data = to_dict()
        for form, file in wanted.items():
            write_for_the_user(file, _render(form, data))


def _render(form: str, data: dict[str, Any]) -> Content:
    if form == "html":
        from dryrank.report.page import render_page

        return render_page(data)
    if form == "perfetto":
        from dryrank.report.perfetto import render_perfetto

        return render_perfetto(data)
    return as_json(data)


def report(parsed: argparse.Namespace) -> ExitStatus:
    from dryrank.report.reading import read_result
    from dryrank.report.runs import as_text

    check_output_options(parsed, [parsed.file])
    data = read_result(parsed.file)
    if not _wanted(parsed):
        show(as_text(data))
    write_result_files(parsed, lambda: data)
    return ExitStatus.OK
