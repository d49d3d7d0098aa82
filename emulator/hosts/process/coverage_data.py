"""coverage.py, for ranks that are processes.

Each rank measures itself with the caller's settings, and saves its data in the run's folder. The
caller adds that to its own data, so users need not set `parallel` or combine files.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_SETTINGS = "coverage"
_OPTIONS = (
    *("branch", "core", "cover_pylib", "include", "omit", "relative_files", "timid"),
    *("source", "source_dirs", "source_pkgs"),
)


@contextlib.contextmanager
def collecting_coverage(folder: str) -> Iterator[None]:
    """Collects the data of ranks that end within the block, if this process is being measured."""
    coverage = sys.modules.get("coverage")
    if coverage is None or (callers := coverage.Coverage.current()) is None:
        yield
        return
    options = {}
    for name in _OPTIONS:
        with contextlib.suppress(coverage.CoverageException):  # the option needs a later version
            options[name] = callers.get_option(f"run:{name}")
    base = coverage.files.relative_directory()  # the base of the relative paths in the options
    Path(folder, _SETTINGS).write_bytes(pickle.dumps((base, options)))
    try:
        yield
    finally:
        data = callers._data  # get_data() would take this for the end, and warn of what it lacks
        add = data.add_arcs if options["branch"] else data.add_lines
        for file in Path(folder).glob(f"*.{_SETTINGS}"):
            add(pickle.loads(file.read_bytes()))


def is_measured(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, _SETTINGS))


class RankCoverage:
    """The measurement inside one rank."""

    def __init__(self, folder: str, index: int) -> None:
        self._file = Path(folder, f"{index}.{_SETTINGS}")
        self._coverage: Any = None
        if not is_measured(folder):
            return
        import coverage

        base, options = pickle.loads(Path(folder, _SETTINGS).read_bytes())
        previous = os.getcwd()
        os.chdir(base)
        self._coverage = coverage.Coverage(data_file=None, config_file=False)
        for name, value in options.items():
            self._coverage.set_option(f"run:{name}", value)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._coverage.start()
        os.chdir(previous)

    def save(self) -> None:
        if self._coverage is None:
            return
        # The rank may be ending in any state, even with `open` mocked.
        with contextlib.suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._coverage.stop()
            data = self._coverage.get_data()
            read = data.arcs if data.has_arcs() else data.lines
            measured = {file: hits for file in data.measured_files() if (hits := read(file))}
            (unfinished := self._file.with_suffix(".part")).write_bytes(pickle.dumps(measured))
            unfinished.rename(self._file)
