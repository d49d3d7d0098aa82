"""coverage.py, for ranks that are processes.

Each measures for itself, with the caller's settings, and leaves what it found in the run's folder.
The caller adds that to its own data, so nobody has to set `parallel` or combine files.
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
def measuring_ranks(folder: str) -> Iterator[None]:
    """If this process is being measured. The ranks must have ended when the block does."""
    coverage = sys.modules.get("coverage")
    if coverage is None or (own := coverage.Coverage.current()) is None:
        yield
        return
    options = {}
    for name in _OPTIONS:
        with contextlib.suppress(coverage.CoverageException):  # it is of a later version
            options[name] = own.get_option(f"run:{name}")
    home = coverage.files.relative_directory()  # what the options' paths start from
    Path(folder, _SETTINGS).write_bytes(pickle.dumps((home, options)))
    try:
        yield
    finally:
        data = own._data  # get_data() would take this for the end, and warn of what it lacks
        add = data.add_arcs if options["branch"] else data.add_lines
        for file in Path(folder).glob(f"*.{_SETTINGS}"):
            add(pickle.loads(file.read_bytes()))


def is_measured(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, _SETTINGS))


class Measurement:
    """In the rank."""

    def __init__(self, folder: str, index: int) -> None:
        self._file = Path(folder, f"{index}.{_SETTINGS}")
        self._own: Any = None
        if is_measured(folder):
            self._start(*pickle.loads(Path(folder, _SETTINGS).read_bytes()))

    def _start(self, home: str, options: dict[str, Any]) -> None:
        import coverage

        here = os.getcwd()
        os.chdir(home)
        self._own = coverage.Coverage(data_file=None, config_file=False)
        for name, value in options.items():
            self._own.set_option(f"run:{name}", value)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._own.start()
        os.chdir(here)

    def save(self) -> None:
        if self._own is None:
            return
        # The rank may be ending in any state, with `open` mocked for all we know.
        with contextlib.suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._own.stop()
            data = self._own.get_data()
            read = data.arcs if data.has_arcs() else data.lines
            found = {file: each for file in data.measured_files() if (each := read(file))}
            (unfinished := self._file.with_suffix(".part")).write_bytes(pickle.dumps(found))
            unfinished.rename(self._file)
