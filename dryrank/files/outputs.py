"""Which files an output may replace. Every command and the API ask here before they write."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from dryrank.files.kinds import YAML_SUFFIXES, FileKind, is_unedited, kind_of
from dryrank.files.writing import standard_stream_of
from emulator.errors import InputError
from emulator.model.job import Script

if TYPE_CHECKING:
    from dryrank.inputs.trials import Trial

JSON, HTML, XML, YAML = (".json",), (".html", ".htm"), (".xml",), YAML_SUFFIXES


class OutputFile(NamedTuple):
    option: str  # as in "--json"
    path: str | os.PathLike[str] | None  # None if the option was not given
    kind: FileKind = FileKind.REPORT
    suffixes: tuple[str, ...] = JSON  # of its format


def check_outputs(outputs: Iterable[OutputFile], inputs: Iterable[str | Path] = ()) -> None:
    """Raises unless every output can be written with no loss. Call this before the work begins."""
    wanted = [(output, os.fspath(output.path)) for output in outputs if output.path is not None]
    taken = {_identity(file): "the input" for file in inputs if wanted and os.path.isfile(file)}
    for output, file in wanted:
        try:
            _check_writable(file, output.option)
            if os.path.exists(file) and not os.path.isfile(file):
                continue  # a device or a pipe holds nothing
            loss = taken.get(_identity(file)) or _what_would_be_lost(Path(file), output)
        except OSError as error:
            raise InputError(f"{file}: {error.strerror}") from None
        if loss is not None:
            raise InputError(f"{file}: {output.option} would overwrite {loss}")
        taken[_identity(file)] = f"the file of {output.option}"


def files_read_by(trial: Trial) -> list[str]:
    """Returns the trial's scenario and program, and the files that their arguments name."""
    program = trial.job.program
    files = [trial.loaded.file] if trial.loaded and trial.loaded.is_a_file else []
    files.append(program.path if isinstance(program, Script) else getattr(program.call, "file", ""))
    for argument in program.args:
        if isinstance(argument, str | Path):
            files += str(argument), str(argument).partition("=")[2]
    return [os.path.abspath(f) for f in files if isinstance(f, str) and os.path.isfile(f)]


def free_name_beside(file: str) -> str:
    """Returns a name for an output whose own name was taken while the run went on."""
    stem, suffix = os.path.splitext(file)
    names = (f"{stem}.dryrank-{number}{suffix}" for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def _identity(file: str | Path) -> object:
    """Returns a key that is the same for every link to a file, and every spelling of its path."""
    try:
        status = os.stat(file)
    except FileNotFoundError:
        return os.path.realpath(file)
    return status.st_dev, status.st_ino


def _check_writable(file: str, option: str) -> None:
    path = Path(file)
    if path.is_dir() or file.endswith(os.sep):
        raise InputError(f"{file}: is a folder; {option} takes a file's name")
    if path.exists() and not os.access(path, os.W_OK):
        raise InputError(f"{file}: permission denied")
    if path.exists() and not path.is_file():
        return
    folder = Path(os.path.realpath(path)).parent if path.is_symlink() else path.parent
    if not folder.is_dir():
        raise InputError(f"{file}: there is no folder {folder}")
    if not os.access(folder, os.W_OK):
        raise InputError(f"{file}: permission denied")


def _what_would_be_lost(path: Path, output: OutputFile) -> str | None:
    if not path.exists() or standard_stream_of(path.stat()):  # a stream is appended to
        return None
    kind = kind_of(path)
    if kind in (FileKind.EMPTY, FileKind.REPORT):
        return None
    if kind is FileKind.TEXT and path.resolve().suffix.lower() in output.suffixes:
        return None  # named like this output, so it is an earlier one that was cut off
    if kind is not output.kind:
        return str(kind.value)
    if kind is FileKind.REPLAY or is_unedited(path):
        return None
    return f"{kind.value} that was written or edited by hand"
